// A worker with no Python, for a group of two: test_peer INIT_METHOD shm|tcp LIBRARY

#include "farcall/runtime/runtime.h"

int main(int argc, char** argv) {
  using namespace farcall;
  if (argc != 4) return 2;
  load_library(argv[3]);
  define_builtin("call_back", [](const std::string& name, const List& args, const Dict& kwargs) {
    return rpc_async(current_call().caller(), python(name), args, {.kwargs = kwargs});
  });
  define_builtin("error_of", [](const std::string& name, const List& args) {
    return std::string(rpc_async(current_call().caller(), python(name), args).error()->what());
  });
  define_builtin("call_through", [](const RRef& rref, const std::string& name, const List& args) {
    return rref.remote(python(name), args);
  });
  define_builtin("gather", [](const Value& own) { return all_gather(own); });
  init_rpc("cpp", {.rank = 1,
                   .world_size = 2,
                   .init_method = argv[1],
                   .shared_memory = std::string_view(argv[2]) == "shm"});
  shutdown();
}

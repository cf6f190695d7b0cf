// The demo's C++ worker: a process with no Python in it. demo.py starts it.

#include <farcall/runtime/runtime.h>

#include <chrono>
#include <cstdio>
#include <string>

namespace {

// Returns a future, so no thread waits here while the Python worker computes.
farcall::Future ask_python_for_root(double x) {
  return farcall::rpc_async("python", farcall::python("math:sqrt"), {x});
}

// The mean round trip from this worker to a builtin of `peer`, in microseconds.
double time_echo(const std::string& peer, int calls) {
  const farcall::Target echo = farcall::builtin("echo");
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) farcall::rpc_sync(peer, echo, {i});
  const std::chrono::duration<double, std::micro> spent = std::chrono::steady_clock::now() - start;
  return spent.count() / calls;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: farcall-demo-worker NAME INIT_METHOD");
  farcall::define_builtin("echo", [](const farcall::Value& value) { return value; });
  farcall::define_builtin("ask_python_for_root", ask_python_for_root);
  farcall::define_builtin("time_echo", time_echo);
  farcall::init_rpc(argv[1], {.init_method = argv[2]});
  farcall::shutdown();  // Serves until the others are done too.
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

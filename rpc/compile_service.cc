#include "farcall/rpc/compile_service.h"

#include "farcall/jit/compiler.h"
#include "farcall/rpc/builtin.h"

namespace farcall::detail {
namespace {

constexpr const char* kCompileService = "farcall.compile";

}  // namespace

void define_compile_service() {
  add_builtin(kCompileService, make_builtin(kCompileService, std::function(jit::run_compile_job)));
}

// With no time-out: jobs may queue for long, and each one's compiler has its own.
Future compile_remotely(const Worker& worker, WorkerName compile_worker, Bytes job) {
  return worker.rpc_async(compile_worker, builtin(kCompileService), {std::move(job)},
                          {.timeout = Duration::zero()});
}

}  // namespace farcall::detail

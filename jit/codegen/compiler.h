#pragma once

#include "farcall/core/future.h"
#include "farcall/jit/codegen/kernel_cache.h"

namespace farcall::detail::jit {

inline constexpr std::chrono::seconds kCompileTimeout{60};

// Has run_compile_job() called somewhere, usually in another process.
class Compiler {
 public:
  virtual ~Compiler() = default;

  // A future of Bytes, which is cancelled if they are no longer wanted. Called from background
  // threads, several at once, and never from a script's caller, so it may be slow. It may throw.
  virtual Future compile(Bytes job) = 0;

  // Where its answers are kept between runs, if anywhere. Called from a script's caller.
  virtual std::optional<KernelCache> cache() { return std::nullopt; }
};

// Serves every script function from now on, in forked children too, and must never be destroyed.
// Until there is one, scripts stay at stage 0.
void set_compiler(Compiler& compiler);

// Null if none was set.
Compiler* current_compiler();

// The machine code for a job. Blocks while the C compiler ($CC, or cc) runs. Throws if the job is
// malformed or meant for another kind of machine, or if that compiler fails or takes too long.
// Usable from any thread.
Bytes run_compile_job(const Bytes& job);

// The same, unless `cache` has the answer, or gets it from another process that is compiling it.
Bytes run_compile_job_once(const Bytes& job, const KernelCache& cache);

// A digest of all that the answer depends on, the code generator included. Throws as the above.
std::string fingerprint(const Bytes& job);

}  // namespace farcall::detail::jit

#include "farcall/jit/compiler.h"

#include <atomic>

#include "farcall/jit/c_compiler.h"
#include "farcall/jit/c_generator.h"
#include "farcall/jit/compile_job.h"

namespace farcall::detail::jit {
namespace {

constexpr std::chrono::seconds kCompileTimeout{60};

std::atomic<Compiler*> installed_compiler{nullptr};

}  // namespace

void set_compiler(Compiler& compiler) { installed_compiler = &compiler; }

Compiler* current_compiler() { return installed_compiler; }

Bytes run_compile_job(const Bytes& job) {
  const CompileJob decoded = decode_job(job);
  const std::string source = generate_c(decoded.kernels);
  return seal_answer(job, build_library(source, decoded.target, kCompileTimeout));
}

}  // namespace farcall::detail::jit

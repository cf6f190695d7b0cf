#include "farcall/rpc/compile_service.h"

#include <fmt/core.h>

#include <algorithm>

#include "farcall/core/log.h"
#include "farcall/jit/codegen/digest.h"
#include "farcall/rpc/compile_queue.h"

namespace farcall::detail {
namespace {

constexpr const char* kCompileService = "farcall.compile";

// Asks the last of `workers`, and on failure the others. With no time-out: jobs may queue for long,
// and each one's compiler has its own.
void ask(const std::shared_ptr<Agent>& agent, std::vector<int> workers, const Value& job,
         const Promise& answer) {
  const int worker = workers.back();
  workers.pop_back();
  const Future call = call_service(*agent, worker, kCompileService, {job});
  answer.future().add_callback([call](const Future&) { call.cancel(); });
  call.add_callback([=](const Future& done) {
    const std::optional<Error> error = done.error();
    if (!error) {
      answer.try_set_value(done.value());
    } else if (workers.empty() || error->kind() == ErrorKind::kCancelled) {
      answer.try_set_error(*error);
    } else {
      log_debug(fmt::format("a compile job moves to another worker: {}", error->what()));
      ask(agent, workers, job, answer);
    }
  });
}

}  // namespace

void add_compile_service(Services& services) {
  const auto queue = std::make_shared<CompileQueue>(jit::KernelCache::of_this_user());
  add_service(services, kCompileService,
              [queue](const Bytes& job) { return queue->submit(job, current_call()); });
}

Future compile_remotely(const std::shared_ptr<Agent>& agent, std::vector<int> workers, Bytes job) {
  // Each job has an order of its own, so the jobs of a dead worker spread over all the others.
  const std::string name = jit::digest(job.data);
  std::ranges::sort(workers, {},
                    [&](int worker) { return jit::digest(name + std::to_string(worker)); });
  const Promise answer;
  ask(agent, std::move(workers), std::move(job), answer);
  return answer.future();
}

}  // namespace farcall::detail

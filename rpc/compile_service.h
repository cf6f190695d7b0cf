#pragma once

#include "farcall/rpc/services.h"

// Compiling as a remote call. Every worker offers it, and none holds up a shutdown for it.
namespace farcall::detail {

// Jobs run on threads of low priority, which leave the handlers' to the program. All who ask for
// one job share one compile. It reads the environment.
void add_compile_service(Services& services);

// A future of the Bytes that jit::run_compile_job() returns on one of the workers with these
// serials. Everybody who has the same job and workers asks the same worker, and then the same next
// one if that fails or dies.
Future compile_remotely(const std::shared_ptr<Agent>& agent, std::vector<int> workers, Bytes job);

}  // namespace farcall::detail

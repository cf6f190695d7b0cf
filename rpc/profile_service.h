#pragma once

#include "farcall/jit/shapes/job_profiles.h"
#include "farcall/rpc/services.h"

// Compile workers keep their callers' shape profiles too, so that a job finds them from any host.
namespace farcall::detail {

// It reads the environment.
void add_profile_service(Services& services);

// Fetches this job's profiles from the workers with those names, and waits a few seconds at most
// for that. One that fails is left out.
jit::ProfileMirror mirror_profiles(const std::shared_ptr<Agent>& agent, int own_rank,
                                   const std::vector<std::string>& names);

}  // namespace farcall::detail

#pragma once

#include <cstdint>
#include <optional>
#include <string>

// What torchrun, mpirun or srun has told this process through its environment. An inner launcher's
// variables come before an outer one's, in that order. Each function throws kInvalidArgument for a
// malformed value, and is usable from any thread.
namespace farcall::detail {

std::optional<int> launched_rank();

// These also throw if no launcher has said.
int required_rank();
int required_world_size();

// Whether torchrun holds the store, for longer than any worker lives.
bool launcher_serves_store();

// Where the tasks of a Slurm step meet if the user has not said: rank 0's host, and a port that
// differs between steps that run side by side. Empty, and 0, outside Slurm.
std::string slurm_master_host();
uint16_t slurm_master_port();

}  // namespace farcall::detail

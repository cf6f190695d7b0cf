#pragma once

#include "farcall/core/future.h"

// The default compile worker: a child process of low priority, started for the first job and
// reached by RPC over a socket pair. It ends when that closes, so it cannot outlive its parent.
namespace farcall::detail {

// Usable from any thread. A forked child gets a compile worker of its own.
Future compile_locally(Bytes job);

// Ends the child once it has no jobs, without waiting for that. A later job starts another.
void retire_local_compiler();

// The child's main function.
[[noreturn]] void serve_parent_as_compile_worker();

}  // namespace farcall::detail

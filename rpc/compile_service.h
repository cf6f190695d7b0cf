#pragma once

#include "farcall/rpc/worker.h"

// Compiling as a remote call.
namespace farcall::detail {

// Makes this process a compile worker. Call it once.
void define_compile_service();

// A future of the Bytes that jit::run_compile_job() returns on `compile_worker`.
Future compile_remotely(const Worker& worker, WorkerName compile_worker, Bytes job);

}  // namespace farcall::detail

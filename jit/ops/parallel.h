#pragma once

#include <cstdint>
#include <functional>

namespace farcall::detail::jit {

// How many threads one operator or kernel may use: OMP_NUM_THREADS, or else the cores that this
// process may run on. It does not change once it has been asked for.
int thread_count();

// Calls body(begin, end) over pieces of [0, count), and returns when all are done. Pieces begin at
// multiples of `grain`, which is the least that is worth another thread. The caller works too, and
// does it all if the other threads are busy or late. `body` must not throw. Usable from any thread,
// from inside a body, and in a forked child.
void parallel_for(int64_t count, int64_t grain,
                  const std::function<void(int64_t begin, int64_t end)>& body);

}  // namespace farcall::detail::jit

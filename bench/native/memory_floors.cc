#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>

#include "child.h"
#include "floors.h"

namespace bench {
namespace {

// Far enough apart that the prefetcher does not pair their cache lines.
struct Counters {
  alignas(128) std::atomic<uint64_t> asked;
  alignas(128) std::atomic<uint64_t> answered;
};

void spin_until(const std::atomic<uint64_t>& counter, uint64_t value) {
  while (counter.load(std::memory_order_acquire) != value) {
  }
}

// Keeps the compiler from merging or dropping a copy into `data`.
void observe(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

}  // namespace

Samples spin_on_shared_memory(Seconds budget) {
  void* page =
      mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(page != MAP_FAILED, "mmap");
  Counters& counters = *new (page) Counters;
  const Child server([&] {
    for (uint64_t turn = 1;; ++turn) {
      spin_until(counters.asked, turn);
      counters.answered.store(turn, std::memory_order_release);
    }
  });
  uint64_t turn = 0;
  const auto round_trip = [&] {
    counters.asked.store(++turn, std::memory_order_release);
    spin_until(counters.answered, turn);
  };
  return sample(budget, round_trip, [] {});
}

Samples copy_there_and_back(size_t bytes, Seconds budget) {
  Echo echo(bytes);
  const auto there = make_buffer(bytes, 0);
  const auto round_trip = [&] {
    std::memcpy(there.data(), echo.request.data(), bytes);
    observe(there.data());
    std::memcpy(echo.reply.data(), there.data(), bytes);
    observe(echo.reply.data());
  };
  return sample(budget, round_trip, [&] { echo.check(); });
}

}  // namespace bench

// What it costs that every handler returns a future, when its result is there already.

#include <benchmark/benchmark.h>
#include <farcall/core/future.h>

#include <thread>

namespace {

using farcall::Future;
using farcall::Value;

[[gnu::noinline]] Value increment(const Value& value) { return value.as_int() + 1; }

void direct_call(benchmark::State& state) {
  Value count = 0;
  while (state.KeepRunning()) count = increment(count);
  if (count.as_int() != state.iterations()) state.SkipWithError("wrong count");
}

void ready_future(benchmark::State& state) {
  Value count = 0;
  while (state.KeepRunning()) count = Future::ready(increment(count)).value();
  if (count.as_int() != state.iterations()) state.SkipWithError("wrong count");
}

void then_on_complete_future(benchmark::State& state) {
  Future count = Future::ready(0);
  while (state.KeepRunning()) {
    count = count.then([](const Future& done) { return increment(done.value()); });
  }
  if (count.value().as_int() != state.iterations()) state.SkipWithError("wrong count");
}

BENCHMARK(direct_call);
BENCHMARK(ready_future);
BENCHMARK(then_on_complete_future);

}  // namespace

int main(int argc, char** argv) {
  // Until a process has had a second thread, shared_ptr and mutex skip their atomic instructions.
  std::thread([] {}).join();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}

// The backends that this machine has: the simulated one, and CUDA if there is a GPU.

#include <dlfcn.h>

#include <semaphore>

#include "farcall/cuda/context.h"
#include "farcall/cuda/cuda_backend.h"
#include "tests/cuda/backend_contract.h"
#include "tests/support/simulated_device.h"
#include "tests/support/throws_error.h"

namespace farcall::test {
namespace {

using detail::cuda_backend;
namespace cuda = detail::cuda;

// With a host function that blocks, which needs no kernel and so no compiler.
std::shared_ptr<void> stall_cuda(Stream stream) {
  using Launch = cuda::Result(cuda::StreamHandle, void (*)(void*), void*);
  static auto* launch =
      reinterpret_cast<Launch*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchHostFunc"));
  auto* gate = new std::binary_semaphore(0);  // Never freed: the driver's thread may be inside it.
  const auto await_gate = [](void* gate) { static_cast<std::binary_semaphore*>(gate)->acquire(); };
  const cuda::Context::Scope scope(cuda::Context::of(stream.device));
  cuda::check(launch(stream.handle, await_gate, gate), "stalling a stream", stream.device);
  return {gate, [](std::binary_semaphore* gate) { gate->release(); }};
}

std::vector<BackendUnderTest> present_backends() {
  std::vector<BackendUnderTest> backends{
      {"simulated", []() -> detail::DeviceBackend& { return simulated_device(); },
       [](Stream stream) -> std::shared_ptr<void> {
         return std::make_shared<StreamHold>(stream);
       }}};
  if (cuda_backend().device_count() > 0) backends.push_back({"cuda", cuda_backend, stall_cuda});
  return backends;
}

INSTANTIATE_TEST_SUITE_P(Backends, BackendContract, ::testing::ValuesIn(present_backends()),
                         ::testing::PrintToStringParamName());

TEST(CudaTest, WithoutAGpuAnyUseSaysWhyThereIsNone) {
  if (cuda_backend().device_count() > 0) GTEST_SKIP() << "this machine has a GPU";
  EXPECT_EQ(cuda_backend().current_device(), Device::cuda(0));
  EXPECT_THAT([] { cuda_backend().pool_stream(Device::cuda(0)); },
              ::testing::AllOf(throws_error(ErrorKind::kFailed, "cuda:0 cannot be used"),
                               throws_error(ErrorKind::kFailed, "driver")));
}

}  // namespace
}  // namespace farcall::test

#include "tests/cuda/fake_driver.h"

#include <map>

#include "farcall/core/error.h"
#include "farcall/core/process.h"
#include "farcall/core/storage.h"

namespace farcall::test {

FakeDriver& fake_driver() { return detail::per_process<FakeDriver>(); }

int& fake_capture_mode() {
  thread_local int mode = 0;
  return mode;
}

namespace {

using namespace detail::cuda;

constexpr Result kInvalidValue{1};
constexpr Result kInvalidContext{201};
constexpr Result kLaunchFailed{719};

// Larger blocks are counted but have no bytes.
constexpr size_t kMaxBackedBytes = size_t{1} << 20;

// A context's handle, and its pool's, point to its device's entry.
std::array<int, SimulatedDevice::kDeviceCount> ordinals{0, 1};
thread_local std::vector<const int*> context_stack;

struct FakeEvent {
  Device device;
  std::shared_ptr<detail::Event> recorded;
};

class Blocks {
 public:
  void* add(Device device, size_t bytes) {
    auto storage = fake_driver().device.allocate_pinned(device, std::min(bytes, kMaxBackedBytes));
    const std::lock_guard lock(mutex_);
    blocks_[storage->data()] = {storage, bytes};
    return storage->data();
  }

  size_t remove(void* data) {
    const std::lock_guard lock(mutex_);
    return blocks_.extract(data).mapped().second;
  }

 private:
  std::mutex mutex_;  // Guards blocks_.
  std::map<void*, std::pair<std::shared_ptr<detail::Storage>, size_t>> blocks_;
};

Blocks& blocks() { return detail::per_process<Blocks>(); }

void require(bool condition, Result otherwise = kInvalidValue) {
  if (!condition) throw Result{otherwise};
}

// Runs `call` with the device of the current context.
template <class Call>
Result in_context(Call call) {
  try {
    require(fake_driver().initialized, Result::kNotInitialized);
    require(!context_stack.empty(), kInvalidContext);
    call(Device::cuda(*context_stack.back()));
    return Result::kSuccess;
  } catch (const Result& result) {
    return result;
  } catch (const Error& error) {
    return error.kind() == ErrorKind::kFailed ? kLaunchFailed : kInvalidContext;
  }
}

}  // namespace

extern "C" {

Result cuInit(unsigned) {
  fake_driver().initialized = fake_driver().init_result == Result::kSuccess;
  return fake_driver().init_result;
}

Result cuGetErrorName(Result result, const char** name) {
  *name = result == Result::kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OTHER";
  return Result::kSuccess;
}

Result cuGetErrorString(Result result, const char** text) {
  *text = result == kLaunchFailed ? "launch failure" : "refused";
  return Result::kSuccess;
}

Result cuDeviceGetCount(int* count) {
  *count = SimulatedDevice::kDeviceCount;
  return fake_driver().initialized ? Result::kSuccess : Result::kNotInitialized;
}

Result cuDeviceGet(int* device, int ordinal) {
  *device = ordinals.at(ordinal);
  return Result::kSuccess;
}

Result cuDevicePrimaryCtxRetain(ContextHandle* context, int device) {
  ++fake_driver().context_retains.at(device);
  *context = &ordinals[device];
  return Result::kSuccess;
}

Result cuCtxPushCurrent_v2(ContextHandle context) {
  context_stack.push_back(static_cast<const int*>(context));
  return Result::kSuccess;
}

Result cuCtxPopCurrent_v2(ContextHandle*) {
  return in_context([](Device) { context_stack.pop_back(); });
}

Result cuCtxGetDevice(int* index) {
  return in_context([&](Device device) { *index = device.index(); });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, fake_capture_mode());
  return Result::kSuccess;
}

Result cuStreamCreate(StreamHandle* stream, unsigned flags) {
  return in_context([&](Device device) {
    require(flags == kStreamNonBlocking);
    *stream = fake_driver().device.make_stream(device).handle;
  });
}

Result cuStreamWaitEvent(StreamHandle stream, EventHandle event, unsigned) {
  return in_context([&](Device device) {
    static_cast<FakeEvent*>(event)->recorded->block({device, stream});
  });
}

Result cuEventCreate(EventHandle* event, unsigned flags) {
  return in_context([&](Device device) {
    require(flags == kEventWithoutTiming);
    ++fake_driver().events_made;
    ++fake_driver().live_events;
    *event = new FakeEvent{device};
  });
}

Result cuEventRecord(EventHandle handle, StreamHandle stream) {
  return in_context([&](Device device) {
    auto& event = *static_cast<FakeEvent*>(handle);
    require(event.device == device, kInvalidContext);
    event.recorded = fake_driver().device.record({device, stream});
  });
}

Result cuEventQuery(EventHandle event) {
  return in_context([&](Device) {
    require(fake_capture_mode() == kCaptureModeRelaxed);
    require(static_cast<FakeEvent*>(event)->recorded->passed(), Result::kNotReady);
  });
}

Result cuEventDestroy_v2(EventHandle event) {
  return in_context([&](Device) {
    --fake_driver().live_events;
    delete static_cast<FakeEvent*>(event);
  });
}

Result cuMemPoolCreate(PoolHandle* pool, const PoolProperties* properties) {
  *pool = &ordinals.at(properties->device);
  return Result::kSuccess;
}

Result cuMemPoolSetAttribute(PoolHandle, int attribute, void*) {
  return attribute == kPoolReleaseThreshold ? Result::kSuccess : kInvalidValue;
}

Result cuMemAllocFromPoolAsync(DevicePointer* data, size_t bytes, PoolHandle pool, StreamHandle) {
  return in_context([&](Device device) {
    require(bytes != 0 && pool == &ordinals[device.index()]);
    require(bytes <= FakeDriver::kMemoryBytes, Result::kOutOfMemory);
    *data = reinterpret_cast<DevicePointer>(blocks().add(device, bytes));
  });
}

// At once, which is the earliest that the driver could.
Result cuMemFreeAsync(DevicePointer data, StreamHandle) {
  return in_context([&](Device) { blocks().remove(reinterpret_cast<void*>(data)); });
}

Result cuMemHostAlloc(void** data, size_t bytes, unsigned flags) {
  return in_context([&](Device device) {
    require(bytes != 0 && flags == kPinnedForAllContexts);
    require(bytes <= FakeDriver::kMemoryBytes, Result::kOutOfMemory);
    *data = blocks().add(device, bytes);
    fake_driver().pinned_bytes += bytes;
  });
}

Result cuMemFreeHost(void* data) {
  return in_context([&](Device) {
    fake_driver().pinned_bytes -= blocks().remove(data);
    fake_driver().pinned_bytes.notify_all();
  });
}

Result cuMemcpyAsync(DevicePointer to, DevicePointer from, size_t bytes, StreamHandle stream) {
  return in_context([&](Device device) {
    fake_driver().device.copy({device, stream}, reinterpret_cast<void*>(to),
                              reinterpret_cast<const void*>(from), bytes);
  });
}

}  // extern "C"
}  // namespace farcall::test

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace farcall {

// Where a tensor's memory is: the host, or one CUDA device.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index) { return Device(index); }

  constexpr bool is_cpu() const { return index_ < 0; }
  constexpr int index() const { return index_; }  // -1 for the host.

  friend constexpr bool operator==(Device, Device) = default;

 private:
  constexpr explicit Device(int index) : index_(index) {}
  int index_ = -1;
};

// "cpu" or "cuda:0".
std::string to_string(Device device);

// A queue of device work. It does not own `handle`, which on CUDA is a cudaStream_t; null is the
// device's default stream.
struct Stream {
  Device device;
  void* handle = nullptr;

  friend bool operator==(const Stream&, const Stream&) = default;
};

// The stream that this thread's work on `device` is ordered on. Handlers and callbacks launch their
// kernels on it. Without a StreamGuard it is the default stream.
Stream current_stream(Device device);

// Makes streams current on this thread, one for each device, until the end of the scope.
class StreamGuard {
 public:
  explicit StreamGuard(Stream stream);
  explicit StreamGuard(const std::vector<Stream>& streams);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  size_t count_;
};

namespace detail {

// The streams that guards have made current on this thread, the innermost last.
const std::vector<Stream>& guarded_streams();

}  // namespace detail
}  // namespace farcall

#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "farcall/core/device.h"

namespace farcall::detail {

// The memory behind tensors. Usable from any thread.
class Storage {
 public:
  // `release` runs once, on any thread, when no tensor and no stream uses the memory any more.
  Storage(void* data, std::function<void()> release) : data_(data), release_(std::move(release)) {}
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  void* data() const { return data_; }

  // Keeps the memory past its last tensor, until the work given to `stream` by then has finished.
  void mark_used_on(Stream stream);

 private:
  void* data_;
  std::function<void()> release_;
  std::mutex mutex_;  // Guards streams_.
  std::vector<Stream> streams_;
};

}  // namespace farcall::detail

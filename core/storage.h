#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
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

  // Says that `release` is itself ordered behind the work of `stream`, so that mark_used_on() can
  // ignore that one. Call it before the storage is shared.
  void set_release_stream(Stream stream) { release_stream_ = stream; }

  // In-place operators refuse such memory. Set it before the storage is shared.
  void set_read_only() { read_only_ = true; }
  bool read_only() const { return read_only_; }

  // Whether an operator has changed it in place, which the memory's owner may need to hear of.
  void note_written() { written_.store(true, std::memory_order_relaxed); }
  bool was_written() const { return written_.load(std::memory_order_relaxed); }

 private:
  void* data_;
  bool read_only_ = false;
  std::atomic<bool> written_ = false;
  std::function<void()> release_;
  std::optional<Stream> release_stream_;
  std::mutex mutex_;  // Guards streams_.
  std::vector<Stream> streams_;
};

}  // namespace farcall::detail

#pragma once

#include <deque>

#include "farcall/agent/link/frame.h"
#include "farcall/agent/link/wire.h"

namespace farcall::detail {

// Frames on their way to a wire. Tensors are written from where they are. For one thread at a time.
class FrameWriter {
 public:
  // Puts up to `inline_bytes` of the parcel's tensors in its frame, and returns the others. Throws
  // if the peer has long stopped reading.
  std::vector<Tensor> add(Parcel parcel, size_t inline_bytes);

  // Writes what the wire takes, and returns how much. The tensors of finished frames are added to
  // `spent`, for the caller to drop where that is safe.
  size_t flush(Wire& wire, std::vector<Tensor>& spent);

  size_t queued_bytes() const { return queued_bytes_; }

 private:
  struct Frame {
    FrameHeader header{};
    std::string table;
    std::string body;
    std::vector<Tensor> tensors;
    size_t unwritten_bytes = 0;
  };

  void add_piece(Frame& frame, const void* data, size_t bytes);
  void advance(size_t bytes, std::vector<Tensor>& spent);

  std::deque<Frame> frames_;
  std::vector<iovec> pieces_;  // Into frames_. Those before next_piece_ are written.
  size_t next_piece_ = 0;
  size_t queued_bytes_ = 0;
  uint64_t frames_added_ = 0;
};

}  // namespace farcall::detail

#include "farcall/agent/link/frame_writer.h"

#include <climits>

#include "farcall/agent/link/tensor_table.h"

namespace farcall::detail {
namespace {

// So that a fast reader cannot keep one flush, and its lock, going.
constexpr size_t kMaxFlushBytes = size_t{2} << 20;

// Credit keeps a sound peer far below this.
constexpr size_t kMaxQueuedFrames = size_t{1} << 20;

int64_t nanoseconds_left(Deadline deadline, Deadline now) {
  if (deadline == kNever) return -1;
  return std::max<int64_t>(0, std::chrono::nanoseconds(deadline - now).count());
}

}  // namespace

std::vector<Tensor> FrameWriter::add(Parcel parcel, size_t inline_bytes) {
  if (frames_.size() == kMaxQueuedFrames) {
    throw Error(ErrorKind::kFailed, "it has left a million messages unread");
  }
  Frame& frame = frames_.emplace_back();
  TensorRoutes routes = write_table(parcel, inline_bytes, frame.table);
  frame.body = std::move(parcel.message.body);
  frame.tensors = std::move(routes.in_frame);
  const bool is_dated = parcel.deadline != kNever || parcel.type == ParcelType::kPong;
  const Deadline now = is_dated ? Clock::now() : Deadline();
  frame.header = {parcel.id,
                  nanoseconds_left(parcel.deadline, now),
                  std::chrono::nanoseconds(now.time_since_epoch()).count(),
                  parcel.sequence,
                  parcel.loan,
                  static_cast<uint32_t>(frame.table.size()),
                  static_cast<uint32_t>(frame.body.size()),
                  parcel.type,
                  parcel.housekeeping,
                  parcel.body_is_last_tensor};
  seal(frame.header, frame.table, frames_added_++);
  add_piece(frame, &frame.header, sizeof frame.header);
  add_piece(frame, frame.table.data(), frame.table.size());
  add_piece(frame, frame.body.data(), frame.body.size());
  for (const Tensor& tensor : frame.tensors) add_piece(frame, tensor.data(), tensor.bytes());
  return std::move(routes.by_channel);
}

void FrameWriter::add_piece(Frame& frame, const void* data, size_t bytes) {
  if (bytes == 0) return;
  pieces_.push_back({const_cast<void*>(data), bytes});
  frame.unwritten_bytes += bytes;
  queued_bytes_ += bytes;
}

size_t FrameWriter::flush(Wire& wire, std::vector<Tensor>& spent) {
  size_t total = 0;
  while (queued_bytes_ != 0 && total < kMaxFlushBytes) {
    const size_t count = std::min<size_t>(pieces_.size() - next_piece_, IOV_MAX);
    const size_t written = wire.write({&pieces_[next_piece_], count});
    if (written == 0) break;
    advance(written, spent);
    total += written;
  }
  return total;
}

void FrameWriter::advance(size_t bytes, std::vector<Tensor>& spent) {
  queued_bytes_ -= bytes;
  for (size_t left = bytes; left != 0;) {
    iovec& piece = pieces_[next_piece_];
    const size_t count = std::min(left, piece.iov_len);
    piece = {static_cast<char*>(piece.iov_base) + count, piece.iov_len - count};
    left -= count;
    if (piece.iov_len == 0) ++next_piece_;

    Frame& frame = frames_.front();
    frame.unwritten_bytes -= count;
    if (frame.unwritten_bytes != 0) continue;
    if (spent.empty()) spent.swap(frame.tensors);
    std::move(frame.tensors.begin(), frame.tensors.end(), std::back_inserter(spent));
    frames_.pop_front();
  }
  if (2 * next_piece_ >= pieces_.size()) {
    pieces_.erase(pieces_.begin(), pieces_.begin() + next_piece_);
    next_piece_ = 0;
  }
}

}  // namespace farcall::detail

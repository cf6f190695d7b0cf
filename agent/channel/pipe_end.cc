#include "farcall/agent/channel/pipe_end.h"

#include <tensorpipe/common/cpu_buffer.h>

#include <cstring>

#include "farcall/core/error.h"

namespace farcall::detail {
namespace {

namespace tp = tensorpipe;

// Together they bound how long a transfer waits behind a larger one.
constexpr size_t kSliceBytes = size_t{4} << 20;
constexpr int kMaxSlicesInFlight = 2;
static_assert(kSliceBytes <= Transfer::kMaxSkippedPieceBytes);

constexpr size_t kMaxPiecesPerSlice = 256;

}  // namespace

void PipeEnd::attach(std::shared_ptr<tp::Pipe> pipe) {
  if (failed_ || pipe_) return;
  pipe_ = std::move(pipe);
  read_descriptor();
  advance();
}

void PipeEnd::send(Transfer transfer) {
  if (!failed_) outgoing_.add(std::move(transfer));
  advance();
}

void PipeEnd::receive(Transfer transfer) {
  if (!failed_) incoming_.emplace(transfer.id(), std::move(transfer));
  advance();
}

void PipeEnd::fail(const std::string& reason) {
  if (std::exchange(failed_, true)) return;
  pipe_.reset();
  outgoing_ = {};
  incoming_.clear();
  report([&] { failure_ = reason; });
}

void PipeEnd::take_news(std::vector<uint64_t>& arrived) {
  const std::lock_guard lock(news_mutex_);
  if (arrived_.empty() && failure_) throw Error(ErrorKind::kFailed, *failure_);
  arrived.insert(arrived.end(), arrived_.begin(), arrived_.end());
  arrived_.clear();
  has_news_ = failure_.has_value();
}

void PipeEnd::advance() {
  if (failed_) return;
  try {
    if (open_) attach(std::exchange(open_, nullptr)());
    if (!pipe_) return;
    while (!outgoing_.empty() && slices_in_flight_ < kMaxSlicesInFlight) write_slice();
    if (next_slice_) read_slice();
  } catch (...) {
    fail(current_error().what());
  }
}

void PipeEnd::write_slice() {
  Transfer& transfer = outgoing_.current();
  const uint64_t id = transfer.id();
  tp::Message slice;
  slice.metadata.assign(reinterpret_cast<const char*>(&id), sizeof id);
  std::vector<Tensor> memory;
  for (size_t room = std::min(kSliceBytes, transfer.remaining_bytes());
       room != 0 && memory.size() < kMaxPiecesPerSlice;) {
    memory.push_back(transfer.current());
    const std::span<char> piece = transfer.take_piece(room);
    // Naming the target device saves a round trip.
    slice.tensors.push_back(
        {tp::CpuBuffer{piece.data()}, piece.size(), tp::Device(tp::kCpuDeviceType, 0)});
    room -= piece.size();
  }
  outgoing_.end_turn();
  ++slices_in_flight_;
  pipe_->write(std::move(slice), then(std::move(memory), [this] { --slices_in_flight_; }));
}

void PipeEnd::read_descriptor() {
  const auto slice = std::make_shared<tp::Descriptor>();
  pipe_->readDescriptor([slice, go_on = then({}, [this, slice] {
                                  next_slice_ = std::move(*slice);
                                })](const tp::Error& error, tp::Descriptor descriptor) {
    *slice = std::move(descriptor);
    go_on(error);
  });
}

void PipeEnd::read_slice() {
  const Error malformed(ErrorKind::kFailed, "a slice of a tensor has the wrong length");
  uint64_t id = 0;
  if (next_slice_->metadata.size() != sizeof id || !next_slice_->payloads.empty())
    throw Error(malformed);
  std::memcpy(&id, next_slice_->metadata.data(), sizeof id);
  const auto found = incoming_.find(id);
  if (found == incoming_.end()) return;

  Transfer& transfer = found->second;
  tp::Allocation allocation;
  std::vector<Tensor> memory;
  for (const tp::Descriptor::Tensor& described : next_slice_->tensors) {
    if (transfer.remaining_bytes() == 0) throw Error(malformed);
    memory.push_back(transfer.current());
    const std::span<char> piece = transfer.take_piece(described.length);
    if (piece.size() != described.length) throw Error(malformed);
    allocation.tensors.push_back({tp::CpuBuffer{piece.data()}});
  }
  const bool is_last = transfer.remaining_bytes() == 0;
  if (is_last) incoming_.erase(found);
  next_slice_.reset();
  pipe_->read(std::move(allocation), then(std::move(memory), [this, id, is_last] {
                if (is_last) report([&] { arrived_.push_back(id); });
              }));
  read_descriptor();
}

void PipeEnd::report(const std::function<void()>& change) {
  {
    const std::lock_guard lock(news_mutex_);
    change();
    has_news_ = true;
  }
  wake_();
}

std::function<void(const tp::Error&)> PipeEnd::then(std::vector<Tensor> memory, Task next) {
  return [self = shared_from_this(), memory = std::move(memory),
          next = std::move(next)](const tp::Error& error) {
    self->loop_->post([self, next, error] {
      if (error) {
        // Not error.what(), which adds a place in the source.
        return self->fail(error.castToType<tp::BaseError>()->what());
      }
      next();
      self->advance();
    });
  };
}

}  // namespace farcall::detail

#pragma once

#include <vector>

#include "farcall/core/tensor.h"
#include "farcall/rpc/traffic.h"

namespace farcall::detail {

// Moves the tensors that are too large for a link's wire, beside it, so that they hold up no small
// call. A transfer is a list of dense CPU tensors, none empty, under an id that is used once in
// each direction. Both ends name it, in either order. Nothing blocks.
//
// Any thread may call send() and has_work_in_hand(). The rest is for the link's holder.
class TensorChannel {
 public:
  virtual ~TensorChannel() = default;

  virtual Channel kind() const = 0;

  virtual void send(uint64_t id, std::vector<Tensor> tensors) = 0;

  // `into` may be one tensor with no data, for a transfer that is to be skipped.
  virtual void receive(uint64_t id, std::vector<Tensor> into) = 0;

  // Does a bounded amount of work, and says whether there was any. Adds the ids of the transfers
  // that have arrived whole. Throws if the channel is broken.
  virtual bool pump(std::vector<uint64_t>& arrived) = 0;

  // Whether a transfer is under way that gets on only by pump().
  virtual bool has_work_in_hand() const = 0;

  // Sees to it that the link is woken when pump() has work, or returns false if it has some now.
  virtual bool prepare_to_sleep() = 0;
};

}  // namespace farcall::detail

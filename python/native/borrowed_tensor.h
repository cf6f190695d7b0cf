#pragma once

#include "farcall/core/storage.h"
#include "farcall/core/tensor.h"
#include "farcall/python/gil.h"

namespace farcall::detail::py {

// Completes `view`, whose memory belongs to `owner`, with a storage that keeps `owner` alive.
inline Tensor borrowed_tensor(TensorImpl view, nb::handle owner) {
  view.storage =
      std::make_shared<Storage>(view.data, [object = owner.ptr()] { drop_reference(object); });
  owner.inc_ref();
  return Tensor(std::move(view));
}

}  // namespace farcall::detail::py

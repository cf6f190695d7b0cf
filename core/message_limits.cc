#include "farcall/core/message_limits.h"

#include <fmt/core.h>

#include <array>

#include "farcall/core/error.h"

namespace farcall::detail {

void check_tensor_load(size_t count, size_t bytes) {
  if (count > kMaxTensorsInMessage) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("a message can hold at most {} tensors. Stack them, or send them in "
                            "several calls.",
                            kMaxTensorsInMessage));
  }
  if (bytes > kMaxTensorBytesInMessage) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("a message can hold {} of tensors, but this one has {} or more. Send "
                            "them in several calls, and expand a tensor only where it is used.",
                            describe_bytes(kMaxTensorBytesInMessage), describe_bytes(bytes)));
  }
}

void check_value_bytes(size_t bytes) {
  if (bytes < kMaxValueBytesInMessage) return;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("a message must hold less than {} beside its tensors, but this one has "
                          "{} or more. Send data of that size as tensors, or in several calls.",
                          describe_bytes(kMaxValueBytesInMessage), describe_bytes(bytes)));
}

std::string describe_bytes(size_t bytes) {
  static constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  while (amount >= 1024) {
    amount /= 1024;
    ++unit;
  }
  return fmt::format("{:.4g} {}", amount, kUnits.at(unit));
}

}  // namespace farcall::detail

#pragma once

#include <array>
#include <cstddef>
#include <unordered_map>

namespace farcall::detail::py {

// Maps addresses to values, and allocates nothing for the few that most messages have.
template <class T>
class IdentityMap {
 public:
  // The value for `key`, which starts out as T(). It stays in place as the map grows.
  T& operator[](const void* key) {
    for (size_t i = 0; i < size_; ++i) {
      if (keys_[i] == key) return values_[i];
    }
    if (size_ == kInlineSize) return others_[key];
    keys_[size_] = key;
    return values_[size_++];
  }

 private:
  static constexpr size_t kInlineSize = 4;

  size_t size_ = 0;
  std::array<const void*, kInlineSize> keys_{};
  std::array<T, kInlineSize> values_{};
  std::unordered_map<const void*, T> others_;
};

}  // namespace farcall::detail::py

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

namespace farcall {

// A tensor's sizes or strides: a vector of int64_t that allocates nothing at the usual ranks.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }
  static Dims filled(size_t count, int64_t value) {
    Dims dims;
    for (size_t i = 0; i < count; ++i) dims.push_back(value);
    return dims;
  }

  size_t size() const { return spilled_.empty() ? inline_size_ : spilled_.size(); }
  bool empty() const { return size() == 0; }
  int64_t* data() { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  const int64_t* data() const { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  int64_t* begin() { return data(); }
  int64_t* end() { return data() + size(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + size(); }
  int64_t& operator[](size_t i) { return data()[i]; }
  int64_t operator[](size_t i) const { return data()[i]; }

  void push_back(int64_t value) {
    if (size() < inline_.size()) {
      inline_[inline_size_++] = value;
      return;
    }
    if (spilled_.empty()) spilled_.assign(inline_.begin(), inline_.end());
    spilled_.push_back(value);
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<int64_t, 5> inline_{};
  size_t inline_size_ = 0;
  std::vector<int64_t> spilled_;
};

// "[2, 3]".
inline std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (const int64_t value : dims) text += (text.size() > 1 ? ", " : "") + std::to_string(value);
  return text + "]";
}

}  // namespace farcall

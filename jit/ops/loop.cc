#include "farcall/jit/ops/loop.h"

#include <memory_resource>

#include "farcall/core/layout.h"
#include "farcall/jit/ops/convert.h"
#include "farcall/jit/ops/type.h"

namespace farcall::detail::jit {
namespace {

constexpr int64_t kBlockLength = 512;  // A few such blocks fit in the first-level cache.
constexpr size_t kWidestElement = 8;

// The dimensions worth walking, the innermost in memory first.
Dims walking_order(const Tensor& output) {
  Dims order;
  for (size_t dim = output.rank(); dim-- > 0;) {
    if (output.sizes()[dim] != 1) order.push_back(static_cast<int64_t>(dim));
  }
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return output.strides()[a] < output.strides()[b]; });
  return order;
}

// How far `value` moves for one step along the dimension that is `from_last` before the last.
int64_t step_bytes(const Value& value, size_t from_last) {
  if (value.kind() != Value::Kind::kTensor) return 0;
  const Tensor& tensor = value.as_tensor();
  if (from_last >= tensor.rank()) return 0;
  const size_t dim = tensor.rank() - 1 - from_last;
  if (tensor.sizes()[dim] == 1) return 0;
  return tensor.strides()[dim] * static_cast<int64_t>(element_bytes(tensor.dtype()));
}

class Loop {
 public:
  Loop(BlockFunction function, std::span<const LoopOperand> operands, size_t input_count)
      : function_(function),
        operands_(operands),
        input_count_(input_count),
        cursors_(operands.size(), &arena_),
        block_(operands.size(), &arena_) {
    merge_dimensions(operands.back().value->as_tensor());
    for (size_t i = 0; i < operands.size(); ++i) place_cursor(i);
  }

  bool run() {
    walk(sizes_.size() - 1);
    return fault_ == 0;
  }

 private:
  struct Cursor {
    char* at = nullptr;
    DType dtype = DType::kBool;
    void* buffer = nullptr;          // Null if the function can work on the tensor itself.
    const char* repeated = nullptr;  // The element that the buffer is full of, if any.
    union {
      bool boolean;
      int64_t integer;
      double real;
    } number{};
  };

  int64_t step(size_t level, size_t i) const { return steps_[level * operands_.size() + i]; }

  // Dimensions that every operand walks as one become one, so that rows are long.
  void merge_dimensions(const Tensor& output) {
    const size_t count = operands_.size();
    steps_.reserve(count * (output.rank() + 1));
    for (const int64_t dim : walking_order(output)) {
      const size_t level = sizes_.size();
      bool continues = level > 0;
      for (size_t i = 0; i < count; ++i) {
        steps_.push_back(step_bytes(*operands_[i].value, output.rank() - 1 - dim));
        continues = continues && steps_.back() == step(level - 1, i) * sizes_[level - 1];
      }
      if (continues) {
        sizes_[level - 1] *= output.sizes()[dim];
        steps_.resize(level * count);
      } else {
        sizes_.push_back(output.sizes()[dim]);
      }
    }
    if (sizes_.empty()) {
      sizes_.push_back(1);
      steps_.resize(count);
    }
    block_length_ = sizes_[0];
  }

  void place_cursor(size_t i) {
    const LoopOperand& operand = operands_[i];
    const Value& value = *operand.value;
    Cursor& cursor = cursors_[i];
    if (value.kind() == Value::Kind::kTensor) {
      cursor.at = static_cast<char*>(value.as_tensor().data());
      cursor.dtype = value.as_tensor().dtype();
    } else {
      cursor.at = reinterpret_cast<char*>(&cursor.number);
      cursor.dtype = type_of(value).dtype;
      if (cursor.dtype == DType::kBool) cursor.number.boolean = value.as_bool();
      if (cursor.dtype == DType::kInt64) cursor.number.integer = value.as_int();
      if (cursor.dtype == DType::kFloat64) cursor.number.real = value.as_float();
    }
    const auto bytes = static_cast<int64_t>(element_bytes(cursor.dtype));
    const bool packed = operand.once || sizes_[0] == 1 || step(0, i) == bytes;
    if (packed && operand.seen_as == cursor.dtype && operand.rounded_to == cursor.dtype) return;
    block_length_ = std::min(block_length_, kBlockLength);
    cursor.buffer = arena_.allocate(block_length_ * element_bytes(operand.seen_as));
  }

  void walk(size_t level) {
    if (level == 0) {
      for (int64_t start = 0; start < sizes_[0]; start += block_length_) run_block(start);
      return;
    }
    for (int64_t index = 0; index < sizes_[level]; ++index) {
      walk(level - 1);
      advance(level, 1);
    }
    advance(level, -sizes_[level]);
  }

  void advance(size_t level, int64_t count) {
    for (size_t i = 0; i < cursors_.size(); ++i) cursors_[i].at += count * step(level, i);
  }

  void run_block(int64_t start) {
    const int64_t length = std::min(block_length_, sizes_[0] - start);
    for (size_t i = 0; i < cursors_.size(); ++i) {
      char* first = cursors_[i].at + start * step(0, i);
      block_[i] = cursors_[i].buffer != nullptr ? cursors_[i].buffer : first;
      if (cursors_[i].buffer != nullptr && i < input_count_) gather(i, first, length);
    }
    fault_ |= function_(length, block_.data());
    for (size_t i = input_count_; i < cursors_.size(); ++i) {
      const Cursor& output = cursors_[i];
      if (output.buffer == nullptr) continue;
      const DType written = operands_[i].seen_as;
      convert(output.at + start * step(0, i), output.dtype, output.buffer, written,
              element_bytes(written), length);
    }
  }

  void gather(size_t i, const char* first, int64_t length) {
    Cursor& input = cursors_[i];
    const LoopOperand& operand = operands_[i];
    // A row's first block is its longest, so what was repeated for that one serves the rest.
    if (step(0, i) == 0 && std::exchange(input.repeated, first) == first) return;
    if (operand.rounded_to == input.dtype || operand.rounded_to == operand.seen_as) {
      convert(input.buffer, operand.seen_as, first, input.dtype, step(0, i), length);
      return;
    }
    alignas(kWidestElement) char rounded[kBlockLength * kWidestElement];
    convert(rounded, operand.rounded_to, first, input.dtype, step(0, i), length);
    convert(input.buffer, operand.seen_as, rounded, operand.rounded_to,
            element_bytes(operand.rounded_to), length);
  }

  const BlockFunction function_;
  const std::span<const LoopOperand> operands_;
  const size_t input_count_;

  // Small calls never reach the heap.
  std::array<char, 4096> stack_;
  std::pmr::monotonic_buffer_resource arena_{stack_.data(), stack_.size()};

  Dims sizes_;                                // For each level, the innermost first.
  std::pmr::vector<int64_t> steps_{&arena_};  // In bytes, for each level and operand.
  std::pmr::vector<Cursor> cursors_;
  std::pmr::vector<void*> block_;
  int64_t block_length_ = 0;
  int fault_ = 0;
};

}  // namespace

bool broadcast_into(Dims& sizes, const Dims& other) {
  if (sizes == other) return true;
  const bool longer = other.size() > sizes.size();
  Dims both = longer ? other : sizes;
  const Dims& shorter = longer ? sizes : other;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = both[both.size() - shorter.size() + i];
    if (size == 1) size = shorter[i];
    if (size != shorter[i] && shorter[i] != 1) return false;
  }
  sizes = std::move(both);
  return true;
}

Tensor allocate_output(const Dims& sizes, DType dtype, std::span<const LoopOperand> inputs) {
  Tensor output = Tensor::empty(sizes, dtype);
  for (const LoopOperand& input : inputs) {
    if (input.value->kind() != Value::Kind::kTensor) continue;
    const Tensor& model = input.value->as_tensor();
    if (model.sizes() != sizes) continue;
    if (model.is_contiguous()) break;
    TensorImpl reordered = output.impl();
    reordered.strides = dense_strides_like(sizes, model.strides());
    return Tensor(std::move(reordered));
  }
  return output;
}

bool run_loop(BlockFunction function, std::span<const LoopOperand> operands, size_t input_count) {
  if (operands.back().value->as_tensor().numel() == 0) return true;
  return Loop(function, operands, input_count).run();
}

}  // namespace farcall::detail::jit

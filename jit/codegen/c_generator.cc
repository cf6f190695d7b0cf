#include "farcall/jit/codegen/c_generator.h"

#include <fmt/core.h>

#include <cmath>

namespace farcall::detail::jit {
namespace {

// The build turns scalar_math.h into a string literal.
constexpr std::string_view kPrelude =
#include "scalar_math_text.inc"
    ;

// A variable holds a half as a float, rounded to the half's precision.
std::string_view variable_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return "uint8_t";
    case DType::kInt32:
      return "int32_t";
    case DType::kInt64:
      return "int64_t";
    case DType::kFloat64:
      return "double";
    default:
      return "float";
  }
}

std::string_view element_type(DType dtype) {
  return is_half(dtype) ? "uint16_t" : variable_type(dtype);
}

std::string loaded(DType dtype, const std::string& element) {
  if (is_half(dtype)) return fmt::format("from_{}({})", to_string(dtype), element);
  return dtype == DType::kBool ? element + " != 0" : element;
}

std::string stored(DType dtype, const std::string& value) {
  return is_half(dtype) ? fmt::format("to_{}({})", to_string(dtype), value) : value;
}

std::string rounded(DType dtype, std::string_view value) {
  if (dtype == DType::kBool) return fmt::format("({}) != 0", value);
  const std::string cast = fmt::format("({})({})", variable_type(dtype), value);
  return loaded(dtype, stored(dtype, cast));
}

std::string literal(const Value& number) {
  if (number.kind() == Value::Kind::kBool) return number.as_bool() ? "1" : "0";
  // Unsigned, because C has no literal for the lowest int64.
  if (number.kind() == Value::Kind::kInt)
    return fmt::format("{}u", static_cast<uint64_t>(number.as_int()));
  const double real = number.as_float();
  if (std::isnan(real)) return "__builtin_nan(\"\")";
  if (std::isinf(real)) return real > 0 ? "__builtin_inf()" : "-__builtin_inf()";
  return fmt::format("{:a}", real);
}

// Node n becomes the variable vn, and operand n of the block function the pointer pn.
class KernelWriter {
 public:
  explicit KernelWriter(const Kernel& kernel) : types_(kernel.input_types) {
    const Graph& body = kernel.body;
    for (NodeId id = 0; id < body.input_count; ++id) write_input(id);
    for (NodeId id = body.input_count; id < body.result; ++id) {
      const Node& node = body.nodes[id];
      types_.push_back(node.op != nullptr ? write_operator(id, node) : write_constant(id, node));
    }
    size_t pointer = body.input_count;
    for (const NodeId output : body.nodes[body.result].operands) write_output(pointer++, output);
  }

  // The loop is a function of its own because compilers heed `restrict` only on parameters.
  std::string text(const std::string& symbol) const {
    return fmt::format(
        "\nstatic inline int {0}_loop(int64_t count{1}) {{\n"
        "  int fault = 0;\n"
        "{2}"
        "  for (int64_t i = 0; i < count; ++i) {{\n"
        "{3}"
        "  }}\n"
        "  return fault;\n"
        "}}\n\n"
        "int {0}(int64_t count, void* const* data) {{ return {0}_loop(count{4}); }}\n",
        symbol, parameters_, before_loop_, loop_, arguments_);
  }

 private:
  void add_pointer(size_t index, std::string_view qualifier, DType dtype) {
    parameters_ += fmt::format(", {}{}* restrict p{}", qualifier, element_type(dtype), index);
    arguments_ += fmt::format(", data[{}]", index);
  }

  static std::string definition(NodeId id, DType dtype, const std::string& value) {
    return fmt::format("  const {} v{} = {};\n", variable_type(dtype), id, value);
  }

  void write_input(NodeId id) {
    const DType dtype = types_[id].dtype;
    add_pointer(id, "const ", dtype);
    if (types_[id].kind == Type::Kind::kTensor) {
      loop_ += "  " + definition(id, dtype, loaded(dtype, fmt::format("p{}[i]", id)));
    } else {
      before_loop_ += definition(id, dtype, loaded(dtype, fmt::format("p{}[0]", id)));
    }
  }

  Type write_constant(NodeId id, const Node& node) {
    const Type type = type_of(node.constant);
    before_loop_ += definition(id, type.dtype, literal(node.constant));
    return type;
  }

  Type write_operator(NodeId id, const Node& node) {
    std::vector<Type> types;
    for (const NodeId operand : node.operands) types.push_back(types_[operand]);
    const Typing typing = infer_typing(*node.op, node.usage, types);
    std::string operands;
    for (size_t i = 0; i < types.size(); ++i) {
      std::string value = fmt::format("v{}", node.operands[i]);
      if (types[i].dtype != typing.rounded_to[i]) value = rounded(typing.rounded_to[i], value);
      operands += fmt::format("{}{} = {}", i == 0 ? "" : ", ", "abc"[i], value);
    }
    loop_ += fmt::format(
        "    {1} v{0};\n"
        "    {{ typedef {2} T; const T {3}; v{0} = {4}; }}\n",
        id, variable_type(typing.result.dtype), variable_type(typing.formula->dtype), operands,
        rounded(typing.result.dtype, typing.formula->expression));
    return typing.result;
  }

  void write_output(size_t pointer, NodeId id) {
    add_pointer(pointer, "", types_[id].dtype);
    loop_ += fmt::format("    p{}[i] = {};\n", pointer,
                         stored(types_[id].dtype, fmt::format("v{}", id)));
  }

  std::vector<Type> types_;  // For each node written so far.
  std::string parameters_;
  std::string arguments_;
  std::string before_loop_;
  std::string loop_;
};

}  // namespace

std::string generate_c(std::span<const Kernel> kernels) {
  std::string text(kPrelude);
  for (size_t i = 0; i < kernels.size(); ++i)
    text += KernelWriter(kernels[i]).text(kernel_symbol(i));
  return text;
}

std::string kernel_symbol(size_t index) { return fmt::format("farcall_kernel_{}", index); }

}  // namespace farcall::detail::jit

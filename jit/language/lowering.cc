#include "farcall/jit/language/lowering.h"

#include "farcall/jit/language/function_lowering.h"
#include "farcall/jit/language/intrinsic.h"

namespace farcall::detail::jit {
namespace {

constexpr int kMaxDepth = 600;

// What is folded away, or is never evaluated, costs time but no instruction.
constexpr size_t kMaxLoweredParts = 1'000'000;
constexpr size_t kMaxInlinedBytes = size_t{16} << 20;

}  // namespace

const Compilation::Function& Compilation::function(
    const std::shared_ptr<const ScriptSource>& source) {
  const auto found = functions.find(source.get());
  if (found != functions.end()) return found->second;
  auto& sources = builder.program().sources;
  sources.push_back(source);
  Function parsed{static_cast<uint32_t>(sources.size() - 1), parse_function(*source)};
  return functions.emplace(source.get(), std::move(parsed)).first->second;
}

FunctionLowering::Nesting::Nesting(FunctionLowering& lowering, Offset offset)
    : depth_(lowering.compilation_.depth) {
  if (++depth_ > kMaxDepth) lowering.fail(offset, "calls, blocks and brackets nest too deep here");
  if (++lowering.compilation_.lowered_parts > kMaxLoweredParts) {
    lowering.fail(offset,
                  "with the scripts that it calls written out, this one is too long: over a "
                  "million expressions. Use a loop, or split it up.");
  }
  lowering.builder_.check_constants(lowering.place(offset));
}

FunctionLowering::FunctionLowering(Compilation& compilation, const Compilation::Function& function,
                                   std::string receiver)
    : compilation_(compilation),
      builder_(compilation.builder),
      function_(function),
      receiver_(std::move(receiver)) {}

// Called before there are variables, which defaults cannot see.
Signature FunctionLowering::signature() {
  Signature signature{std::string(function_.syntax.name)};
  for (const auto& parameter : function_.syntax.parameters) {
    signature.parameters.push_back({std::string(parameter.name), parameter.passing});
    if (!parameter.fallback) continue;
    const Value* value = builder_.value_if_constant(value_of(*parameter.fallback));
    if (value == nullptr) {
      fail(parameter.fallback->offset,
           "a default must be a number, a bool, None, a string or a tuple of those");
    }
    signature.parameters.back().fallback = *value;
  }
  return signature;
}

std::vector<Register> FunctionLowering::lower_outermost() {
  declare_variables();
  std::vector<Register> homes;
  homes.reserve(function_.syntax.parameters.size());
  for (const auto& each : function_.syntax.parameters) homes.push_back(variables_[each.name].home);
  body();
  return homes;
}

Input FunctionLowering::lower_inlined(SourcePlace call, const std::vector<Input>& arguments) {
  compilation_.inlined_bytes += builder_.program().sources[function_.source]->text.size();
  if (compilation_.inlined_bytes > kMaxInlinedBytes) {
    builder_.fail(call,
                  "with the scripts that it calls written out, this one is too long: over 16 MiB "
                  "of text. Use a loop, or split it up.");
  }
  declare_variables();
  for (size_t i = 0; i < arguments.size(); ++i) {
    builder_.move(call, variables_[function_.syntax.parameters[i].name].home, arguments[i]);
  }
  const auto [result, end] = exit_.emplace(builder_.new_register(), builder_.new_label());
  body();
  builder_.bind(end);
  return {result};
}

Instruction FunctionLowering::instruction(Offset offset, std::string_view intrinsic,
                                          std::vector<Input> inputs) const {
  return {
      .place = place(offset), .inputs = std::move(inputs), .intrinsic = find_intrinsic(intrinsic)};
}

Input FunctionLowering::compute(Offset offset, std::string_view intrinsic,
                                std::vector<Input> inputs) {
  return builder_.compute(instruction(offset, intrinsic, std::move(inputs)));
}

Register FunctionLowering::copy_of(Offset offset, Input value) {
  const Register copy = builder_.new_register();
  builder_.move(place(offset), copy, value);
  return copy;
}

void FunctionLowering::change(Instruction instruction) {
  instruction.outputs = {instruction.inputs[0].index};
  builder_.emit(std::move(instruction));
}

Program lower(const ScriptSource& source) {
  Compilation compilation;
  FunctionLowering lowering(
      compilation, compilation.function(std::make_shared<const ScriptSource>(source)), "self");
  Signature signature = lowering.signature();
  const std::vector<Register> named = lowering.lower_outermost();

  std::vector<Signature::Parameter> attributes;
  std::vector<Register> parameters;
  for (const auto& [spelling, home] : compilation.attributes) {
    attributes.push_back({spelling, Passing::kByPosition});
    parameters.push_back(home);
  }
  parameters.insert(parameters.end(), named.begin(), named.end());
  signature.parameters.insert(signature.parameters.begin(), attributes.begin(), attributes.end());

  Program program = std::move(compilation.builder).finish(parameters);
  program.signature = std::move(signature);
  program.attribute_count = attributes.size();
  return program;
}

}  // namespace farcall::detail::jit

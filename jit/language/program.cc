#include "farcall/jit/language/program.h"

#include "farcall/jit/language/intrinsic.h"

namespace farcall::detail::jit {
namespace {

Value to_value(const Instruction& instruction) {
  List inputs;
  for (const Input input : instruction.inputs) {
    inputs.emplace_back(input.is_constant ? -1 - int64_t{input.index} : int64_t{input.index});
  }
  return List{static_cast<int>(instruction.opcode),
              std::move(inputs),
              List(instruction.outputs.begin(), instruction.outputs.end()),
              instruction.number,
              instruction.intrinsic != nullptr ? instruction.intrinsic->name : "",
              instruction.op != nullptr ? name_of(*instruction.op) : "",
              instruction.text,
              List(instruction.keywords.begin(), instruction.keywords.end()),
              instruction.opcode == Opcode::kFail ? instruction.message : ""};
}

}  // namespace

Value to_value(const Program& program) {
  const std::optional<bool> dynamic = program.sources[0]->dynamic;
  List fields{to_value(program.signature), dynamic ? Value(*dynamic) : Value(), program.constants};
  for (const Instruction& instruction : program.code) fields.push_back(to_value(instruction));
  return fields;
}

}  // namespace farcall::detail::jit

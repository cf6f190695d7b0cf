#include "farcall/rpc/call_label.h"

#include "farcall/jit/script_function.h"

namespace farcall::detail {

void CallLabel::append_to(std::string& text) const {
  const std::string_view name(text_.data(), size_);
  const auto script = kind_ == TargetKind::kScript ? jit::ScriptFunction::find(name) : nullptr;
  text += script ? script->name() : name.substr(name.rfind(kLabelMark) + 1);
}

}  // namespace farcall::detail

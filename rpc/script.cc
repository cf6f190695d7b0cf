#include "farcall/rpc/script.h"

namespace farcall {

Target::Target(std::shared_ptr<detail::jit::ScriptFunction> script)
    : kind_(detail::TargetKind::kScript), name_(script->hash()), script_(std::move(script)) {}

Script::Script(std::string source)
    : Target(detail::jit::ScriptFunction::define({.text = std::move(source), .file = "<script>"})) {
}

Value Script::operator()(Arguments args, const Dict& kwargs) const {
  return script()->call(List(args.begin(), args.end()), kwargs).wait();
}

ScriptStats Script::stats() const { return script()->stats(); }

bool Script::wait_until_compiled(Duration timeout) const {
  return script()->wait_until_compiled(detail::deadline_after(timeout));
}

}  // namespace farcall

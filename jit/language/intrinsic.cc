#include "farcall/jit/language/intrinsic.h"

#include "farcall/jit/language/values.h"

namespace farcall::detail::jit {

void Intrinsic::check_count(size_t count) const {
  if (count >= min_arguments && count <= max_arguments) return;
  const bool too_few = count < min_arguments;
  refuse("{}() takes at {} {} arguments in scripts, but got {}", name.substr(name.rfind('.') + 1),
         too_few ? "least" : "most", too_few ? min_arguments : max_arguments, count);
}

const Intrinsic* find_intrinsic(std::string_view name) {
  for (const auto part : {operator_intrinsics(), container_intrinsics(), subscript_intrinsics(),
                          python_intrinsics(), math_intrinsics(), remote_intrinsics()}) {
    for (const Intrinsic& intrinsic : part) {
      if (intrinsic.name == name) return &intrinsic;
    }
  }
  return nullptr;
}

}  // namespace farcall::detail::jit

#pragma once

#include <type_traits>

// A header renames a function whose interface has changed, with a macro.
#define FARCALL_SPELLING(symbol) #symbol

namespace farcall::test {

template <class T>
concept Complete = requires {
  sizeof(T);
};

// Whether a value of one type can stand for one of the other, in a call or behind a pointer.
template <class Ours, class Theirs>
constexpr bool interchangeable() {
  if constexpr (std::is_same_v<Ours, Theirs>) {
    return true;
  } else if constexpr (!Complete<Ours> || !Complete<Theirs>) {
    return Complete<Ours> == Complete<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return interchangeable<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  }
}

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool same_call(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
  return interchangeable<OurResult, TheirResult>() && (interchangeable<Ours, Theirs>() && ...);
}

}  // namespace farcall::test

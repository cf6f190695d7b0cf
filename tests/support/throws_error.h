#pragma once

#include <gmock/gmock.h>

#include <string>

#include "farcall/core/error.h"

namespace farcall::test {

// Matches an Error of that kind whose message holds `text`.
inline auto is_error(ErrorKind kind, const std::string& text = "") {
  return ::testing::AllOf(::testing::Property("kind", &Error::kind, kind),
                          ::testing::Property("what", &Error::what, ::testing::HasSubstr(text)));
}

// Matches a function that throws such an Error.
inline auto throws_error(ErrorKind kind, const std::string& text = "") {
  return ::testing::Throws<Error>(is_error(kind, text));
}

}  // namespace farcall::test

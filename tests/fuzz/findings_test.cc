// Inputs that once broke a parser, or the code behind it.

#include <gmock/gmock.h>

#include "farcall/jit/shapes/profile.h"
#include "tests/support/throws_error.h"

namespace farcall::test {
namespace {

using namespace detail::jit;

TEST(Findings, DeepNestingInAFilesHeadingDoesNotOverflowTheStack) {
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  EXPECT_THAT([&] { read_profile(R"({"format": )" + deep + "}"); },
              throws_error(ErrorKind::kInvalidArgument, "not a farcall profile"));
  EXPECT_THAT([&] { read_profile(R"({"format": "farcall profile", "version": )" + deep + "}"); },
              throws_error(ErrorKind::kInvalidArgument, "no version"));
}

}  // namespace
}  // namespace farcall::test

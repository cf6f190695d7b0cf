// Our declarations of the driver's interface, against the toolkit's header.

#include "farcall/cuda/driver_api.h"

#include <cuda.h>
#include <gtest/gtest.h>

#include <cstring>
#include <type_traits>

namespace farcall::test {
namespace {

using namespace detail::cuda;

template <class T>
concept Complete = requires {
  sizeof(T);
};

// Whether a value of one type can stand for one of the other, in a call or behind a pointer.
template <class Ours, class Theirs>
constexpr bool interchangeable() {
  if constexpr (!Complete<Ours> || !Complete<Theirs>) {
    return Complete<Ours> == Complete<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return interchangeable<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  }
}

template <class... Ours, class... Theirs>
constexpr bool same_call(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (interchangeable<Ours, Theirs>() && ...);
}

TEST(DriverApiTest, EachFunctionIsTheHeadersVersionAndTakesWhatItDoes) {
  // The header renames a function whose interface has changed, with a macro.
#define FARCALL_SPELLING(symbol) #symbol
#define FARCALL_COMPARE(name, symbol, ...)         \
  EXPECT_STREQ(#symbol, FARCALL_SPELLING(symbol)); \
  EXPECT_TRUE(same_call(DriverApi().name, static_cast<decltype(&(symbol))>(nullptr))) << #symbol;
  FARCALL_CUDA_DRIVER_FUNCTIONS(FARCALL_COMPARE)
}

TEST(DriverApiTest, ConstantsAreTheHeaders) {
  EXPECT_EQ(static_cast<int>(Result::kSuccess), CUDA_SUCCESS);
  EXPECT_EQ(static_cast<int>(Result::kOutOfMemory), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(static_cast<int>(Result::kNotInitialized), CUDA_ERROR_NOT_INITIALIZED);
  EXPECT_EQ(static_cast<int>(Result::kNotReady), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
  EXPECT_EQ(kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
  EXPECT_EQ(kPinnedForAllContexts, CU_MEMHOSTALLOC_PORTABLE);
  EXPECT_EQ(kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(kPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
}

TEST(DriverApiTest, PoolPropertiesHaveTheHeadersBytes) {
  CUmemPoolProps theirs{};
  theirs.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  theirs.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  theirs.location.id = 5;
  const PoolProperties ours{.device = 5};
  static_assert(sizeof ours == sizeof theirs);
  EXPECT_EQ(std::memcmp(&ours, &theirs, sizeof ours), 0);
}

}  // namespace
}  // namespace farcall::test

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>

int main(int argc, char** argv) {
  setenv("RC_PARAMS", "seed=1", 0);  // Property tests repeat, unless asked for another seed.
  setenv("FARCALL_SECRET", "a secret for tests", 1);
  testing::InitGoogleMock(&argc, argv);

  // Tests must neither find the user's kernels nor add to them.
  std::string cache = std::filesystem::temp_directory_path() / "farcall-test-XXXXXX";
  if (mkdtemp(cache.data()) == nullptr) return EXIT_FAILURE;
  setenv("FARCALL_CACHE_DIR", cache.c_str(), 1);
  const int status = RUN_ALL_TESTS();
  std::error_code ignored;
  std::filesystem::remove_all(cache, ignored);
  return status;
}

#include <gmock/gmock.h>

#include <cstdlib>

int main(int argc, char** argv) {
  setenv("RC_PARAMS", "seed=1", 0);  // Property tests repeat, unless asked for another seed.
  setenv("FARCALL_SECRET", "a secret for tests", 1);
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}

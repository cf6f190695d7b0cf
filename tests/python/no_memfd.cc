// Preloaded, it stands for a sandbox that forbids shared memory.

#include <cerrno>

extern "C" int memfd_create(const char*, unsigned int) {
  errno = EPERM;
  return -1;
}

#pragma once

#include <string>
#include <string_view>

namespace farcall::detail::jit {

// A shared library, loaded from memory. Its functions live as long as it does. Usable from any
// thread.
class Library {
 public:
  // Runs the library's code, so it must be trusted. Throws if it cannot be loaded.
  explicit Library(std::string_view bytes);
  ~Library();
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // Throws if there is none.
  void* symbol(const std::string& name) const;

 private:
  void* handle_;
};

}  // namespace farcall::detail::jit

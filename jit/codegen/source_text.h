#pragma once

#include <fmt/core.h>

#include <string>

namespace farcall::detail::jit {

// Lines of C or CUDA, indented by their braces.
class SourceText {
 public:
  template <class... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    text_.append(2 * depth_, ' ');
    text_ += fmt::format(format, std::forward<Arguments>(arguments)...) + "\n";
  }

  template <class... Arguments>
  void open(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    line("{} {{", fmt::format(format, std::forward<Arguments>(arguments)...));
    ++depth_;
  }

  void open_scope() {
    line("{{");
    ++depth_;
  }

  void close(std::string_view ending = "") {
    --depth_;
    line("}}{}", ending);
  }

  std::string take() { return std::move(text_); }

 private:
  std::string text_;
  size_t depth_ = 0;
};

}  // namespace farcall::detail::jit

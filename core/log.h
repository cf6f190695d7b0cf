#pragma once

#include <string_view>

// glog, kept out of other headers. Usable from any thread.
namespace farcall::detail {

// For what a user must hear of and no caller can be told. A healthy job logs none.
void log_warning(std::string_view text, const char* file = __builtin_FILE(),
                 int line = __builtin_LINE());

// Shown with GLOG_v=1.
void log_debug(std::string_view text, const char* file = __builtin_FILE(),
               int line = __builtin_LINE());

}  // namespace farcall::detail

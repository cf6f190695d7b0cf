#pragma once

#include <string>
#include <string_view>

#include "farcall/core/fd.h"

// Each begins at the file's start, leaves its position alone, and throws if the system refuses.
namespace farcall::detail::jit {

std::string read_whole_file(const Fd& file);
void write_whole_file(const Fd& file, std::string_view contents);

}  // namespace farcall::detail::jit

#pragma once

#include <optional>
#include <string>
#include <string_view>

// Usable from any thread. Each throws if the system refuses.
namespace farcall::detail::jit {

// A folder of that name under FARCALL_CACHE_DIR, or else the user's cache folder. It may not exist.
// This reads the environment, which only the program's own threads can do safely.
std::string user_folder(std::string_view name);

// With its parents. If it is new, it is private to this user. One that a stranger has laid out in a
// place such as /tmp is refused.
void make_folder(const std::string& path);

// Nothing if there is no such file.
std::optional<std::string> read_file(const std::string& path);

// Nobody sees the file half written, even after a crash. The first write to a folder also removes
// the drafts of JSON files that killed writers left there a while ago.
void write_file(const std::string& path, std::string_view contents);

// Some of the letters and digits of `text`, to make a file's name recognisable.
std::string name_hint(std::string_view text);

}  // namespace farcall::detail::jit

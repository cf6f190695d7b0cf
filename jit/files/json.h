#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "farcall/core/value.h"

// The JSON files that users keep. Whatever reads one throws kInvalidArgument, saying what is wrong.
namespace farcall::detail::jit {

// Takes None, bools, numbers, strings, lists, and dicts with strings for keys.
std::string to_json(const Value& value);

// Opens with "format" and "version", followed by `fields`.
Value document(std::string_view format, int64_t version, Dict fields);

// Takes any spacing, order of keys and line ends, and a byte order mark. Refuses another format,
// and a version above `newest`.
Value read_document(std::string_view text, std::string_view format, int64_t newest);

const Value* find_field(const Value& object, std::string_view key);
const Value& field(const Value& object, std::string_view key);

// JSON has no infinity or NaN, so those are strings.
Value number_to_json(const Value& number);
Value number_from_json(const Value& json);

// The place of a string among `names`.
size_t choice_from_json(const Value& json, std::span<const std::string_view> names);

}  // namespace farcall::detail::jit

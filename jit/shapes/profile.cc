#include "farcall/jit/shapes/profile.h"

#include "farcall/jit/files/json.h"

namespace farcall::detail::jit {
namespace {

constexpr std::string_view kFormat = "farcall profile";
constexpr int64_t kVersion = 1;

}  // namespace

void Profile::merge(const Profile& other) {
  for (const auto& [key, function] : other.functions) {
    FunctionProfile& own = functions.try_emplace(key, function).first->second;
    own.is_static = own.is_static || function.is_static;
    merge_into(own.inputs, function.inputs);
  }
}

void Profile::learn(const Profile& news) {
  merge(news);
  if (!name.rank) return;
  for (const auto& [key, function] : news.functions) {
    functions[key].is_static = function.is_static;
    if (function.is_static) functions[key] = function;
  }
}

std::string write_profile(const Profile& profile) {
  Dict functions;
  for (const auto& [key, function] : profile.functions) {
    functions.emplace_back(key, Dict{{"name", function.name},
                                     {"static", function.is_static},
                                     {"inputs", to_json_value(function.inputs)}});
  }
  const auto& [text, rank] = profile.name;
  Dict fields = rank ? Dict{{"job", text}, {"rank", *rank}} : Dict{{"shared", text}};
  fields.emplace_back("functions", std::move(functions));
  return to_json(document(kFormat, kVersion, std::move(fields)));
}

Profile read_profile(std::string_view text) {
  const Value json = read_document(text, kFormat, kVersion);
  const Value* shared = find_field(json, "shared");
  Profile profile{shared != nullptr
                      ? ProfileName{shared->as_string()}
                      : ProfileName{field(json, "job").as_string(), field(json, "rank").as_int()}};
  for (const auto& [key, function] : field(json, "functions").as_dict()) {
    profile.functions[key.as_string()] = {field(function, "name").as_string(),
                                          field(function, "static").as_bool(),
                                          shape_state_from_json(field(function, "inputs"))};
  }
  return profile;
}

}  // namespace farcall::detail::jit

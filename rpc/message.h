#pragma once

#include <optional>
#include <string>
#include <vector>

#include "farcall/core/error.h"
#include "farcall/core/value.h"
#include "farcall/jit/script_function.h"
#include "farcall/rpc/arguments.h"
#include "farcall/rpc/target.h"

// What requests and replies look like to an Agent. Each decoder throws if the bytes are malformed.
namespace farcall::detail {

struct Message {
  std::string body;
  std::vector<Tensor> tensors;
};

using RRefId = uint64_t;

struct Request {
  TargetKind kind = TargetKind::kBuiltin;
  std::string_view name;          // Into the message.
  std::optional<RRefId> keep_as;  // If absent, the reply carries the result.
  List args;
  Dict kwargs;
  std::optional<jit::ScriptSource> source;
};

// `with_source` is for a script that the callee may not have.
Message encode_request(const Target& target, Arguments args, const Dict& kwargs,
                       std::optional<RRefId> keep_as = std::nullopt, bool with_source = false);
Request decode_request(const Message& message);

Message encode_result(const Value& value);
Value decode_result(const Message& message);

// A cause that cannot travel is left out.
Message encode_error(const Error& error);
Error decode_error(const Message& message);

}  // namespace farcall::detail

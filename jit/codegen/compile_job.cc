#include "farcall/jit/codegen/compile_job.h"

#include <fmt/core.h>

#include "farcall/core/codec.h"
#include "farcall/jit/codegen/digest.h"

namespace farcall::detail::jit {
namespace {

// Raise it with every change to the record, or to how kernels are called.
constexpr int64_t kJobVersion = 1;

void require(bool condition, std::string_view reason) {
  if (!condition) throw Error(ErrorKind::kInvalidArgument, std::string(reason));
}

const List& fields_of(const Value& record, size_t count) {
  require(record.items().size() == count, "a record has the wrong number of fields");
  return record.items();
}

Type type_from_value(const Value& value) {
  const int64_t kind = fields_of(value, 2)[0].as_int();
  const int64_t dtype = fields_of(value, 2)[1].as_int();
  const Type type{static_cast<Type::Kind>(kind), static_cast<DType>(dtype)};
  require(kind >= int64_t(Type::Kind::kNumber) && kind <= int64_t(Type::Kind::kTensor) &&
              dtype == int64_t(type.dtype) && is_supported(type.dtype),
          "an input has an unknown type");
  return type;
}

Kernel kernel_from_value(const Value& value) {
  Kernel kernel{graph_from_value(fields_of(value, 2)[0])};
  for (const Value& type : value.items()[1].items())
    kernel.input_types.push_back(type_from_value(type));
  const Graph& body = kernel.body;
  require(kernel.input_types.size() == body.input_count, "an input has no type");
  require(body.result + 1 == body.nodes.size(), "a kernel does not end with its outputs");
  for (const Node& node : body.nodes) {
    require((node.kind == Node::Kind::kTuple) == (&node == &body.nodes.back()),
            "a kernel's outputs must be its one tuple");
    require(
        node.kind != Node::Kind::kConstant || type_of(node.constant).kind == Type::Kind::kNumber,
        "a constant is no number");
  }
  return kernel;
}

CompileJob job_from_fields(const List& fields) {
  const int64_t version = fields.empty() ? 0 : fields[0].as_int();
  require(version == kJobVersion,
          fmt::format("it has version {}, but this worker reads version {}. Install the same "
                      "farcall on both.",
                      version, kJobVersion));
  require(fields.size() == 4, "it has the wrong number of fields");
  CompileJob job{{fields[1].as_string()}};
  for (const Value& feature : fields[2].items()) job.target.features.push_back(feature.as_string());
  for (const Value& kernel : fields[3].items()) job.kernels.push_back(kernel_from_value(kernel));
  return job;
}

std::string seal_of(const Bytes& job, std::string_view library) {
  return digest(digest(job.data) + digest(library));
}

}  // namespace

Bytes encode_job(const CompileJob& job) {
  List kernels;
  for (const Kernel& kernel : job.kernels) {
    List types;
    for (const Type type : kernel.input_types) {
      types.emplace_back(List{static_cast<int>(type.kind), static_cast<int>(type.dtype)});
    }
    kernels.emplace_back(List{to_value(kernel.body), std::move(types)});
  }
  const List features(job.target.features.begin(), job.target.features.end());
  Bytes bytes;
  std::vector<Tensor> no_tensors;
  encode_list(List{kJobVersion, job.target.architecture, features, std::move(kernels)}, bytes.data,
              no_tensors);
  return bytes;
}

CompileJob decode_job(const Bytes& bytes) {
  try {
    return job_from_fields(decode_list(bytes.data, {}));
  } catch (const Error& error) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("cannot read a compile job: {}", error.what()));
  }
}

Bytes seal_answer(const Bytes& job, std::string library) {
  library += seal_of(job, library);
  return {std::move(library)};
}

std::string_view open_answer(const Bytes& job, const Bytes& answer) {
  const std::string_view all = answer.data;
  const std::string_view library = all.substr(0, all.size() - std::min(all.size(), kDigestLength));
  if (all.substr(library.size()) != seal_of(job, library)) {
    throw Error(ErrorKind::kFailed, "the compiled code is damaged, or belongs to another job");
  }
  return library;
}

}  // namespace farcall::detail::jit

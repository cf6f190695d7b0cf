#include "farcall/agent/link/tensor_table.h"

#include <fmt/core.h>

#include <cstring>

#include "farcall/core/host_memory.h"
#include "farcall/core/layout.h"

namespace farcall::detail {
namespace {

// The sizes and then the strides follow it, as int64.
struct Entry {
  DType dtype;
  TensorFlavor flavor;
  uint8_t rank;
  uint8_t in_frame;
  Placement placement;
};
static_assert(std::has_unique_object_representations_v<Entry>);

size_t table_bytes(const std::vector<Tensor>& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += sizeof(Entry) + 2 * sizeof(int64_t) * tensor.rank();
  return bytes;
}

[[noreturn]] void throw_malformed() {
  throw Error(ErrorKind::kFailed, "a tensor's description is malformed");
}

char* put(char* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return to + bytes;
}

template <class T>
T take(std::string_view& table) {
  T value{};
  if (table.size() < sizeof value) throw_malformed();
  std::memcpy(&value, table.data(), sizeof value);
  table.remove_prefix(sizeof value);
  return value;
}

}  // namespace

void check_table_size(const std::vector<Tensor>& tensors) {
  if (table_bytes(tensors) <= kMaxTableBytes) return;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{} tensors are too many for one message. Stack them, or send them in "
                          "several calls.",
                          tensors.size()));
}

TensorRoutes write_table(Parcel& parcel, size_t inline_bytes, std::string& table) {
  TensorRoutes routes{.in_frame = std::move(parcel.message.tensors)};
  table.resize(table_bytes(routes.in_frame));
  char* end = table.data();
  size_t kept = 0;
  for (size_t i = 0; i < routes.in_frame.size(); ++i) {
    Tensor& tensor = routes.in_frame[i];
    const size_t bytes = tensor.bytes();
    const bool in_frame = bytes <= inline_bytes;
    const Entry entry{tensor.dtype(), tensor.impl().flavor, static_cast<uint8_t>(tensor.rank()),
                      in_frame, parcel.placements.empty() ? kOnHost : parcel.placements[i]};
    end = put(end, &entry, sizeof entry);
    end = put(end, tensor.sizes().data(), tensor.rank() * sizeof(int64_t));
    end = put(end, tensor.strides().data(), tensor.rank() * sizeof(int64_t));
    if (in_frame) {
      inline_bytes -= bytes;
      std::swap(routes.in_frame[kept++], tensor);
    } else {
      routes.by_channel.push_back(std::move(tensor));
    }
  }
  routes.in_frame.erase(routes.in_frame.begin() + kept, routes.in_frame.end());
  return routes;
}

TensorRoutes read_table(std::string_view table, Parcel& parcel) {
  TensorRoutes routes;
  std::vector<Tensor>& tensors = parcel.message.tensors;
  while (!table.empty()) {
    const auto entry = take<Entry>(table);
    if (static_cast<size_t>(entry.dtype) >= kDTypes.size() ||
        entry.flavor > TensorFlavor::kTorchRequiringGrad || entry.placement < kOnCurrentDevice) {
      throw_malformed();
    }
    TensorImpl tensor{.dtype = entry.dtype, .flavor = entry.flavor};
    for (int i = 0; i < entry.rank; ++i) tensor.sizes.push_back(take<int64_t>(table));
    for (int i = 0; i < entry.rank; ++i) tensor.strides.push_back(take<int64_t>(table));
    const size_t bytes = checked_bytes(tensor.sizes, tensor.dtype);
    if (!is_dense(tensor.sizes, tensor.strides) || (bytes == 0 && entry.in_frame == 0)) {
      throw_malformed();
    }
    tensor.storage = allocate_host(bytes);
    tensor.data = tensor.storage->data();

    if (entry.placement != kOnHost) {
      parcel.placements.resize(tensors.size(), kOnHost);
      parcel.placements.push_back(entry.placement);
    }
    tensors.emplace_back(std::move(tensor));
    (entry.in_frame != 0 ? routes.in_frame : routes.by_channel).push_back(tensors.back());
  }
  if (!parcel.placements.empty()) parcel.placements.resize(tensors.size(), kOnHost);
  if (parcel.body_is_last_tensor && tensors.empty()) throw_malformed();
  return routes;
}

}  // namespace farcall::detail

#include "farcall/python/live_object.h"

#include "farcall/python/errors.h"
#include "farcall/python/gil.h"
#include "farcall/python/streams.h"
#include "farcall/python/to_value.h"

namespace farcall::detail::py {
namespace {

class LiveObject final : public ForeignObject {
 public:
  explicit LiveObject(nb::handle object)
      : object_(object), device_tensors_(find_device_tensors(object)) {}

  nb::handle object() const { return object_.get(); }
  const std::vector<Tensor>& device_tensors() const override { return device_tensors_; }

  Value portable() const override {
    const AcquireGil gil;
    try {
      const TorchOnRuntimeStreams streams;
      return to_value(object());
    } catch (const nb::python_error&) {
      throw caught_error();
    }
  }

 private:
  const RuntimeReference object_;
  const std::vector<Tensor> device_tensors_;
};

}  // namespace

Value live_value(nb::handle object) { return {std::make_shared<const LiveObject>(object)}; }

nb::object live_object(const ForeignObject& foreign) {
  const auto& live = dynamic_cast<const LiveObject&>(foreign);
  if (!live.device_tensors().empty()) keep_for_torch_streams(live.object());
  return nb::borrow(live.object());
}

}  // namespace farcall::detail::py

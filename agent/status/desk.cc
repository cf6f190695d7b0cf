#include "farcall/agent/status/desk.h"

#include <sys/mman.h>

#include "farcall/agent/group/line.h"
#include "farcall/agent/net/group_network.h"
#include "farcall/core/codec.h"

namespace farcall::detail {
namespace {

constexpr std::chrono::seconds kReadingTime{30};

// python/farcall/_survey.py looks for this name.
Fd put_up_sign(Address address) {
  if (address.host.empty()) address.host = "127.0.0.1";
  return Fd(memfd_create(("farcall-worker at " + to_string(address)).c_str(), MFD_CLOEXEC));
}

}  // namespace

StatusDesk::StatusDesk(EventLoop& loop, GroupNetwork& network, std::function<Dict()> describe)
    : loop_(loop),
      network_(network),
      describe_(std::move(describe)),
      sign_(put_up_sign(network.members().self.address)) {
  network_.take_inquiries(std::bind_front(&StatusDesk::answer, this));
}

void StatusDesk::answer(Fd socket) const {
  Dict addresses;
  for (const auto& [serial, member] : network_.members().live) {
    const Address address = network_.address_of(member);
    addresses.emplace_back(member.name, List{address.host, address.port});
  }
  std::string bytes;
  std::vector<Tensor> none;
  encode_list(List{describe_(), std::move(addresses)}, bytes, none);

  // It lasts until the asker hangs up.
  const auto line = std::make_shared<Line>(
      loop_, Line::Events{[](std::string_view) {}, [](Fate, const Error&) {}});
  line->send(bytes);
  line->connect(std::move(socket));
  loop_.post_at(Clock::now() + kReadingTime, [weak = std::weak_ptr(line)] {
    if (const auto slow = weak.lock()) slow->close();
  });
}

}  // namespace farcall::detail

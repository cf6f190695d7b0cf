#include "farcall/agent/net/group_network.h"

#include <fmt/core.h>

#include "farcall/agent/channel/shm_chunks.h"
#include "farcall/agent/link/shm_wire.h"
#include "farcall/agent/link/socket_wire.h"
#include "farcall/core/log.h"

namespace farcall::detail {
namespace {

Task waker_of(const std::shared_ptr<Link>& link) {
  return [weak = std::weak_ptr(link)] {
    if (const auto alive = weak.lock()) alive->poke();
  };
}

void connect_by_shm(const std::shared_ptr<Link>& link, Greeted greeted, ShmSegment::Side side) {
  const auto segment =
      std::make_shared<ShmSegment>(greeted.memory, side, std::move(greeted.socket));
  link->connect(make_shm_wire(segment),
                make_shm_chunks(segment, link->context().paging, waker_of(link)));
}

std::string with_advice(const Error& error) {
  if (error.kind() == kHeldDeadKind) return error.what();
  return fmt::format(
      "{}. If it is still running, set FARCALL_SOCKET_IFNAME on it to an interface that this host "
      "can reach",
      error.what());
}

}  // namespace

GroupNetwork::GroupNetwork(std::shared_ptr<EventLoop> loop, Settings settings)
    : loop_(std::move(loop)),
      credentials_(std::make_shared<Credentials>(std::move(settings.credentials))),
      shares_memory_(settings.local_listener),
      multi_lane_(settings.multi_lane),
      tcp_listener_(std::move(settings.tcp_listener)),
      local_listener_(std::move(settings.local_listener)),
      doorman_(*loop_, credentials_, std::bind_front(&GroupNetwork::admit, this)) {}

void GroupNetwork::start(LinkMaker make_serving_link) {
  loop_->post([this, make_serving_link = std::move(make_serving_link)] {
    make_serving_link_ = make_serving_link;
    const auto dial = [this](int serial, uint8_t lane, TensorPipeHub::Dialled done) {
      loop_->post([=, this, done = std::move(done)] { dial_lane(serial, lane, done); });
    };
    tensorpipe_.emplace(loop_, members().own_serial, multi_lane_, dial);
    if (!take_line_) listen();
    for (Greeted& greeted : std::exchange(early_, {})) serve(std::move(greeted));
  });
}

void GroupNetwork::open(std::shared_ptr<Link> link) {
  loop_->post([this, link = std::move(link)] { dial_link(link); });
}

void GroupNetwork::close() {
  tcp_listener_.reset();
  local_listener_.reset();
  early_.clear();
  if (tensorpipe_) tensorpipe_->close();
}

void GroupNetwork::take_lines(std::function<void(Greeted)> take) {
  take_line_ = std::move(take);
  listen();
}

void GroupNetwork::dial_line(Dial wish) {
  wish.errand = {Purpose::kLine};
  wish.tries_local_socket = shares_memory_;
  dial(*loop_, credentials_, std::move(wish));
}

void GroupNetwork::listen() {
  doorman_.keep_accepting(tcp_listener_, false);
  if (local_listener_) doorman_.keep_accepting(local_listener_, true);
}

void GroupNetwork::admit(Greeted greeted) {
  if (greeted.errand.purpose == Purpose::kLine) {
    if (take_line_) take_line_(std::move(greeted));
  } else if (greeted.errand.purpose == Purpose::kStatus) {
    if (take_inquiry_) take_inquiry_(std::move(greeted.socket));
  } else if (tensorpipe_) {
    serve(std::move(greeted));
  } else {
    early_.push_back(std::move(greeted));
  }
}

void GroupNetwork::serve(Greeted greeted) {
  std::shared_ptr<Link> link;
  try {
    if (greeted.errand.purpose == Purpose::kTensorLane) {
      return tensorpipe_->accept(greeted.dialler, greeted.errand.lane, std::move(greeted.socket));
    }
    link = make_serving_link_(greeted.dialler);
    if (greeted.is_local) {
      return connect_by_shm(link, std::move(greeted), ShmSegment::Side::kServer);
    }
    link->connect(
        make_socket_wire(std::move(greeted.socket)),
        tensorpipe_->serving_channel(greeted.dialler, greeted.errand.link_token, waker_of(link)));
  } catch (...) {
    link ? link->close(current_error()) : log_debug(current_error().what());
  }
}

void GroupNetwork::dial_link(const std::shared_ptr<Link>& link) {
  const int serial = link->peer().serial;
  const auto peer = members().live.find(serial);
  if (peer == members().live.end()) return link->close_as_lost("it is no longer in the group");
  const auto connected = [this, link, serial](Greeted greeted) {
    if (greeted.is_local) {
      return connect_by_shm(link, std::move(greeted), ShmSegment::Side::kCaller);
    }
    link->connect(make_socket_wire(std::move(greeted.socket)),
                  tensorpipe_->calling_channel(serial, greeted.errand.link_token, waker_of(link)));
  };
  const auto failed = [link](const Error& error) {
    error.kind() == ErrorKind::kAuthentication ? link->close(error)
                                               : link->close_as_lost(with_advice(error));
  };
  dial(*loop_, credentials_,
       {.to = peer->second,
        .errand = {.purpose = Purpose::kLink, .link_token = random_u64()},
        .tries_local_socket = shares_memory_,
        .is_wanted = [link] { return !link->is_closed(); },
        .on_setback = [link](const Error& error) { link->explain_silence(with_advice(error)); },
        .outcome = {connected, failed}});
}

void GroupNetwork::dial_lane(int serial, uint8_t lane, const TensorPipeHub::Dialled& done) {
  const auto peer = members().live.find(serial);
  if (peer == members().live.end()) return done(Fd());
  // TensorPipe must have its answer, also if the member goes meanwhile.
  const auto answer = [done = std::make_shared<TensorPipeHub::Dialled>(done)](Fd socket) {
    if (*done) std::exchange(*done, nullptr)(std::move(socket));
  };
  const auto is_wanted = [this, serial, answer] {
    const bool is_live = members().live.contains(serial);
    if (!is_live) answer(Fd());
    return is_live;
  };
  dial(*loop_, credentials_,
       {.to = peer->second,
        .errand = {Purpose::kTensorLane, lane},
        .is_wanted = is_wanted,
        .outcome = {[answer](Greeted greeted) { answer(std::move(greeted.socket)); },
                    [answer](const Error&) { answer(Fd()); }}});
}

}  // namespace farcall::detail

#include "farcall/agent/net/group_network.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>

#include "farcall/agent/channel/shm_chunks.h"
#include "farcall/agent/channel/tensorpipe_hub.h"
#include "farcall/agent/link/shm_wire.h"
#include "farcall/agent/link/socket_wire.h"
#include "farcall/agent/net/local_socket.h"
#include "farcall/core/log.h"

namespace farcall::detail {
namespace {

// When the process is out of descriptors, a listener stays readable, and would spin the loop.
constexpr std::chrono::milliseconds kAcceptRetryDelay{100};

void connect_by_shm(Link& link, Greeted greeted, ShmSegment::Side side) {
  const auto segment =
      std::make_shared<ShmSegment>(greeted.memory, side, std::move(greeted.socket));
  link.connect(make_shm_wire(segment), make_shm_chunks(segment));
}

Task waker_of(const std::shared_ptr<Link>& link) {
  return [weak = std::weak_ptr(link)] {
    if (const auto alive = weak.lock()) alive->poke();
  };
}

// All that it gives the loop may point to it, since it is closed only after the loop has stopped.
class GroupNetwork final : public Network {
 public:
  GroupNetwork(std::shared_ptr<EventLoop> loop, GroupNetworkSettings settings)
      : loop_(std::move(loop)),
        credentials_(std::make_shared<const Credentials>(std::move(settings.credentials))),
        shares_memory_(settings.local_listener),
        tcp_listener_(std::move(settings.tcp_listener)),
        local_listener_(std::move(settings.local_listener)),
        tensorpipe_(loop_, credentials_->own_rank, settings.multi_lane,
                    std::bind_front(&GroupNetwork::dial_lane, this)) {}

  void start(LinkMaker make_serving_link) override {
    make_serving_link_ = std::move(make_serving_link);
    loop_->post([this] {
      keep_accepting(tcp_listener_);
      if (local_listener_) keep_accepting(local_listener_);
    });
  }

  void open(std::shared_ptr<Link> link) override {
    loop_->post([this, link = std::move(link)] { open_by_shm(link); });
  }

  void close() override {
    tcp_listener_.reset();
    local_listener_.reset();
    tensorpipe_.close();
  }

 private:
  void keep_accepting(const Fd& listener) {
    loop_->watch(listener.get(), EventLoop::kReadable, [this, &listener] {
      Fd socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (socket) return answer(std::move(socket), &listener == &local_listener_);
      if (errno == EAGAIN || errno == ECONNABORTED) return;
      if (!std::exchange(has_warned_, true)) {
        log_warning(errno_error("accepting a connection (see ulimit -n)").what());
      }
      loop_->unwatch(listener.get());
      loop_->post_at(Clock::now() + kAcceptRetryDelay,
                     [this, &listener] { keep_accepting(listener); });
    });
  }

  void answer(Fd socket, bool is_local) {
    const int on = 1;
    if (!is_local) setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    answer_greeting(*loop_, credentials_, std::move(socket), is_local,
                    {std::bind_front(&GroupNetwork::serve, this), [](const Error& error) {
                       log_debug(fmt::format("a connection was refused: {}", error.what()));
                     }});
  }

  void serve(Greeted greeted) {
    if (greeted.errand.purpose == Purpose::kTensorLane) {
      return tensorpipe_.accept(greeted.errand.lane, std::move(greeted.socket));
    }
    const std::shared_ptr<Link> link = make_serving_link_(greeted.peer_rank);
    try {
      if (greeted.errand.purpose == Purpose::kShmLink) {
        return connect_by_shm(*link, std::move(greeted), ShmSegment::Side::kServer);
      }
      link->connect(make_socket_wire(std::move(greeted.socket)),
                    tensorpipe_.serving_channel(greeted.errand.link_token, waker_of(link)));
    } catch (...) {
      link->close(current_error());
    }
  }

  void open_by_shm(const std::shared_ptr<Link>& link) {
    const int rank = link->peer().id;
    Fd socket = shares_memory_ ? connect_locally(credentials_->members[rank].incarnation) : Fd();
    if (!socket) return open_by_tcp(link);
    greet(*loop_, credentials_, std::move(socket), rank, {Purpose::kShmLink},
          {[link](Greeted greeted) {
             connect_by_shm(*link, std::move(greeted), ShmSegment::Side::kCaller);
           },
           [this, link](const Error& error) {
             log_debug(
                 fmt::format("no shared memory with '{}': {}", link->peer().name, error.what()));
             open_by_tcp(link);
           }});
  }

  void open_by_tcp(const std::shared_ptr<Link>& link) {
    const int rank = link->peer().id;
    dial(
        rank, {.purpose = Purpose::kTcpLink, .link_token = random_u64()},
        {[this, link, rank](Greeted greeted) {
           link->connect(
               make_socket_wire(std::move(greeted.socket)),
               tensorpipe_.calling_channel(rank, greeted.errand.link_token, waker_of(link)));
         },
         [this, link, rank](const Error& error) {
           if (error.kind() == ErrorKind::kAuthentication) return link->close(error);
           link->close({ErrorKind::kPeerLost,
                        fmt::format("worker '{}' cannot be reached at {} ({}). If it is still "
                                    "running, set FARCALL_SOCKET_IFNAME on it to an interface that "
                                    "this host can reach.",
                                    link->peer().name,
                                    to_string(credentials_->members[rank].address), error.what())});
         }});
  }

  void dial_lane(int rank, uint8_t lane, TensorPipeHub::Dialled done) {
    loop_->post([this, rank, lane, done = std::move(done)] {
      if (rank < 0 || rank >= std::ssize(credentials_->members)) return done(Fd());
      dial(rank, {Purpose::kTensorLane, lane},
           {[done](Greeted greeted) { done(std::move(greeted.socket)); },
            [done](const Error&) { done(Fd()); }});
    });
  }

  void dial(int rank, Errand errand, const Outcome& outcome) {
    try {
      greet(*loop_, credentials_, start_connect(credentials_->members[rank].address), rank, errand,
            outcome);
    } catch (...) {
      outcome.failed(current_error());
    }
  }

  const std::shared_ptr<EventLoop> loop_;
  const std::shared_ptr<const Credentials> credentials_;
  const bool shares_memory_;
  Fd tcp_listener_;
  Fd local_listener_;
  TensorPipeHub tensorpipe_;
  LinkMaker make_serving_link_;
  bool has_warned_ = false;
};

}  // namespace

std::shared_ptr<Network> make_group_network(std::shared_ptr<EventLoop> loop,
                                            GroupNetworkSettings settings) {
  return std::make_shared<GroupNetwork>(std::move(loop), std::move(settings));
}

}  // namespace farcall::detail

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <span>

#include "child.h"
#include "floors.h"

namespace bench {
namespace {

class Socket {
 public:
  Socket(int fd, Waiting waiting)
      : fd_(fd), flags_(waiting == Waiting::kSpinning ? MSG_DONTWAIT : 0) {
    const int on = 1;
    require(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "TCP_NODELAY");
  }

  void write(std::span<const unsigned char> rest) const {
    while (!rest.empty()) rest = rest.subspan(moved(send(fd_, rest.data(), rest.size(), flags_)));
  }

  void read(std::span<unsigned char> rest) const {
    while (!rest.empty()) rest = rest.subspan(moved(recv(fd_, rest.data(), rest.size(), flags_)));
  }

 private:
  static size_t moved(ssize_t result) {
    if (result > 0) return result;
    require(result < 0 && (errno == EAGAIN || errno == EINTR), "the connection is open");
    return 0;
  }

  int fd_;
  int flags_;
};

}  // namespace

Samples echo_over_tcp(size_t bytes, Waiting waiting, Seconds budget) {
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof loopback;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, address, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, address, &length) == 0,
          "listen");
  const Child server([&] {
    const Socket client(accept(listener, nullptr, nullptr), waiting);
    for (const auto buffer = make_buffer(bytes, 0);;) {
      client.read(buffer);
      client.write(buffer);
    }
  });

  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  require(connect(fd, address, length) == 0, "connect");
  const Socket connection(fd, waiting);
  Echo echo(bytes);
  const auto round_trip = [&] {
    connection.write(echo.request);
    connection.read(echo.reply);
  };
  return sample(budget, round_trip, [&] { echo.check(); });
}

}  // namespace bench

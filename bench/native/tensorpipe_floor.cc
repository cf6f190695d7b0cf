#include <tensorpipe/tensorpipe.h>

#include <array>
#include <future>
#include <memory>
#include <string>

#include "child.h"
#include "floors.h"

namespace bench {
namespace {

namespace tp = tensorpipe;

std::shared_ptr<tp::Context> make_context() {
  auto context = std::make_shared<tp::Context>();
  context->registerTransport(0, "shm", tp::transport::shm::create());
  context->registerChannel(0, "basic", tp::channel::basic::create());
  return context;
}

// The bytes travel as metadata, which is TensorPipe's shortest path.
void send(tp::Pipe& pipe, std::string bytes) {
  pipe.write({.metadata = std::move(bytes)}, [](const tp::Error&) {});
}

// `done` runs on TensorPipe's thread, and gets nothing if the pipe has failed.
void receive(tp::Pipe& pipe, const std::function<void(std::string)>& done) {
  pipe.readDescriptor([&pipe, done](const tp::Error& error, tp::Descriptor descriptor) {
    if (error) return done({});
    pipe.read({},
              [done, bytes = std::move(descriptor.metadata)](const tp::Error&) { done(bytes); });
  });
}

void echo_until_closed(const std::shared_ptr<tp::Pipe>& pipe) {
  receive(*pipe, [pipe](std::string bytes) {
    if (bytes.empty()) return;
    send(*pipe, std::move(bytes));
    echo_until_closed(pipe);
  });
}

void serve(int url_fd) {
  const auto context = make_context();
  const auto listener = context->listen({"shm://"});
  listener->accept([](const tp::Error& error, const std::shared_ptr<tp::Pipe>& pipe) {
    if (!error) echo_until_closed(pipe);
  });
  const std::string url = listener->url("shm");
  require(write(url_fd, url.data(), url.size()) > 0, "send the address");
  pause();
}

}  // namespace

Samples echo_over_tensorpipe(size_t bytes, Seconds budget) {
  std::array<int, 2> url_pipe{};
  require(pipe(url_pipe.data()) == 0, "pipe");
  const Child server([&] { serve(url_pipe[1]); });
  close(url_pipe[1]);
  std::array<char, 256> url{};
  require(read(url_pipe[0], url.data(), url.size() - 1) > 0, "learn the address");

  const auto context = make_context();
  const auto connection = context->connect(url.data());
  const std::string request(bytes, 'x');
  std::string reply;
  const auto round_trip = [&] {
    const auto answer = std::make_shared<std::promise<std::string>>();
    send(*connection, request);
    receive(*connection, [answer](std::string got) { answer->set_value(std::move(got)); });
    reply = answer->get_future().get();
  };
  return sample(budget, round_trip, [&] { require(reply == request, "the reply is the request"); });
}

}  // namespace bench

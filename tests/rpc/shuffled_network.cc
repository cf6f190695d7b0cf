#include "tests/rpc/shuffled_network.h"

#include <map>

#include "farcall/core/future_state.h"

namespace farcall::test {

using detail::IncomingCall;
using detail::Message;
using detail::Task;

class ShuffledNetwork::Member final : public detail::Agent {
 public:
  Member(ShuffledNetwork& network, int rank) : network_(network), rank_(rank) {}

  const WorkerInfo& self() const override { return members()[rank_]; }
  const std::vector<WorkerInfo>& members() const override { return network_.infos_; }

  void start(detail::RequestCallback callback, std::shared_ptr<detail::Lending> lending) override {
    callback_ = std::move(callback);
    lending_ = std::move(lending);
  }

  Future call(int rank, Message request, const detail::CallSettings& settings) override {
    const Promise reply;
    reply.future().state()->mark_read();
    const auto call = std::make_shared<IncomingCall>(self(), kNever);
    Member& callee = *network_.members_[rank];
    send(callee, std::move(request),
         [=, this, &callee, words = given_up_[rank].size()](const Message& arrived) {
           for (size_t i = 0; i < words; ++i) given_up_[rank][i]->abandon();
           callee.serve(call, arrived, reply);
         });
    if (settings.timeout == Duration::zero()) return reply.future();
    post_handler([=, this] {
      if (reply.future().done()) return;
      given_up_[rank].push_back(call);
      post_handler([call] { call->abandon(); });
      reply.set_error({ErrorKind::kTimeout, "the call timed out"});
    });
    return reply.future();
  }

  void post_handler(Task task) override { network_.due_.push_back(std::move(task)); }
  void post_after(Duration, Task task) override { post_handler(std::move(task)); }
  std::optional<uint64_t> calls_if_quiet() const override { return std::nullopt; }
  size_t pending_calls() const override { return 0; }
  detail::Traffic traffic() const override { return {}; }
  void close() override { start(nullptr, nullptr); }

 private:
  void send(Member& to, Message message, const std::function<void(const Message&)>& on_arrival) {
    const auto loan =
        message.references.empty() ? 0 : lending_->lend(std::exchange(message.references, {}));
    post_handler([=, this, &to]() mutable {
      if (loan != 0) message.borrower = to.lending_->borrow(rank_, loan);
      on_arrival(message);
    });
  }

  Future run(const std::shared_ptr<IncomingCall>& call, const Message& request) {
    try {
      if (call->abandoned()) throw detail::unwanted_call_error();
      return callback_(call, request);
    } catch (const Error& error) {
      return Future::failed(error);
    }
  }

  void serve(const std::shared_ptr<IncomingCall>& call, const Message& request,
             const Promise& reply) {
    run(call, request).add_callback([=, this](const Future& done) {
      call->take_turn();
      Member& caller = *network_.members_[call->caller().id];
      if (const std::optional<Error> error = done.error()) {
        return send(caller, {}, [=](const Message&) { reply.try_set_error(*error); });
      }
      send(caller, detail::encode_result(done.value()), [=](const Message& arrived) {
        if (!reply.future().done()) reply.set_value(detail::decode_result(arrived));
      });
    });
  }

  ShuffledNetwork& network_;
  const int rank_;
  detail::RequestCallback callback_;
  std::shared_ptr<detail::Lending> lending_;
  std::map<int, std::vector<std::shared_ptr<IncomingCall>>> given_up_;  // By callee.
};

ShuffledNetwork::ShuffledNetwork(int size, uint64_t seed) : random_(seed) {
  for (int rank = 0; rank < size; ++rank) infos_.push_back({"w" + std::to_string(rank), rank});
  for (int rank = 0; rank < size; ++rank) {
    members_.push_back(std::make_shared<Member>(*this, rank));
    workers_.push_back(std::make_unique<Worker>(members_.back(), Duration::zero()));
    workers_.back()->start();
  }
}

ShuffledNetwork::~ShuffledNetwork() {
  while (step()) continue;
}

bool ShuffledNetwork::step() {
  if (due_.empty()) return false;
  // Often the newest, so that some things wait for very long.
  const auto chosen =
      pick(2) == 0 ? due_.end() - 1 : due_.begin() + static_cast<ptrdiff_t>(pick(due_.size()));
  const Task task = std::move(*chosen);
  due_.erase(chosen);
  task();
  return true;
}

}  // namespace farcall::test

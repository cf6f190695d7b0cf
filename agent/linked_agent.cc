#include "farcall/agent/linked_agent.h"

#include <fmt/core.h>

#include "farcall/core/blocking.h"
#include "farcall/core/host_memory.h"

namespace farcall::detail {
namespace {

// Silence is counted in checks and not in time, so that a worker that was itself paused does not
// wake up to find all its peers dead.
constexpr int kMaxSilentChecks = 30;

// How long close() waits for handlers that are still running.
constexpr std::chrono::milliseconds kHandlerGraceTime{500};

}  // namespace

LinkedAgent::LinkedAgent(std::shared_ptr<LinkContext> context, std::shared_ptr<Network> network,
                         Settings settings)
    : context_(std::move(context)),
      network_(std::move(network)),
      settings_(std::move(settings)),
      link_by_rank_(settings_.members.size()) {}

// What it gives the loop may point to it, since close() stops the loop.
void LinkedAgent::start(RequestCallback callback, std::shared_ptr<Lending> lending) {
  context_->request_callback = std::move(callback);
  context_->lending = std::move(lending);
  context_->reactor->start();
  network_->start(std::bind_front(&LinkedAgent::make_serving_link, this));
  context_->loop->post([this] { keep_house(); });
}

Future LinkedAgent::call(int rank, Message request, const CallSettings& settings) {
  CallingLink* link = link_by_rank_[rank].load(std::memory_order_acquire);
  return (link != nullptr ? *link : open_calling_link(rank)).call(std::move(request), settings);
}

void LinkedAgent::post_handler(Task task) { context_->handlers->post(std::move(task)); }

void LinkedAgent::post_after(Duration delay, Task task) {
  context_->loop->post_at(Clock::now() + delay, std::move(task));
}

CallingLink& LinkedAgent::open_calling_link(int rank) {
  std::unique_lock lock(mutex_);
  if (CallingLink* link = link_by_rank_[rank]) return *link;
  const auto map = settings_.device_maps.find(rank);
  const auto link = std::make_shared<CallingLink>(
      context_, members()[rank], map == settings_.device_maps.end() ? DeviceMap() : map->second);
  calling_links_.push_back(link);
  link_by_rank_[rank] = link.get();
  const bool closed = closed_;
  lock.unlock();
  closed ? link->close(closed_error()) : network_->open(link);
  return *link;
}

std::shared_ptr<Link> LinkedAgent::make_serving_link(int rank) {
  const auto forget = [weak = weak_from_this()](ServingLink& link) {
    if (const auto self = weak.lock()) {
      const std::lock_guard lock(self->mutex_);
      self->serving_links_.erase(&link);
    }
  };
  const std::lock_guard lock(mutex_);
  if (closed_) throw closed_error();
  auto link = std::make_shared<ServingLink>(context_, members()[rank], forget);
  serving_links_.emplace(link.get(), link);
  return link;
}

void LinkedAgent::keep_house() {
  for (const auto& link : all_links()) link->check_pulse(kMaxSilentChecks);
  trim_host_memory();
  context_->loop->post_at(Clock::now() + settings_.heartbeat_limit / kMaxSilentChecks,
                          [this] { keep_house(); });
}

std::optional<uint64_t> LinkedAgent::calls_if_quiet() const {
  const uint64_t ended =
      context_->calls_ended;  // First, so that a call cannot slip between the two.
  return context_->calls_begun == ended ? std::optional(ended) : std::nullopt;
}

size_t LinkedAgent::pending_calls() const {
  size_t count = 0;
  for (const CallingLink* link : link_by_rank_)
    count += link != nullptr ? link->pending_calls() : 0;
  return count;
}

Traffic LinkedAgent::traffic() const {
  Traffic traffic;
  std::copy(context_->sent_bytes.begin(), context_->sent_bytes.end(), traffic.bytes.begin());
  return traffic;
}

void LinkedAgent::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
  }
  for (const auto& link : all_links()) link->close(closed_error());
  context_->reactor->stop();
  context_->loop->stop();
  network_->close();
  const Deadline deadline = Clock::now() + (ThreadDuty::any() ? Duration() : kHandlerGraceTime);
  for (const auto& executor : {context_->unpacking, context_->callbacks, context_->handlers}) {
    executor->stop(deadline);
  }
}

std::vector<std::shared_ptr<Link>> LinkedAgent::all_links() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Link>> links(calling_links_.begin(), calling_links_.end());
  for (const auto& [key, link] : serving_links_) links.push_back(link);
  return links;
}

Error LinkedAgent::closed_error() const {
  return {
      ErrorKind::kCancelled,
      fmt::format("the call was cancelled, because worker '{}' shut down. Wait for calls before "
                  "shutdown(), or make it graceful.",
                  self().name)};
}

}  // namespace farcall::detail

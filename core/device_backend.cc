#include "farcall/core/device_backend.h"

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>

#include "farcall/core/error.h"
#include "farcall/core/log.h"
#include "farcall/core/process.h"

namespace farcall::detail {
namespace {

std::atomic<DeviceBackend*> the_backend{nullptr};

// Polls, because a host function in a stream would stall that stream and may not call the driver.
class EventWatcher {
 public:
  struct Watch {
    std::vector<std::shared_ptr<Event>> events;
    std::function<void(const std::exception*)> action;
  };

  EventWatcher() {
    start_thread("farcall-events", [this] { run(); });
  }

  void add(Watch watch) {
    const std::lock_guard lock(mutex_);
    added_.push_back(std::move(watch));
    wake_.notify_one();
  }

 private:
  static constexpr std::chrono::microseconds kPollInterval{20};

  static bool try_finish(Watch& watch) {
    std::optional<Error> failure;
    try {
      std::erase_if(watch.events, [](const auto& event) { return event->passed(); });
      if (!watch.events.empty()) return false;
    } catch (const Error& error) {
      failure = error;
    }
    try {
      watch.action(failure ? &*failure : nullptr);
    } catch (...) {
      log_warning(std::string("what was to follow device work failed: ") + current_error().what());
    }
    return true;
  }

  [[noreturn]] void run() {
    std::list<Watch> watches;
    while (true) {
      {
        std::unique_lock lock(mutex_);
        const auto has_news = [&] { return !added_.empty(); };
        if (watches.empty()) wake_.wait(lock, has_news);
        wake_.wait_for(lock, kPollInterval, has_news);
        watches.splice(watches.end(), added_);
      }
      watches.remove_if(try_finish);
    }
  }

  std::mutex mutex_;  // Guards added_.
  std::condition_variable wake_;
  std::list<Watch> added_;
};

}  // namespace

DeviceBackend& device_backend() {
  DeviceBackend* backend = the_backend.load(std::memory_order_acquire);
  if (backend == nullptr) throw Error(ErrorKind::kFailed, "this program has no device backend");
  return *backend;
}

void set_device_backend(DeviceBackend& backend) { the_backend.store(&backend); }

void when_passed(std::vector<std::shared_ptr<Event>> events,
                 std::function<void(const std::exception*)> action) {
  per_process<EventWatcher>().add({std::move(events), std::move(action)});
}

}  // namespace farcall::detail

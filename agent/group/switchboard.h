#pragma once

#include <unordered_map>

#include "farcall/agent/group/line.h"
#include "farcall/agent/group/lines.h"
#include "farcall/agent/io/heartbeat.h"
#include "farcall/agent/net/group_network.h"

namespace farcall::detail {

// Lines on a worker's real network. For the loop's thread only, and it must outlive that.
class Switchboard final : public Lines {
 public:
  Switchboard(EventLoop& loop, GroupNetwork& network, Listener& listener)
      : loop_(loop), network_(network), listener_(listener) {}

  void begin_answering();

  // Until then, no line ends by silence.
  void begin_heartbeats(Heartbeat heartbeat);

  LineId dial(const Member& member, Patience patience) override;
  void send(LineId line, const Note& note) override;
  void hang_up(LineId line) override;
  void hang_up_on(int dialler) override;
  void post_after(Duration delay, Task task) override;
  bool has_just_thawed() const override;

  // Once the loop has stopped, from any thread.
  void close() { lines_.clear(); }

 private:
  struct Entry {
    std::shared_ptr<Line> line;
    int dialler;
  };

  std::shared_ptr<Line> add_line(int dialler);

  EventLoop& loop_;
  GroupNetwork& network_;
  Listener& listener_;
  std::unordered_map<LineId, Entry> lines_;
  LineId last_id_ = 0;

  // To tell whether this process has just been frozen.
  Deadline next_check_by_ = kNever;
  Deadline thaw_lasts_until_;
};

}  // namespace farcall::detail

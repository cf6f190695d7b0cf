#pragma once

#include "farcall/agent/group/note.h"

namespace farcall::detail {

using LineId = uint64_t;  // Never zero, and never used twice.

// The connections that notes travel on, in order. Each has heartbeats, and ends when the other end
// dies, hangs up or falls silent. For one thread, on which it also tells its Listener; never from
// inside one of these calls.
class Lines {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    // `dialler` is the serial of the member that opened it, or kNoSerial for our own and for an
    // outsider's.
    virtual void on_note(LineId line, int dialler, const Note& note) = 0;

    // Not for one that we have hung up. kEstranged: the other end holds this worker dead, and if
    // that end dialled, with good reason.
    virtual void on_end(LineId line, Fate fate, const Error& reason) = 0;
  };

  // Whether it waits as long as the heartbeat limit for a host to which there is no way, or only
  // some seconds.
  enum class Patience : uint8_t { kPatient, kHasty };

  virtual ~Lines() = default;

  // Notes may be sent at once.
  virtual LineId dial(const Member& member, Patience patience) = 0;

  // Each does nothing to a line that has ended.
  virtual void send(LineId line, const Note& note) = 0;
  virtual void hang_up(LineId line) = 0;
  virtual void hang_up_on(int dialler) = 0;

  virtual void post_after(Duration delay, Task task) = 0;

  // Whether this process has been frozen until a moment ago.
  virtual bool has_just_thawed() const { return false; }
};

}  // namespace farcall::detail

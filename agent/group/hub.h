#pragma once

#include <list>
#include <unordered_map>

#include "farcall/agent/group/household.h"
#include "farcall/agent/group/ledger.h"
#include "farcall/agent/group/lines.h"

namespace farcall::detail {

// What the oldest live member does for the others: it buries those whose lines end, admits
// newcomers, and tells everybody. Each change starts a new round of news.
//
// Nobody is admitted until all have heard of those admitted before, and nobody runs until all have
// heard of it. So whoever takes over learns from the reports of every serial that is in use. For
// one thread; it must outlive what it posts.
class Hub {
 public:
  // `gathered` runs once, when every member has first reported or gone.
  Hub(Ledger& ledger, Lines& lines, Household& household, Task gathered);

  void on_note(LineId line, int dialler, const Note& note);
  void on_end(LineId line, Fate fate);

  // For each change to the ledger.
  void on_joined();
  void on_gone(int serial);

  bool has_report_from(int serial) const { return followers_.contains(serial); }
  void turn_applicants_away();
  void disband();

  // Says goodbye as soon as all can be told.
  void leave();

 private:
  struct Follower {
    LineId line = 0;
    int known_serials = 0;
    int64_t told = 0;  // Each of the three is a round.
    int64_t heard = 0;
    int64_t clear = 0;
  };

  struct Applicant {
    LineId line;
    Member member;
    int64_t challenge = 0;  // The round that the holder of its name must answer to keep that.
  };

  void follow_on(LineId line, int serial, int known_serials);
  void advance_soon(Duration delay = {});
  void advance();
  void send_news();
  void tell_all(Note::Kind kind);
  void forget_if_clear();
  void admit_applicants();
  bool decide(Applicant& applicant);

  Ledger& ledger_;
  Lines& lines_;
  Household& household_;
  Task gathered_;
  std::unordered_map<int, Follower> followers_;  // By serial.
  std::unordered_map<LineId, int> serial_by_line_;
  std::list<Applicant> applicants_;
  std::vector<LineId> unwelcomed_;
  int64_t round_ = 1;
  int64_t round_of_growth_ = 1;
  bool advance_is_due_ = false;
  enum class State : uint8_t { kServing, kLeaving, kOver } state_ = State::kServing;
};

}  // namespace farcall::detail

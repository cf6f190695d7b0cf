#include "farcall/agent/group/membership.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace farcall::detail {
namespace {

using Kind = Note::Kind;

// How long a member has to report before the hub looks for it: at the start, and at a take-over.
constexpr std::chrono::seconds kTimeToStart{1};
constexpr std::chrono::milliseconds kTimeToTurn{100};

constexpr size_t kMaxProbesOfAFollower = 256;

}  // namespace

Membership::Membership(MemberTable& table, Lines& lines, Household& household,
                       Duration time_to_answer)
    : lines_(lines),
      household_(household),
      time_to_answer_(time_to_answer),
      ledger_(table, {[this](int serial, const Member& member) {
                        household_.on_joined(serial, member);
                        if (hub_) hub_->on_joined();
                      },
                      std::bind_front(&Membership::on_gone, this)}) {}

void Membership::enter_fixed_group() {
  is_fixed_ = true;
  newest_batch_ = ledger_.table().next_serial;
  follow_the_oldest();
}

void Membership::found_group() {
  ledger_.enrol(ledger_.table().self);
  become_hub();
}

void Membership::apply_to(const Member& hub) {
  hub_line_ = lines_.dial(hub, Lines::Patience::kHasty);
  lines_.send(hub_line_, {.kind = Kind::kApplication, .member = ledger_.table().self});
}

void Membership::disband() {
  if (hub_ && state_ != State::kOver) hub_->disband();
  state_ = State::kOver;
}

void Membership::leave() {
  hub_ ? hub_->leave() : lines_.send(hub_line_, {Kind::kGoodbye});
  if (state_ != State::kInside) return household_.on_exit();
  state_ = State::kLeaving;
}

void Membership::on_note(LineId line, int dialler, const Note& note) {
  if (is_outcast()) return lines_.hang_up(line);  // So that a newcomer looks for the others.
  if (line == hub_line_ || ledger_.table().live.contains(dialler)) was_given_up_ = false;
  if (note.kind == Kind::kInquiry && state_ != State::kOutside) return answer_inquiry(line);
  if (state_ == State::kOver) return;
  if (line == hub_line_) return on_note_from_hub(note);
  if (!hub_ || note.kind == Kind::kInquiry) return early_.push_back({line, dialler, note});

  const int serials_before = ledger_.table().next_serial;
  hub_->on_note(line, dialler, note);
  if (note.kind == Kind::kReport) end_probe(dialler);
  if (ledger_.table().next_serial != serials_before) probe_later(kTimeToTurn);
}

void Membership::on_end(LineId line, Fate fate, const Error& reason) {
  if (state_ == State::kOver) return;
  std::erase_if(early_, [&](const Early& each) { return each.line == line; });
  const auto probe = std::ranges::find(probes_, line, [](const auto& each) { return each.second; });
  if (probe != probes_.end()) return on_probe_failed(probe->first, fate);
  if (hub_) return hub_->on_end(line, fate);
  if (line != hub_line_) return;
  if (state_ != State::kOutside) return on_hub_gone(fate);
  const bool is_auth = reason.kind() == ErrorKind::kAuthentication;
  fail_to_enter({is_auth ? reason.kind() : ErrorKind::kPeerLost, reason.what()});
}

void Membership::enter() {
  if (state_ != State::kOutside) return;
  state_ = State::kInside;
  household_.on_entry(std::nullopt);
  take_early_notes();
}

void Membership::fail_to_enter(const Error& error) {
  state_ = State::kOver;
  household_.on_entry(error);
}

void Membership::on_gone(int serial, Fate fate) {
  if (fate == Fate::kEstranged) was_given_up_ = true;
  household_.on_gone(serial, fate);
  if (hub_) hub_->on_gone(serial);
  if (hub_ && is_outcast()) hub_->turn_applicants_away();
  lines_.hang_up_on(serial);
  end_probe(serial);
  failed_probes_.erase(serial);
  std::erase_if(early_, [&](const Early& each) { return each.dialler == serial; });
}

void Membership::take_early_notes() {
  for (const Early& each : std::exchange(early_, {})) on_note(each.line, each.dialler, each.note);
}

void Membership::answer_inquiry(LineId line) {
  const MemberTable& table = ledger_.table();
  if (state_ == State::kOver) {
    lines_.hang_up(line);
  } else if (is_fixed_) {
    lines_.send(line, {.kind = Kind::kRefusal,
                       .text = fmt::format("the group there has a fixed world_size of {}, so no "
                                           "worker can join it later. Give world_size=None to all, "
                                           "or use another init method.",
                                           table.next_serial)});
  } else {
    lines_.send(line,
                {Kind::kReferral, 0, ledger_.view(table.next_serial), ledger_.oldest_member()});
  }
}

void Membership::follow_the_oldest() {
  while (failed_probes_.contains(ledger_.oldest_serial())) {
    ledger_.bury(ledger_.oldest_serial(), failed_probes_.begin()->second);
  }
  if (ledger_.oldest_serial() == ledger_.table().own_serial) return become_hub();
  const bool is_first = state_ == State::kOutside;
  hub_line_ = lines_.dial(ledger_.oldest_member(),
                          is_first ? Lines::Patience::kHasty : Lines::Patience::kPatient);
  lines_.send(hub_line_, {Kind::kReport, 0, ledger_.view(newest_batch_)});
  if (state_ == State::kLeaving) lines_.send(hub_line_, {Kind::kGoodbye});
  if (!is_first) probe_later(time_to_answer_);
}

void Membership::become_hub() {
  took_over_late_ = lines_.has_just_thawed();
  hub_.emplace(ledger_, lines_, household_, [this] {
    took_over_late_ = false;
    enter();
  });
  if (state_ == State::kLeaving) hub_->leave();
  take_early_notes();
  for (const auto& [serial, fate] : std::exchange(failed_probes_, {})) {
    if (!hub_->has_report_from(serial)) ledger_.bury(serial, fate);
  }
  probe_later(state_ == State::kOutside ? Duration(kTimeToStart) : kTimeToTurn);
}

void Membership::on_note_from_hub(const Note& note) {
  const bool is_outside = state_ == State::kOutside;
  if (note.kind == Kind::kNews) {
    const int serials_before = ledger_.table().next_serial;
    ledger_.merge(note.view);
    if (ledger_.table().next_serial != serials_before) newest_batch_ = serials_before;
    while (!probes_.empty()) end_probe(probes_.begin()->first);
    failed_probes_.clear();
    round_ = note.round;
    lines_.send(hub_line_, {Kind::kHeard, round_});
    if (!is_clearing_) report_when_clear();
    if (is_fixed_) enter();
  } else if (note.kind == Kind::kForget) {
    const std::vector<int> gone = ledger_.unforgotten();
    ledger_.forget();
    if (!gone.empty()) household_.forget(gone);
  } else if (note.kind == Kind::kWelcome && ledger_.table().own_serial != kNoSerial) {
    enter();
  } else if (note.kind == Kind::kRefusal && is_outside) {
    fail_to_enter({ErrorKind::kInvalidArgument, note.text});
  } else if (note.kind == Kind::kGoodbye) {
    lines_.hang_up(hub_line_);
    is_outside ? fail_to_enter({ErrorKind::kPeerLost, "it has left"}) : on_hub_gone(Fate::kLeft);
  } else if (note.kind == Kind::kDisband || note.kind == Kind::kFarewell) {
    if (std::exchange(state_, State::kOver) == State::kLeaving) household_.on_exit();
  }
}

void Membership::on_hub_gone(Fate fate) {
  hub_line_ = 0;
  if (std::exchange(round_, 0) != 0 && fate == Fate::kEstranged) {
    ledger_.bury_all_others(fate);  // The hub has told them all.
  } else {
    ledger_.bury(ledger_.oldest_serial(), fate);
  }
  follow_the_oldest();
}

void Membership::report_when_clear() {
  is_clearing_ = false;
  if (round_ == 0 || state_ == State::kOver) return;
  const std::vector<int> gone = ledger_.unforgotten();
  if (gone.empty() || household_.is_clear_of(gone)) {
    return lines_.send(hub_line_, {Kind::kClear, round_});
  }
  is_clearing_ = true;
  lines_.post_after(kClearingInterval, [this] { report_when_clear(); });
}

void Membership::probe_later(Duration delay) {
  lines_.post_after(delay, [this] { probe(); });
}

void Membership::probe() {
  if (state_ == State::kOver || round_ != 0) return;
  const MemberTable& table = ledger_.table();
  for (const auto& [serial, member] : table.live) {
    if (!hub_ && probes_.size() == kMaxProbesOfAFollower) return;
    const bool has_line = hub_ ? hub_->has_report_from(serial) : serial == ledger_.oldest_serial();
    if (has_line || serial == table.own_serial) continue;
    if (probes_.contains(serial) || failed_probes_.contains(serial)) continue;
    probes_[serial] = lines_.dial(member, Lines::Patience::kPatient);
  }
}

void Membership::end_probe(int serial) {
  if (const auto probe = probes_.extract(serial)) lines_.hang_up(probe.mapped());
}

// A follower acts on it only if it comes to depend on that member, which may be fine for the rest.
void Membership::on_probe_failed(int serial, Fate fate) {
  probes_.erase(serial);
  if (hub_) {
    // The fault is then its own, and carrying on would cost the group a sound member.
    const bool was_frozen = took_over_late_ || lines_.has_just_thawed();
    if (fate == Fate::kEstranged && was_frozen) return ledger_.bury_all_others(fate);
    return ledger_.bury(serial, fate);
  }
  failed_probes_[serial] = fate;
  if (serial == ledger_.oldest_serial()) {
    lines_.hang_up(hub_line_);
    on_hub_gone(fate);
  }
  probe();
}

}  // namespace farcall::detail

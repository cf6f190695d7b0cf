#include "farcall/agent/group/hub.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace farcall::detail {
namespace {

using Kind = Note::Kind;

std::string rivalry(const Member& holder, const Member& applicant) {
  if (holder.name == applicant.name) {
    return fmt::format(
        "ranks {} and {} both have the name '{}', and the first is alive. Give each worker a "
        "unique name.",
        holder.rank, applicant.rank, holder.name);
  }
  return fmt::format(
      "workers '{}' and '{}' both have rank {}, and the first is alive. Give each worker its own "
      "rank.",
      holder.name, applicant.name, holder.rank);
}

}  // namespace

Hub::Hub(Ledger& ledger, Lines& lines, Household& household, Task gathered)
    : ledger_(ledger), lines_(lines), household_(household), gathered_(std::move(gathered)) {
  advance_soon();
}

void Hub::on_note(LineId line, int dialler, const Note& note) {
  advance_soon();
  const auto known = serial_by_line_.find(line);
  if (known != serial_by_line_.end()) {
    Follower& follower = followers_.at(known->second);
    if (note.kind == Kind::kHeard) follower.heard = note.round;
    if (note.kind == Kind::kClear) follower.clear = note.round;
    if (note.kind != Kind::kGoodbye || state_ == State::kOver) return;
    lines_.send(line, {Kind::kFarewell});
    ledger_.bury(known->second, Fate::kLeft);
  } else if (note.kind == Kind::kApplication) {
    applicants_.push_back({line, note.member});
  } else if (note.kind == Kind::kReport && ledger_.table().live.contains(dialler) &&
             dialler != ledger_.table().own_serial && !has_report_from(dialler)) {
    const int serials_before = ledger_.table().next_serial;
    follow_on(line, dialler, note.view.next_serial);
    ledger_.merge(note.view);
    if (ledger_.table().next_serial != serials_before) on_joined();  // Even if they are all gone.
  }
}

void Hub::on_end(LineId line, Fate fate) {
  applicants_.remove_if([&](const Applicant& each) { return each.line == line; });
  const auto known = serial_by_line_.find(line);
  if (known == serial_by_line_.end() || state_ == State::kOver) return;
  if (fate != Fate::kEstranged) return ledger_.bury(known->second, fate);
  // If only some have given up on a hub that was frozen, carrying on would split the group.
  ledger_.bury_all_others(fate);
}

void Hub::turn_applicants_away() {
  for (const Applicant& each : std::exchange(applicants_, {})) lines_.hang_up(each.line);
}

void Hub::on_joined() {
  round_of_growth_ = ++round_;
  advance_soon();
}

void Hub::on_gone(int serial) {
  if (const auto follower = followers_.extract(serial)) {
    lines_.hang_up(follower.mapped().line);
    serial_by_line_.erase(follower.mapped().line);
  }
  ++round_;
  advance_soon();
}

void Hub::disband() {
  send_news();
  tell_all(Kind::kDisband);
  state_ = State::kOver;
}

void Hub::leave() {
  if (state_ == State::kServing) state_ = State::kLeaving;
  advance_soon();
}

void Hub::follow_on(LineId line, int serial, int known_serials) {
  followers_[serial] = {line, known_serials};
  serial_by_line_[line] = serial;
}

// Later, so that the answers of many cost one look at them all.
void Hub::advance_soon(Duration delay) {
  if (!std::exchange(advance_is_due_, true)) lines_.post_after(delay, [this] { advance(); });
}

void Hub::advance() {
  advance_is_due_ = false;
  if (state_ == State::kOver) return;
  send_news();
  if (followers_.size() + 1 != ledger_.table().live.size()) return;
  if (gathered_) std::exchange(gathered_, nullptr)();
  if (state_ == State::kLeaving) {
    tell_all(Kind::kGoodbye);
    state_ = State::kOver;
    return household_.on_exit();
  }
  const auto has_heard = [&](const auto& each) { return each.second.heard >= round_of_growth_; };
  if (std::ranges::all_of(followers_, has_heard)) {
    for (const LineId line : std::exchange(unwelcomed_, {})) lines_.send(line, {Kind::kWelcome});
    admit_applicants();
  }
  forget_if_clear();
}

void Hub::send_news() {
  std::map<int, Note> news;  // By the serials that the reader knows, which few differ in.
  for (auto& [serial, follower] : followers_) {
    if (std::exchange(follower.told, round_) == round_) continue;
    const int known = std::exchange(follower.known_serials, ledger_.table().next_serial);
    if (!news.contains(known)) news[known] = {Kind::kNews, round_, ledger_.view(known)};
    lines_.send(follower.line, news[known]);
  }
}

void Hub::tell_all(Kind kind) {
  for (const auto& [serial, follower] : followers_) lines_.send(follower.line, {kind});
}

void Hub::forget_if_clear() {
  const std::vector<int> gone = ledger_.unforgotten();
  const auto is_clear = [&](const auto& each) { return each.second.clear == round_; };
  if (gone.empty() || !std::ranges::all_of(followers_, is_clear)) return;
  if (!household_.is_clear_of(gone)) return advance_soon(kClearingInterval);
  tell_all(Kind::kForget);
  ledger_.forget();
  household_.forget(gone);
}

void Hub::admit_applicants() {
  for (auto next = applicants_.begin(); next != applicants_.end();) {
    next = decide(*next) ? applicants_.erase(next) : std::next(next);
  }
}

// False if it must wait: the holder of its name may have died a moment ago, or be frozen.
bool Hub::decide(Applicant& applicant) {
  const MemberTable& table = ledger_.table();
  const auto refuse = [&](std::string text) {
    lines_.send(applicant.line, {.kind = Kind::kRefusal, .text = std::move(text)});
    return true;
  };
  if (const std::optional<int> rival = ledger_.rival_of(applicant.member)) {
    if (*rival == table.own_serial ||
        (applicant.challenge != 0 && followers_.at(*rival).heard >= applicant.challenge)) {
      return refuse(rivalry(table.live.at(*rival), applicant.member));
    }
    if (applicant.challenge == 0) {
      applicant.challenge = ++round_;
      advance_soon();
    }
    return false;
  }
  if (table.next_serial == kSerialLimit) {
    return refuse(
        fmt::format("the group has been joined {} times, which is all that it can be. "
                    "Start a new one.",
                    table.next_serial));
  }
  follow_on(applicant.line, ledger_.enrol(applicant.member), 0);
  unwelcomed_.push_back(applicant.line);
  return true;
}

}  // namespace farcall::detail

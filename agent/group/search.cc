#include "farcall/agent/group/search.h"

#include <fmt/core.h>

#include <utility>

namespace farcall::detail {
namespace {

// A few are asked at a time, and more if those do not answer.
constexpr size_t kWidthStep = 8;
constexpr size_t kMaxWidth = 256;
constexpr std::chrono::milliseconds kWideningInterval{50};

// For the others to answer, once one has that is all alone.
constexpr std::chrono::seconds kSecondOpinionTime{1};

// It may be the last of its group, or it may have been cut off from one that goes on.
bool has_lost_all_others(const View& view) {
  return view.next_serial > 1 && view.live.size() == 1 &&
         view.live[0].second - view.live[0].first == 1;
}

}  // namespace

Search::Search(Lines& lines, const std::vector<Member>& contacts, std::function<void(Result)> done)
    : lines_(lines), unasked_(contacts.begin(), contacts.end()), done_(std::move(done)) {
  lines_.post_after({}, [this] { widen(); });
}

void Search::on_note(LineId line, int, const Note& note) {
  if (note.kind == Note::Kind::kRefusal) {
    result_.refusal = Error(ErrorKind::kInvalidArgument, note.text);
    return finish();
  }
  if (note.kind != Note::Kind::kReferral) return;
  if (!has_lost_all_others(note.view)) {
    result_.hub = note.member;
    return finish();
  }
  if (!result_.hub) lines_.post_after(kSecondOpinionTime, [this] { finish(); });
  if (note.view.next_serial > serials_of_result_) {
    serials_of_result_ = note.view.next_serial;
    result_.hub = note.member;
  }
  lines_.hang_up(line);
  asked_.erase(line);
  ask_more();
}

void Search::on_end(LineId line, Fate, const Error& reason) {
  if (reason.kind() == ErrorKind::kTimeout || reason.kind() == ErrorKind::kFailed) {
    result_.doubt = {reason.kind(), fmt::format("worker '{}': {}", asked_.at(line), reason.what())};
  }
  asked_.erase(line);
  ask_more();
}

void Search::ask_more() {
  while (!unasked_.empty() && asked_.size() < width_) {
    const auto contact = unasked_.size() % 2 == 0 ? unasked_.begin() : unasked_.end() - 1;
    const LineId line = lines_.dial(*contact, Lines::Patience::kHasty);
    lines_.send(line, {Note::Kind::kInquiry});
    asked_.emplace(line, contact->name);
    unasked_.erase(contact);
  }
  if (asked_.empty()) finish();
}

void Search::widen() {
  width_ += kWidthStep;
  ask_more();
  if (done_ && width_ < kMaxWidth) lines_.post_after(kWideningInterval, [this] { widen(); });
}

void Search::finish() {
  unasked_.clear();
  for (const auto& [line, name] : std::exchange(asked_, {})) lines_.hang_up(line);
  if (done_) std::exchange(done_, nullptr)(result_);
}

}  // namespace farcall::detail

#include "farcall/agent/group/switchboard.h"

#include <utility>

namespace farcall::detail {
namespace {

// Enough for several tries, whatever is lost of them.
constexpr std::chrono::seconds kHastyDialTime{15};

}  // namespace

void Switchboard::begin_answering() {
  network_.take_lines(
      [this](Greeted greeted) { add_line(greeted.dialler)->connect(std::move(greeted.socket)); });
}

void Switchboard::begin_heartbeats(Heartbeat heartbeat) {
  const Duration long_pause = heartbeat.interval() * 8;
  next_check_by_ = Clock::now() + long_pause;
  heartbeat.repeat(loop_, [this, heartbeat, long_pause] {
    const Deadline now = Clock::now();
    if (now > std::exchange(next_check_by_, now + long_pause)) thaw_lasts_until_ = next_check_by_;
    std::vector<std::shared_ptr<Line>> all;  // The end of one may change the rest.
    all.reserve(lines_.size());
    for (const auto& [id, entry] : lines_) all.push_back(entry.line);
    for (const auto& line : all) line->check_pulse(heartbeat.patience_of_lines());
  });
}

LineId Switchboard::dial(const Member& member, Patience patience) {
  const std::shared_ptr<Line> line = add_line(kNoSerial);
  const Dial wish{
      .to = member,
      .network_deadline = patience == Patience::kPatient ? kNever : Clock::now() + kHastyDialTime,
      .is_wanted = [line] { return !line->is_closed(); },
      .outcome = {[line](Greeted greeted) { line->connect(std::move(greeted.socket)); },
                  [line](const Error& error) {
                    line->end(error.kind() == kHeldDeadKind ? Fate::kEstranged : Fate::kExited,
                              error);
                  }}};
  loop_.post([this, wish] { network_.dial_line(wish); });  // Later, since it may fail at once.
  return last_id_;
}

void Switchboard::send(LineId line, const Note& note) {
  const auto found = lines_.find(line);
  if (found != lines_.end()) found->second.line->send(encode_note(note));
}

void Switchboard::hang_up(LineId line) {
  if (const auto entry = lines_.extract(line)) entry.mapped().line->close();
}

void Switchboard::hang_up_on(int dialler) {
  std::erase_if(lines_, [&](const auto& each) {
    if (each.second.dialler == dialler) each.second.line->close();
    return each.second.dialler == dialler;
  });
}

void Switchboard::post_after(Duration delay, Task task) {
  if (delay == Duration::zero()) {
    loop_.post(std::move(task));
  } else {
    loop_.post_at(Clock::now() + delay, std::move(task));
  }
}

bool Switchboard::has_just_thawed() const {
  const Deadline now = Clock::now();
  return now > next_check_by_ || now < thaw_lasts_until_;
}

std::shared_ptr<Line> Switchboard::add_line(int dialler) {
  const LineId id = ++last_id_;
  const auto message = [this, id, dialler](std::string_view bytes) {
    listener_.on_note(id, dialler, decode_note(bytes));
  };
  const auto ended = [this, id, dialler](Fate fate, const Error& reason) {
    lines_.erase(id);
    const bool is_its_fault =
        fate == Fate::kEstranged && dialler != kNoSerial && !has_just_thawed();
    listener_.on_end(id, is_its_fault ? Fate::kSilent : fate, reason);
  };
  auto line = std::make_shared<Line>(loop_, Line::Events{message, ended});
  lines_.emplace(id, Entry{line, dialler});
  return line;
}

}  // namespace farcall::detail

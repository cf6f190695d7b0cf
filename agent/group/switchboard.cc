#include "farcall/agent/group/switchboard.h"

namespace farcall::detail {

void Switchboard::begin_answering() {
  network_.take_lines(
      [this](Greeted greeted) { add_line(greeted.dialler)->connect(std::move(greeted.socket)); });
}

void Switchboard::begin_heartbeats(Heartbeat heartbeat) {
  heartbeat.repeat(loop_, [this, heartbeat] {
    std::vector<std::shared_ptr<Line>> all;  // The end of one may change the rest.
    all.reserve(lines_.size());
    for (const auto& [id, entry] : lines_) all.push_back(entry.line);
    for (const auto& line : all) line->check_pulse(heartbeat.patience_of_lines());
  });
}

LineId Switchboard::dial(const Member& member, Patience patience) {
  const std::shared_ptr<Line> line = add_line(kNoSerial);
  const Dial wish{.to = member,
                  .outwaits_the_network = patience == Patience::kPatient,
                  .is_wanted = [line] { return !line->is_closed(); },
                  .outcome = {[line](Greeted greeted) { line->connect(std::move(greeted.socket)); },
                              [line](const Error& error) { line->end(Fate::kExited, error); }}};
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

std::shared_ptr<Line> Switchboard::add_line(int dialler) {
  const LineId id = ++last_id_;
  const auto message = [this, id, dialler](std::string_view bytes) {
    listener_.on_note(id, dialler, decode_note(bytes));
  };
  const auto ended = [this, id](Fate fate, const Error& reason) {
    lines_.erase(id);
    listener_.on_end(id, fate, reason);
  };
  auto line = std::make_shared<Line>(loop_, Line::Events{message, ended});
  lines_.emplace(id, Entry{line, dialler});
  return line;
}

}  // namespace farcall::detail

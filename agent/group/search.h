#pragma once

#include <deque>
#include <optional>

#include "farcall/agent/group/lines.h"

namespace farcall::detail {

// Looks for a dynamic group's hub, by asking workers that have been members at some time. For one
// thread; it must outlive what it posts.
class Search final : public Lines::Listener {
 public:
  struct Result {
    std::optional<Member> hub;
    std::optional<Error> refusal;
    std::optional<Error> doubt;  // Of a contact that may be alive, though it was out of reach.
  };

  // The newest and the oldest of `contacts` are likeliest to live, and are asked first.
  // `done` runs once.
  Search(Lines& lines, const std::vector<Member>& contacts, std::function<void(Result)> done);

  bool owns(LineId line) const { return asked_.contains(line); }
  void on_note(LineId line, int dialler, const Note& note) override;
  void on_end(LineId line, Fate fate, const Error& reason) override;

 private:
  void ask_more();
  void widen();
  void finish();

  Lines& lines_;
  std::deque<Member> unasked_;
  std::function<void(Result)> done_;
  std::map<LineId, std::string> asked_;  // With their names.
  size_t width_ = 0;
  Result result_;
  int serials_of_result_ = 0;
};

}  // namespace farcall::detail

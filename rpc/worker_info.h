#pragma once

#include <string>

namespace farcall {

// A member of a group.
struct WorkerInfo {
  std::string name;
  int id = 0;  // Its rank.

  friend bool operator==(const WorkerInfo&, const WorkerInfo&) = default;
};

}  // namespace farcall

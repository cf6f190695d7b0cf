#pragma once

#include <vector>

#include "farcall/agent/rendezvous/join_record.h"
#include "farcall/agent/rendezvous/store.h"

namespace farcall::detail {

// How a worker finds a dynamic group. Whoever tries to join appends its address, and asks those
// before it, so of any that come at once only the first founds a group. The log says nothing of who
// is alive. For one thread. It throws as a Store does.
class ContactLog {
 public:
  ContactLog(Store& store, Secret secret) : store_(store), secret_(secret) {}

  // For a newcomer. Returns those before it, the oldest first. Throws kAuthentication, and writes
  // nothing, if the log was begun with another secret.
  std::vector<Member> add_newcomer(const Member& self);

  // For a member, in case the store is a new one.
  void add_member(const Member& self);

  // After add_newcomer(): the members that have been added since, or the first one by `deadline`.
  std::vector<Member> await_members(Deadline deadline);

  // Some of the last group of fixed size that has met in this store.
  std::vector<Member> fixed_group();

  // Throws unless the store is still there.
  void check_store();

 private:
  std::vector<Member> append(JoinRecord::Kind kind, const Member& self);

  Store& store_;
  const Secret secret_;
  uint64_t position_ = 0;  // Of the first record not read.
};

}  // namespace farcall::detail

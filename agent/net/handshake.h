#pragma once

#include "farcall/agent/io/event_loop.h"
#include "farcall/agent/rendezvous/member.h"
#include "farcall/agent/rendezvous/secret.h"
#include "farcall/core/error.h"
#include "farcall/core/fd.h"

// How every connection between workers begins. Each end proves that it has the secret, the dialler
// first, so that a stranger gets nothing to guess it from. Until then only records of a fixed size
// are read. For the loop's thread only.
namespace farcall::detail {

// The numbers travel on the wire.
enum class Purpose : uint8_t { kShmLink, kTcpLink, kTensorLane };

// What a connection is for.
struct Errand {
  Purpose purpose = Purpose::kTcpLink;
  uint8_t lane = 0;
  uint64_t link_token = 0;  // Random. It lets a link's tensor lanes find it.
};

// An authenticated connection.
struct Greeted {
  Errand errand;
  int peer_rank = 0;
  Fd socket;
  Fd memory;  // For a ShmSegment, if the purpose is kShmLink.
};

// What a worker needs for either side of a handshake.
struct Credentials {
  Secret secret;
  std::vector<Member> members;  // By rank.
  int own_rank = 0;
};

struct Outcome {
  std::function<void(Greeted)> succeeded;
  std::function<void(const Error&)> failed;  // Also if `succeeded` throws.
};

// `socket` may still be connecting. The error is kAuthentication for a wrong secret.
void greet(EventLoop& loop, std::shared_ptr<const Credentials> credentials, Fd socket,
           int peer_rank, Errand errand, Outcome outcome);

// A shared-memory link is accepted on a local socket only, and nothing else is. So a process that
// takes a distant worker's local name cannot relay a handshake to it.
void answer_greeting(EventLoop& loop, std::shared_ptr<const Credentials> credentials, Fd socket,
                     bool is_local, Outcome outcome);

}  // namespace farcall::detail

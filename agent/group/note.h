#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "farcall/agent/rendezvous/member.h"
#include "farcall/rpc/directory.h"

// What members tell each other about the group.
namespace farcall::detail {

// What one member knows. Its size does not grow with the group, unless the reader is new to it.
struct View {
  bool is_live(int serial) const;

  int next_serial = 0;
  std::vector<std::pair<int, int>> live;  // Half-open ranges of serials, in order.
  std::map<int, Member> newcomers;        // Those of the live that the reader may not know.
  std::map<int, Fate> fates;              // Of those that have gone lately.

  friend bool operator==(const View&, const View&) = default;
};

struct Note {
  // The numbers travel on the wire.
  enum class Kind : uint8_t {
    // From a worker that wants to join, and to it.
    kInquiry,      // To any member: who is the hub?
    kReferral,     // `member` is. With `view`.
    kApplication,  // To the hub, with `member`. The answer is kNews and then kWelcome.
    kRefusal,      // With `text`.
    kWelcome,      // Every member knows of you.

    // From a member to the hub.
    kReport,  // I follow you, and this is my `view`.
    kHeard,   // I have the news of `round`.
    kClear,   // And nothing here depends any more on those that were gone by then.

    // From the hub.
    kNews,      // With `round` and `view`.
    kForget,    // Everybody is clear of those that are gone.
    kFarewell,  // The answer to a kGoodbye.
    kDisband,   // The whole group is closing.

    kGoodbye,  // Either way: I am leaving.
  };

  Kind kind = Kind::kInquiry;
  int64_t round = 0;
  View view;
  Member member;
  std::string text;

  friend bool operator==(const Note&, const Note&) = default;
};

std::string encode_note(const Note& note);

// Throws if it is malformed.
Note decode_note(std::string_view bytes);

}  // namespace farcall::detail

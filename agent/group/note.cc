#include "farcall/agent/group/note.h"

#include <algorithm>

#include "farcall/core/codec.h"

namespace farcall::detail {
namespace {

void write(const Member& member, List& fields) {
  fields.insert(fields.end(),
                {Bytes{member.name}, member.rank, static_cast<int64_t>(member.incarnation),
                 Bytes{member.address.host}, int{member.address.port}});
}

// A note is one flat list, in which each collection follows its length.
class Reader {
 public:
  explicit Reader(List fields) : fields_(std::move(fields)) {}

  [[noreturn]] static void throw_malformed() {
    throw Error(ErrorKind::kFailed, "a note about the group is malformed");
  }

  bool is_at_end() const { return read_ == fields_.size(); }
  int64_t wide_number() { return next().as_int(); }
  std::string text() { return next().as_bytes().data; }

  int number(int min, int max) {
    const int64_t number = wide_number();
    if (number < min || number > max) throw_malformed();
    return static_cast<int>(number);
  }

  Member member() {
    return {text(),
            number(0, INT32_MAX),
            static_cast<uint64_t>(wide_number()),
            {text(), static_cast<uint16_t>(number(0, UINT16_MAX))}};
  }

  View view() {
    View view{number(0, kSerialLimit)};
    for (int left = number(0, view.next_serial), end = 0; left > 0; --left) {
      const int first = number(end, view.next_serial);
      end = number(first + 1, view.next_serial);
      view.live.emplace_back(first, end);
    }
    for (int left = number(0, view.next_serial); left > 0; --left) {
      const int serial = number(0, view.next_serial - 1);
      if (!view.is_live(serial)) throw_malformed();
      view.newcomers[serial] = member();
    }
    for (int left = number(0, view.next_serial); left > 0; --left) {
      const int serial = number(0, view.next_serial - 1);
      view.fates[serial] = static_cast<Fate>(number(0, static_cast<int>(Fate::kSilent)));
    }
    return view;
  }

 private:
  const Value& next() {
    if (is_at_end()) throw_malformed();
    return fields_[read_++];
  }

  const List fields_;
  size_t read_ = 0;
};

}  // namespace

bool View::is_live(int serial) const {
  const auto range = std::ranges::upper_bound(live, serial, {}, &std::pair<int, int>::second);
  return range != live.end() && range->first <= serial;
}

std::string encode_note(const Note& note) {
  const View& view = note.view;
  List fields{static_cast<int>(note.kind), note.round, view.next_serial, view.live.size()};
  for (const auto& [first, end] : view.live) fields.insert(fields.end(), {first, end});
  fields.emplace_back(view.newcomers.size());
  for (const auto& [serial, member] : view.newcomers) {
    fields.emplace_back(serial);
    write(member, fields);
  }
  fields.emplace_back(view.fates.size());
  for (const auto& [serial, fate] : view.fates) {
    fields.insert(fields.end(), {serial, static_cast<int>(fate)});
  }
  write(note.member, fields);
  fields.emplace_back(Bytes{note.text});
  std::string bytes;
  std::vector<Tensor> no_tensors;
  encode_list(fields, bytes, no_tensors);
  return bytes;
}

Note decode_note(std::string_view bytes) {
  Reader reader(decode_list(bytes, {}));
  Note note{static_cast<Note::Kind>(reader.number(0, static_cast<int>(Note::Kind::kGoodbye))),
            reader.wide_number(), reader.view(), reader.member(), reader.text()};
  if (!reader.is_at_end()) Reader::throw_malformed();
  return note;
}

}  // namespace farcall::detail

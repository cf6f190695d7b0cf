#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "farcall/agent/link/frame_reader.h"
#include "farcall/agent/link/frame_writer.h"
#include "tests/support/tensors.h"
#include "tests/support/throws_error.h"

namespace farcall::test {
namespace {

using detail::FrameReader;
using detail::Parcel;
using detail::ParcelType;

// Reads back what was written to it, at most `step` bytes at a time either way.
struct Loop final : detail::Wire {
  explicit Loop(size_t step) : step(step) {}

  size_t write(std::span<const iovec> pieces) override {
    const size_t count = std::min(step, pieces[0].iov_len);
    bytes.append(static_cast<char*>(pieces[0].iov_base), count);
    return count;
  }
  size_t read(std::span<char> into) override {
    const size_t count = bytes.copy(into.data(), std::min(step, into.size()), taken);
    taken += count;
    return count;
  }
  Traits traits() const override { return {}; }
  bool ended() const override { return false; }
  std::optional<Signal> request_signal(bool) override { return {}; }
  void acknowledge_signal() override {}
  void hang_up() override {}

  size_t step;
  std::string bytes;
  size_t taken = 0;
};

std::vector<Parcel> random_parcels() {
  std::vector<Parcel> parcels(*rc::gen::inRange(1, 5));
  for (Parcel& parcel : parcels) {
    parcel = {.type = ParcelType::kRequest, .id = *rc::gen::arbitrary<uint64_t>()};
    parcel.message.body = *rc::gen::arbitrary<std::string>();
    for (int count = *rc::gen::inRange(0, 4); count > 0; --count) {
      parcel.message.tensors.push_back(counting_tensor(*rc::gen::inRange(0, 6000), count));
    }
  }
  return parcels;
}

void write_all(const std::vector<Parcel>& parcels, Loop& wire) {
  detail::FrameWriter writer;
  std::vector<Tensor> spent;
  for (Parcel parcel : parcels) writer.add(std::move(parcel), SIZE_MAX);
  while (writer.queued_bytes() != 0) writer.flush(wire, spent);
}

std::vector<Parcel> read_all(Loop& wire) {
  FrameReader reader;
  std::vector<Parcel> parcels;
  do {
    reader.begin_turn();
    while (auto* frame = reader.next(wire)) parcels.push_back(std::move(frame->parcel));
  } while (reader.read_this_turn());
  return parcels;
}

TEST(FrameTest, APeerThatLeavesAMillionMessagesUnreadIsRefusedMore) {
  detail::FrameWriter writer;
  for (int i = 0; i < 1 << 20; ++i) writer.add({}, 0);
  EXPECT_THROW(writer.add({}, 0), Error);
  Loop wire(SIZE_MAX);
  std::vector<Tensor> spent;
  writer.flush(wire, spent);
  EXPECT_NO_THROW(writer.add({}, 0));
}

TEST(FrameTest, ParcelsSurviveAnyCutting) {
  EXPECT_TRUE(rc::check([] {
    const std::vector<Parcel> sent = random_parcels();
    Loop wire(*rc::gen::element<size_t>(7, 33, 1000, 9000, SIZE_MAX));
    write_all(sent, wire);
    const std::vector<Parcel> received = read_all(wire);
    RC_ASSERT(received.size() == sent.size());
    for (size_t i = 0; i < sent.size(); ++i) {
      RC_ASSERT(received[i].id == sent[i].id && received[i].deadline == kNever);
      RC_ASSERT(received[i].message.body == sent[i].message.body);
      RC_ASSERT(
          std::ranges::equal(received[i].message.tensors, sent[i].message.tensors, same_bytes));
    }
  }));
}

TEST(FrameTest, RequestSeemsOverdueOnlyUntilAPongHasReadTheClocksAnew) {
  Loop wire(SIZE_MAX);
  uint64_t frames = 0;
  const auto add = [&](ParcelType type, std::chrono::hours sent_at) {
    detail::FrameHeader header{.nanoseconds_left = 60'000'000'000,
                               .sent_at = std::chrono::nanoseconds(sent_at).count(),
                               .type = type};
    detail::seal(header, "", frames++);
    wire.bytes.append(reinterpret_cast<const char*>(&header), sizeof header);
  };
  add(ParcelType::kRequest, std::chrono::hours(5));
  add(ParcelType::kRequest, std::chrono::hours(4));
  add(ParcelType::kPong, std::chrono::hours(4));
  add(ParcelType::kRequest, std::chrono::hours(4));
  const std::vector<Parcel> parcels = read_all(wire);
  ASSERT_EQ(parcels.size(), 4);
  EXPECT_FALSE(parcels[0].may_be_overdue);
  EXPECT_TRUE(parcels[1].may_be_overdue);
  EXPECT_FALSE(parcels[3].may_be_overdue);
}

TEST(FrameTest, TableMayBeLargerThanTheReadersBuffer) {
  Parcel sent{.type = ParcelType::kResult};
  for (int i = 0; i < 5000; ++i) sent.message.tensors.push_back(counting_tensor(1, i));
  Loop wire(9000);
  write_all({sent, sent}, wire);
  EXPECT_TRUE(
      std::ranges::equal(read_all(wire).at(1).message.tensors, sent.message.tensors, same_bytes));
}

// A frame of two tensors, with one bit of its header or its table flipped.
class DamagedFrameTest : public testing::Test {
 protected:
  DamagedFrameTest() {
    const Tensor base = counting_tensor(6);
    const Tensor matrix = Tensor::wrap(base.data(), {2, 3}, {1, 2}, DType::kInt32);
    write_all({{.type = ParcelType::kResult, .message = {"body", {matrix, base}}}}, sound_);
    std::memcpy(&header_, sound_.bytes.data(), sizeof header_);
  }

  size_t bits() const { return 8 * (sizeof header_ + header_.table_bytes); }

  Loop flipped(size_t bit) const {
    Loop wire(SIZE_MAX);
    wire.bytes = sound_.bytes;
    wire.bytes[bit / 8] = static_cast<char>(wire.bytes[bit / 8] ^ (1 << (bit % 8)));
    return wire;
  }

  Loop sound_{SIZE_MAX};
  detail::FrameHeader header_{};
};

TEST_F(DamagedFrameTest, EachIsRefusedAtOnce) {
  for (size_t bit = 0; bit < bits(); ++bit) {
    Loop wire = flipped(bit);
    EXPECT_THAT([&] { read_all(wire); }, throws_error(ErrorKind::kFailed, "corrupt")) << bit;
  }
}

// As a ring holds from its last lap, and shows if its position is corrupt.
TEST_F(DamagedFrameTest, SoundFrameIsNotTakenTwice) {
  sound_.bytes += sound_.bytes;
  EXPECT_THAT([&] { read_all(sound_); }, throws_error(ErrorKind::kFailed, "corrupt"));
}

TEST_F(DamagedFrameTest, WithRightChecksumsItGivesAnErrorOrTensorsThatLieInTheirOwnMemory) {
  int refused = 0;
  for (size_t bit = 0; bit < bits(); ++bit) {
    Loop wire = flipped(bit);
    detail::FrameHeader header{};
    std::memcpy(&header, wire.bytes.data(), sizeof header);
    detail::seal(header, wire.bytes.substr(sizeof header, header.table_bytes), 0);
    std::memcpy(wire.bytes.data(), &header, sizeof header);
    try {
      for (const Parcel& parcel : read_all(wire)) {
        for (const Tensor& tensor : parcel.message.tensors) {
          int64_t last = 0;
          for (size_t i = 0; i < tensor.rank(); ++i)
            last += (tensor.sizes()[i] - 1) * tensor.strides()[i];
          EXPECT_TRUE(tensor.numel() == 0 || last == tensor.numel() - 1) << "bit " << bit;
        }
      }
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace farcall::test

#include "tests/runtime/group.h"

namespace farcall::test {
namespace {

class RRefTest : public GroupTest {
 protected:
  void SetUp() override { start(2); }
};
FARCALL_OVER_EACH_TRANSPORT(RRefTest);

TEST_P(RRefTest, ValueStaysWithItsOwnerUntilTheLastHandleGoes) {
  std::optional<RRef> first = client().remote("w1", define([] { return counting_tensor(10'000); }));
  first->created().wait();
  EXPECT_LT(server().traffic()[wire()], 1000);
  EXPECT_EQ(first->owner().name, "w1");
  EXPECT_FALSE(first->is_owner());
  EXPECT_THAT([&] { first->local_value(); }, throws_error(ErrorKind::kInvalidArgument, "to_here"));

  std::optional<RRef> second = first;
  first.reset();
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(same_bytes(second->to_here().as_tensor(), counting_tensor(10'000)));
  }
  EXPECT_EQ(server().owned_values(), 1);
  second.reset();
  EXPECT_TRUE(eventually([&] { return server().owned_values() == 0; }));
}

TEST_P(RRefTest, OwnerGetsTheValueItself) {
  const Tensor made = counting_tensor(3);
  const RRef kept = client().remote("w0", define([made] { return Value(made); }));
  EXPECT_TRUE(kept.is_owner());
  EXPECT_EQ(kept.local_value().as_tensor().data(), made.data());
  EXPECT_EQ(kept.to_here().as_tensor().data(), made.data());
}

TEST_P(RRefTest, FetchMayTimeOutAndBeTriedAgain) {
  for (const char* owner : {"w0", "w1"}) {
    const Promise value;
    const RRef kept = client().remote(owner, define([value] { return value.future(); }));
    EXPECT_THAT([&] { kept.to_here(2ms); }, throws_error(ErrorKind::kTimeout));
    value.set_value(7);
    EXPECT_EQ(kept.to_here().as_int(), 7);
  }
}

TEST_P(RRefTest, FetchMayOvertakeALargeCreatingCall) {
  const Tensor sent = counting_tensor(3'000'000);
  EXPECT_TRUE(same_bytes(client().remote("w1", echo(), {sent}).to_here().as_tensor(), sent));
}

TEST_P(RRefTest, HandleDroppedBeforeTheValueIsMadeLeavesNothing) {
  const Future created = client().remote("w1", gated()).created();
  gate_->open();
  created.wait();
  EXPECT_TRUE(eventually([&] { return server().owned_values() == 0; }));
}

TEST_P(RRefTest, HandleOutlivesBothWorkers) {
  const RRef kept = client().remote("w1", echo(), {1});
  EXPECT_EQ(kept.to_here().as_int(), 1);
  server().shutdown({.graceful = false});
  EXPECT_THAT([&] { kept.to_here(); }, throws_error(ErrorKind::kPeerLost, "w1"));
  workers_.clear();
  EXPECT_THAT([&] { kept.to_here(); }, throws_error(ErrorKind::kInvalidArgument, "shut down"));
}

}  // namespace
}  // namespace farcall::test

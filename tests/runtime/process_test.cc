// The process's own worker, and its compile worker.

#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "tests/runtime/group.h"
#include "tests/support/child_process.h"

namespace farcall::test {
namespace {

using testing::ElementsAre;

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream list(thread.path() / "children");
    for (pid_t pid = 0; list >> pid;) found.push_back(pid);
  }
  return found;
}

// A function that this process has not seen, since equal ones share their kernels.
// Each has a kernel of its own, which no cache has yet.
Script new_script() {
  static int count = 0;
  return Script("def f(x):\n    return torch.clamp(x * 2 - 3, 0, " + std::to_string(3 + ++count) +
                ")\n");
}

void expect_stage(const Script& script, int stage) {
  EXPECT_THAT(
      rpc_sync("alone", script, {Tensor::of<float>({1, 2, 3})}).as_tensor().to_vector<float>(),
      ElementsAre(0, 1, 3));
  EXPECT_EQ(script.stats().stage, stage);
}

class ProcessTest : public testing::Test {
 protected:
  void TearDown() override { shutdown(); }

  ScratchFolder folder_;
  Options options_{
      .rank = 0, .world_size = 1, .init_method = "file://" + folder_.path() + "/store"};
};

TEST_F(ProcessTest, InitAndShutdownMayBeRepeatedAndMisuseIsExplained) {
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT([] { rpc_sync("alone", echo(), {1}); },
                throws_error(ErrorKind::kInvalidArgument, "call init_rpc()"));
    init_rpc("alone", options_);
    EXPECT_THAT([&] { init_rpc("again", options_); },
                throws_error(ErrorKind::kInvalidArgument, "already"));
    EXPECT_EQ(rpc_sync("alone", echo(), {1}).as_int(), 1);
    EXPECT_THAT([] { rpc_sync("alone", echo(), {1}, {.timeout = -1s}); },
                throws_error(ErrorKind::kInvalidArgument, "negative"));
    EXPECT_THAT([] { remote("alone", echo(), {1}).to_here(-1s); },
                throws_error(ErrorKind::kInvalidArgument, "negative"));
    shutdown();
  }
}

TEST_F(ProcessTest, BadOptionsAreNamedAndDoNotSpoilTheNextTry) {
  const auto expect_refusal = [&](const std::string& text, const auto& spoil) {
    Options options = options_;
    spoil(options);
    EXPECT_THAT([&] { init_rpc("alone", options); },
                throws_error(ErrorKind::kInvalidArgument, text));
  };
  const ScopedVariable rank("RANK", std::nullopt);
  const ScopedVariable world_size("WORLD_SIZE", "2x");
  expect_refusal("RANK is not set", [](Options& options) { options.rank.reset(); });
  expect_refusal("WORLD_SIZE is '2x'", [](Options& options) { options.world_size.reset(); });
  expect_refusal("num_worker_threads", [](Options& options) { options.num_worker_threads = 0; });
  expect_refusal("'nobody'", [](Options& options) { options.device_maps["nobody"] = {}; });
  expect_refusal("one to one", [](Options& options) {
    options.device_maps["alone"] = {{Device::cuda(0), Device::cpu()},
                                    {Device::cuda(1), Device::cpu()}};
  });
  EXPECT_THAT([&] { init_rpc("", options_); }, throws_error(ErrorKind::kInvalidArgument, "name"));
  init_rpc("alone", options_);
  EXPECT_EQ(rpc_sync(0, echo(), {1}).as_int(), 1);
}

TEST_F(ProcessTest, ScriptIsCompiledInAChildThatShutdownEnds) {
  init_rpc("alone", options_);
  const Script script = new_script();
  expect_stage(script, 0);
  ASSERT_TRUE(script.wait_until_compiled(kPatience));
  expect_stage(script, 2);
  EXPECT_EQ(children().size(), 1);
  shutdown();
  EXPECT_TRUE(eventually([] { return children().empty(); }));
}

TEST_F(ProcessTest, DeadCompileWorkerIsReplaced) {
  init_rpc("alone", options_);
  for (int i = 0; i < 2; ++i) {
    const Script script = new_script();
    expect_stage(script, 0);
    ASSERT_TRUE(script.wait_until_compiled(kPatience));
    expect_stage(script, 2);
    ASSERT_EQ(children().size(), 1);
    const pid_t child = children()[0];
    kill(child, SIGKILL);
    siginfo_t ignored;
    waitid(P_PID, child, &ignored, WEXITED | WNOWAIT);
  }
}

TEST_F(ProcessTest, ForkedChildIsToldWhyItCannotCallAndDisturbsNothing) {
  init_rpc("alone", options_);
  std::optional<RRef> kept = remote("alone", echo(), {1});
  EXPECT_EQ(kept->to_here().as_int(), 1);
  const std::shared_ptr<Worker> worker = current_worker();
  EXPECT_TRUE(passes_in_child([&] {
    const auto is_refused = throws_error(ErrorKind::kInvalidArgument, "forked");
    EXPECT_THAT([] { rpc_sync("alone", echo(), {1}); }, is_refused);
    EXPECT_THAT([&] { worker->rpc_sync("alone", echo(), {1}); }, is_refused);
    EXPECT_THAT([&] { kept->to_here(); }, is_refused);
    kept.reset();
    worker->shutdown();
    shutdown();
  }));
  EXPECT_EQ(rpc_sync("alone", echo(), {2}).as_int(), 2);
  EXPECT_EQ(kept->to_here().as_int(), 1);
}

}  // namespace
}  // namespace farcall::test

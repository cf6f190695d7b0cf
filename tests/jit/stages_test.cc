// How a script function moves from the interpreter to a kernel.

#include <atomic>
#include <latch>
#include <thread>

#include "farcall/jit/codegen/compile_job.h"
#include "tests/jit/helpers.h"

namespace farcall::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

class Stages : public testing::Test {
 protected:
  // The stage that answered, once the answer has proved right.
  int call(DType dtype = DType::kFloat32) {
    EXPECT_TRUE(
        same_value(tensor_of({3, 5}, dtype), f->call({tensor_of({1, 2}, dtype)}, {}).wait()));
    return f->stats().stage;
  }

  // Calls, lets `answer` settle the job, and expects one warning and the interpreter from then on.
  void expect_skipped(const std::string& reason, const std::function<void()>& answer) {
    testing::internal::CaptureStderr();
    call();
    answer();
    EXPECT_TRUE(f->wait_until_compiled(patience()));
    EXPECT_EQ(call(), 0);
    EXPECT_TRUE(f->wait_until_compiled(patience()));
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(occurrences(log, reason), 1) << log;
    EXPECT_THAT(log, HasSubstr(f->name()));
    EXPECT_EQ(f->stats().compile_jobs, 1);
    EXPECT_EQ(f->stats().failed_jobs, 1);
  }

  SteeredCompiler& compiler = SteeredCompiler::install();
  const std::shared_ptr<ScriptFunction> f = fresh_script("(x): return x * 2 + 1");
};

TEST_F(Stages, TheInterpreterAnswersUntilTheKernelArrives) {
  EXPECT_EQ(call(), 0);
  const auto job = compiler.take();
  EXPECT_EQ(call(), 0);
  EXPECT_FALSE(f->wait_until_compiled(Clock::now()));

  job.compile();
  ASSERT_TRUE(f->wait_until_compiled(patience()));

  EXPECT_EQ(call(), 1);
  EXPECT_THAT(f->stats().calls_by_stage, ElementsAre(2, 1, 0));
  EXPECT_EQ(f->stats().compile_jobs, 1);
  EXPECT_EQ(f->stats().failed_jobs, 0);
}

TEST_F(Stages, CallsDoNotWaitForACompilerThatBlocks) {
  const auto gate = std::make_shared<std::latch>(1);
  compiler.on_compile = [gate] { gate->wait(); };
  EXPECT_EQ(call(), 0);
  EXPECT_EQ(call(), 0);
  gate->count_down();
  compiler.take().compile();
  ASSERT_TRUE(f->wait_until_compiled(patience()));
  EXPECT_EQ(call(), 1);
}

TEST_F(Stages, ConcurrentCallersCauseOneJobAndSeeNoStepDown) {
  std::atomic<bool> stop = false;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (; !stop; std::this_thread::yield()) call();
      for (int i = 0; i < 100; ++i) call();
    });
  }
  compiler.take().compile();
  EXPECT_TRUE(f->wait_until_compiled(patience()));
  const uint64_t interpreted = f->stats().calls_by_stage[0];
  stop = true;
  for (std::thread& caller : callers) caller.join();

  // Each caller may have been inside the interpreter at the swap.
  EXPECT_LE(f->stats().calls_by_stage[0], interpreted + callers.size());
  EXPECT_GE(f->stats().calls_by_stage[1], 400);
  EXPECT_EQ(f->stats().compile_jobs, 1);
}

TEST_F(Stages, APendingCompileKeepsNoArgumentAlive) {
  float element = 1;
  bool released = false;
  f->call({Tensor::wrap(&element, {1}, {1}, DType::kFloat32, {}, [&] { released = true; })}, {})
      .wait();
  const auto pending = compiler.take();
  EXPECT_EQ(f->stats().compile_jobs, 1);
  EXPECT_TRUE(released);
}

TEST_F(Stages, AFailedJobIsReportedOnceAndSkipped) {
  expect_skipped("the worker died", [&] {
    compiler.take().answer.set_error({ErrorKind::kPeerLost, "the worker died"});
  });
}

TEST_F(Stages, ACompilerThatThrowsIsReportedOnceAndSkipped) {
  compiler.on_compile = [] { throw std::runtime_error("no worker could start"); };
  expect_skipped("no worker could start", [] {});
}

TEST_F(Stages, ADamagedAnswerIsNeverLoaded) {
  expect_skipped("damaged", [&] {
    const auto job = compiler.take();
    job.answer.set_value(Bytes{run_compile_job(job.bytes).data.substr(0, 5000)});
  });
}

TEST_F(Stages, AnAnswerThatIsNoLibraryIsSkipped) {
  expect_skipped("loading a kernel", [&] {
    const auto job = compiler.take();
    job.answer.set_value(seal_answer(job.bytes, "not a library"));
  });
}

TEST_F(Stages, AKernelThatDisagreesWithTheInterpreterNeverServes) {
  expect_skipped("disagrees with the interpreter", [&] {
    const auto job = compiler.take();
    CompileJob altered = decode_job(job.bytes);
    for (Node& node : altered.kernels[0].body.nodes) {
      if (node.kind == Node::Kind::kConstant) node.constant = 2;
    }
    const Bytes wrong = encode_job(altered);
    job.answer.set_value(
        seal_answer(job.bytes, std::string(open_answer(wrong, run_compile_job(wrong)))));
  });
}

TEST_F(Stages, EachDtypeIsAVariantWithItsOwnStage) {
  call(DType::kInt32);
  compiler.take().compile();
  ASSERT_TRUE(f->wait_until_compiled(patience()));
  EXPECT_EQ(call(DType::kFloat64), 0);
  EXPECT_EQ(call(DType::kInt32), 1);
  EXPECT_EQ(f->stats().variants, 2);
}

TEST_F(Stages, PastEightVariantsItWarnsOnceAndInterprets) {
  const auto add = fresh_script("(x, y): return x + y");
  testing::internal::CaptureStderr();
  for (const DType dtype : kOperatorDTypes) {
    for (const Value& y : List{2, 2.0}) {
      EXPECT_THAT(elements(add->call({tensor_of({1}, dtype), y}, {}).wait()), ElementsAre(3));
    }
  }
  EXPECT_EQ(occurrences(testing::internal::GetCapturedStderr(), "interprets any others"), 1);
  EXPECT_EQ(add->stats().variants, 8);
  std::vector<SteeredCompiler::Job> jobs(8);
  for (auto& job : jobs) job = compiler.take();
  EXPECT_EQ(add->stats().compile_jobs, 8);
}

TEST_F(Stages, AFunctionWithoutTensorWorkAsksForNothing) {
  EXPECT_EQ(f->call({2}, {}).wait().as_int(), 5);
  EXPECT_TRUE(f->wait_until_compiled(Clock::now()));
  EXPECT_EQ(f->stats().compile_jobs, 0);
}

TEST_F(Stages, AForkedChildKeepsKernelsAndAsksAgainForPendingOnes) {
  call(DType::kInt32);
  compiler.take().compile();
  ASSERT_TRUE(f->wait_until_compiled(patience()));
  call();
  const auto parents_job = compiler.take();

  EXPECT_TRUE(passes_in_child([&] {
    SteeredCompiler& own = SteeredCompiler::install();
    EXPECT_EQ(call(DType::kInt32), 1);
    EXPECT_EQ(call(), 0);
    own.take().compile();
    EXPECT_TRUE(f->wait_until_compiled(patience()));
    EXPECT_EQ(call(), 1);
  }));
  EXPECT_TRUE(parents_job.answer.future().cancel());  // The child left it pending.
}

TEST_F(Stages, AProcessExitsWhileItsCompilerHangs) {
  EXPECT_TRUE(passes_in_child([&] {
    const auto entered = std::make_shared<std::latch>(1);
    SteeredCompiler::install().on_compile = [entered] {
      entered->count_down();
      std::latch(1).wait();
    };
    call();
    entered->wait();
  }));
}

}  // namespace
}  // namespace farcall::test

#pragma once

#include <gmock/gmock.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "farcall/jit/codegen/compiler.h"
#include "farcall/jit/script_function.h"
#include "tests/support/throws_error.h"

namespace farcall::test {

using namespace detail::jit;

inline constexpr std::array kOperatorDTypes{DType::kBool,    DType::kInt32,    DType::kInt64,
                                            DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                            DType::kFloat64};
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Far enough off that only a hang reaches it.
inline Deadline patience() { return Clock::now() + std::chrono::minutes(2); }

// With no sizes, it has one dimension.
Tensor tensor_of(const std::vector<double>& values, DType dtype = DType::kFloat32);
Tensor tensor_of(const std::vector<double>& values, const Dims& sizes,
                 DType dtype = DType::kFloat32);

// Shares the memory of `base`, from `offset` elements on.
Tensor view_of(const Tensor& base, const Dims& sizes, const Dims& strides, int64_t offset = 0);

// In row-major order.
std::vector<double> elements(const Value& tensor);

// The same kinds, dtypes and sizes, and elements within that relative tolerance. NaN equals NaN.
testing::AssertionResult same_value(const Value& expected, const Value& actual,
                                    double tolerance = 0);

Value run(std::string_view op, const List& args, const Dict& kwargs = {});

// Equal functions share their statistics, so this gives each a name of its own. `rest` is what
// follows the name: "(x): return x".
std::shared_ptr<ScriptFunction> fresh_script(const std::string& rest, const Dict& globals = {});

// Holds each job until the test answers it.
class SteeredCompiler : public Compiler {
 public:
  struct Job {
    Bytes bytes;
    Promise answer;

    void compile() const { answer.set_value(run_compile_job(bytes)); }
  };

  // A new one, which serves every script from now on.
  static SteeredCompiler& install();

  Future compile(Bytes job) override;

  // Waits for the oldest job that has not been taken.
  Job take();

  // Runs at the start of compile(). Set it before the first job.
  std::function<void()> on_compile;

 private:
  std::mutex mutex_;  // Guards jobs_.
  std::condition_variable arrived_;
  std::deque<Job> jobs_;
};

// Runs `body` in a forked child, and returns whether that exited with no failed expectation.
bool passes_in_child(const std::function<void()>& body);

}  // namespace farcall::test

#include "farcall/cuda/nvrtc.h"

#include <fmt/core.h>

#include <future>
#include <map>

#include "farcall/core/error.h"
#include "farcall/core/process.h"
#include "farcall/cuda/toolkit.h"
#include "farcall/cuda/toolkit_api.h"

namespace farcall::detail::cuda {
namespace {

constexpr size_t kMaxMessageBytes = 2000;
constexpr int kMaxAbandoned = 4;

std::pair<int, int> version_of(const NvrtcApi& api) {
  std::pair<int, int> version;
  api.version(&version.first, &version.second);
  return version;
}

NvrtcApi load(int cuda_version) {
  const ToolkitLibrary library("nvrtc", cuda_version);
  NvrtcApi api;
#define FARCALL_BIND(name, symbol, ...) library.bind(api.name, #symbol);
  FARCALL_NVRTC_FUNCTIONS(FARCALL_BIND)
#undef FARCALL_BIND
  // NVRTC asks the loader for this by name, and pip's folders are not in the loader's path.
  const auto [major, minor] = version_of(api);
  library.load_neighbour(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
  return api;
}

class Libraries {
 public:
  NvrtcApi for_version(int cuda_version) {
    const std::lock_guard lock(mutex_);
    if (!loaded_.contains(cuda_version)) loaded_.emplace(cuda_version, load(cuda_version));
    return loaded_.at(cuda_version);
  }

 private:
  std::mutex mutex_;  // Guards loaded_.
  std::map<int, NvrtcApi> loaded_;
};

// NVRTC cannot be interrupted, so a compile that runs out of time is left to its thread.
class Abandoned {
 public:
  void add(std::future<std::string> compile) {
    const std::lock_guard lock(mutex_);
    compiles_.push_back(std::move(compile));
  }

  int still_running() {
    const std::lock_guard lock(mutex_);
    std::erase_if(compiles_, [](const auto& compile) {
      return compile.wait_for(Duration::zero()) == std::future_status::ready;
    });
    return std::ssize(compiles_);
  }

 private:
  std::mutex mutex_;  // Guards compiles_.
  std::vector<std::future<std::string>> compiles_;
};

class Program {
 public:
  Program(const NvrtcApi& api, const std::string& source) : api_(api) {
    check(api_.create(&handle_, source.c_str(), "kernels.cu", 0, nullptr, nullptr));
  }
  ~Program() { api_.destroy(&handle_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  std::string compile(const std::vector<std::string>& options) const {
    std::vector<const char*> words;
    words.reserve(options.size());
    for (const std::string& option : options) words.push_back(option.c_str());
    check(api_.compile(handle_, std::ssize(words), words.data()));
    size_t size = 0;
    check(api_.code_size(handle_, &size));
    std::string code(size, '\0');
    check(api_.code(handle_, code.data()));
    return code;
  }

 private:
  void check(Status status) const {
    if (status == Status::kSuccess) return;
    size_t size = 0;
    if (handle_ != nullptr) api_.log_size(handle_, &size);
    std::string log(size, '\0');
    if (size != 0) api_.log(handle_, log.data());
    throw Error(ErrorKind::kFailed,
                fmt::format("NVRTC failed with status {}. A newer one may be needed for this "
                            "GPU.\n{:.{}}",
                            static_cast<int>(status), log.c_str(), kMaxMessageBytes));
  }

  const NvrtcApi api_;
  ProgramHandle handle_ = nullptr;
};

}  // namespace

std::string compile_with_nvrtc(std::string source, std::vector<std::string> options,
                               int cuda_version, Duration timeout) {
  const NvrtcApi api = per_process<Libraries>().for_version(cuda_version);
  if (per_process<Abandoned>().still_running() >= kMaxAbandoned) {
    throw Error(ErrorKind::kOverloaded,
                fmt::format("NVRTC is still busy with {} compiles that ran out of time. Restart "
                            "this process if that lasts.",
                            kMaxAbandoned));
  }
  // For its own cache it would initialise the driver, after which no forked child could use CUDA.
  if (version_of(api) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  const auto task = std::make_shared<std::packaged_task<std::string()>>(
      [api, source = std::move(source), options = std::move(options)] {
        return Program(api, source).compile(options);
      });
  std::future<std::string> code = task->get_future();
  start_thread("farcall-nvrtc", [task] { (*task)(); });
  const Deadline deadline = deadline_after(timeout);
  if (deadline == kNever || code.wait_until(deadline) == std::future_status::ready) {
    return code.get();
  }
  per_process<Abandoned>().add(std::move(code));
  throw Error(ErrorKind::kTimeout,
              fmt::format("NVRTC took over {} s, and was abandoned", seconds(timeout)));
}

}  // namespace farcall::detail::cuda

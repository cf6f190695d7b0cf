#pragma once

#include <optional>
#include <string>

#include "farcall/core/fd.h"
#include "farcall/core/time.h"
#include "farcall/core/value.h"

namespace farcall::detail::jit {

// A job, which must outlive it, with its fingerprint. Making one generates the job's source, and
// throws if the job is malformed.
struct CacheKey {
  explicit CacheKey(const Bytes& job);

  const Bytes& job;
  const std::string name;
};

// The answers to compile jobs, on disk. Any number of threads and processes may share a folder.
//
// Nothing here throws: a folder that is missing, full or read-only, or an entry that is damaged, is
// a miss. So is whatever another user could have written, since an answer is code.
class KernelCache {
 public:
  static constexpr size_t kDefaultMaxBytes = size_t{256} << 20;

  explicit KernelCache(std::string folder, size_t max_bytes = kDefaultMaxBytes)
      : folder_(std::move(folder)), max_bytes_(max_bytes) {}

  // Under FARCALL_CACHE_DIR, or else the user's cache folder. It reads the environment, which only
  // the program's own threads can do safely.
  static KernelCache of_this_user();

  std::optional<Bytes> find(const CacheKey& key) const;

  // Makes room by dropping the entries that were used least recently.
  void keep(const CacheKey& key, const Bytes& answer) const;

  void forget(const CacheKey& key) const;

  // Waits until nobody else is compiling that job for this folder, or until `deadline`, and keeps
  // them waiting while the result lives.
  Fd lock(const CacheKey& key, Deadline deadline) const;

 private:
  Fd open_folder() const;
  void evict(const Fd& folder) const;

  std::string folder_;
  size_t max_bytes_;
};

}  // namespace farcall::detail::jit

// Serves an embedding table, with no Python in the process. embedding_client.py starts it and
// trains the table:
//
//   python examples/embedding_client.py build/dev/bin/farcall-embedding-server

#include <farcall/runtime/runtime.h>

#include <algorithm>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <vector>

namespace {

using farcall::Error;
using farcall::ErrorKind;
using farcall::Tensor;

// Rows of floats, all zero at first. Usable from any thread, since handlers run on several.
class Table {
 public:
  Table(int64_t rows, int64_t width) : rows_(rows), width_(width), values_(rows * width) {}

  // One row for each of `ids`.
  Tensor lookup(const Tensor& ids) const {
    const std::vector<int64_t> rows = checked(ids);
    Tensor found = Tensor::empty({std::ssize(rows), width_}, farcall::DType::kFloat32);
    float* next = found.data<float>();
    const std::shared_lock lock(mutex_);
    for (const int64_t row : rows) next = std::copy_n(&values_[row * width_], width_, next);
    return found;
  }

  // A step of SGD on the rows of `ids`. An id may occur several times.
  void descend(const Tensor& ids, const Tensor& gradients, float rate) {
    const std::vector<int64_t> rows = checked(ids);
    if (gradients.sizes() != farcall::Dims{std::ssize(rows), width_}) {
      throw Error(ErrorKind::kInvalidArgument,
                  "give a gradient of " + std::to_string(width_) + " floats for each id");
    }
    const std::vector<float> slopes = gradients.to_vector<float>();
    auto next = slopes.begin();
    const std::unique_lock lock(mutex_);
    for (const int64_t row : rows) {
      for (int64_t i = 0; i < width_; ++i) values_[row * width_ + i] -= rate * *next++;
    }
  }

 private:
  // What a handler throws fails that call, and the server goes on.
  std::vector<int64_t> checked(const Tensor& ids) const {
    std::vector<int64_t> rows = ids.to_vector<int64_t>();
    for (const int64_t row : rows) {
      if (row < 0 || row >= rows_) {
        throw Error(ErrorKind::kInvalidArgument, "there is no row " + std::to_string(row));
      }
    }
    return rows;
  }

  const int64_t rows_;
  const int64_t width_;
  mutable std::shared_mutex mutex_;  // Guards values_.
  std::vector<float> values_;
};

}  // namespace

int main() {
  Table table(/*rows=*/1000, /*width=*/16);
  farcall::define_builtin("lookup", [&](const Tensor& ids) { return table.lookup(ids); });
  farcall::define_builtin("descend", [&](const Tensor& ids, const Tensor& gradients, float rate) {
    table.descend(ids, gradients, rate);
  });
  farcall::init_rpc("embeddings");
  farcall::shutdown();  // Serves until the clients are done too.
}

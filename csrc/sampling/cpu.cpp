// Balanced sampling on the CPU. A thread owns an image. One pass keeps the best keys of each kind so far, and soon few
// keys reach that floor.
#include "common/cpu.h"

#include <vector>

#include "sampling/sampling.h"

namespace fastdet::sampling {
namespace {

// The `most` highest of the ranks that it is offered.
class Best {
 public:
  explicit Best(int most) : most_(most) {}

  void offer(Rank<float> rank) {
    if (rank <= floor_) return;
    ranks_.push_back(rank);
    if (ranks_.size() > 2 * most_) trim(most_);
  }

  const std::vector<Rank<float>>& trim(size_t size) {
    if (ranks_.size() <= size) return ranks_;
    std::nth_element(ranks_.begin(), ranks_.begin() + size, ranks_.end(), std::greater<>());
    floor_ = ranks_[size];
    ranks_.resize(size);
    return ranks_;
  }

 private:
  size_t most_;
  Rank<float> floor_ = 0;
  std::vector<Rank<float>> ranks_;
};

void sample(const Params& params, int64_t image) {
  const int64_t* matches = params.matches + image * params.prior_count;
  const float* keys = params.keys + image * params.prior_count;
  Best positives(params.max_positives), backgrounds(params.count);
  for (int prior = 0; prior < params.prior_count; ++prior) {
    if (matches[prior] == kBackground) backgrounds.offer(make_rank(keys[prior], prior));
    if (matches[prior] >= 0) positives.offer(make_rank(keys[prior], prior));
  }
  int64_t *first = params.rows + image * params.count, *end = first;
  for (const auto rank : positives.trim(params.max_positives)) *end++ = index_of(rank);
  for (const auto rank : backgrounds.trim(params.count - (end - first))) *end++ = index_of(rank);
  std::sort(first, end);
  std::fill(end, first + params.count, -1);
}

}  // namespace

void run(const Params& params, Context&) {
  parallel_tasks(params.images, thread_count(), [&](int64_t image, int) { sample(params, image); });
}

}  // namespace fastdet::sampling

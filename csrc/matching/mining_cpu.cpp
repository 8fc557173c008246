// Hard negative mining on the CPU, by counting in place of sorting: one pass fills a histogram, and a second marks the
// losses above the bin in which the selection ends. Only that bin's losses are compared with each other. A thread owns
// an image.
#include <vector>

#include "common/cpu.h"
#include "matching/matching.h"

namespace fastdet::matching {
namespace {

template <class S>
void mine(const MiningParams& params, int64_t image) {
  const int count = params.prior_count;
  const S* __restrict losses = static_cast<const S*>(params.losses) + image * count;
  const int64_t* __restrict matches = params.matches + image * count;
  bool* __restrict mask = params.mask + image * count;

  // Here the bins are numbered from 1, and 0 holds the priors that are not background.
  std::vector<uint16_t> storage(count);
  uint16_t* __restrict bins = storage.data();
  int positives = 0;
  for (int i = 0; i < count; ++i) {
    bins[i] = (bin_of(losses[i]) + 1) * (matches[i] == kBackground);
    positives += matches[i] >= 0;
  }
  int sizes[kBins + 1] = {};
  for (int i = 0; i < count; ++i) ++sizes[bins[i]];

  int wanted = negatives_wanted(params, positives, count - sizes[0]), last = kBins;
  while (wanted > sizes[last]) wanted -= sizes[last--];
  for (int i = 0; i < count; ++i) mask[i] = bins[i] > last;
  if (wanted == 0) return;

  std::vector<Rank<S>> ranks;
  ranks.reserve(sizes[last]);
  for (int i = 0; i < count; i += simd::lanes<uint16_t>) {
    const auto in_last = simd::load(bins + i, count - i) == static_cast<uint16_t>(last);
    if (!simd::bits((simd::Vec<int32_t>)in_last != 0)) continue;
    for (int j = i; j < std::min(i + simd::lanes<uint16_t>, count); ++j) {
      if (bins[j] == last) ranks.push_back(make_rank(losses[j], j));
    }
  }
  std::nth_element(ranks.begin(), ranks.begin() + wanted, ranks.end(), std::greater<>());
  for (int i = 0; i < wanted; ++i) mask[index_of(ranks[i])] = true;
}

}  // namespace

void run(const MiningParams& params, Context&) {
  constexpr int kPriorsPerThread = 1 << 15;
  dispatch_math(params.dtype, [&]<class S>(S) {
    parallel_for(params.images, ceil_div(kPriorsPerThread, params.prior_count), [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) mine<S>(params, image);
    });
  });
}

}  // namespace fastdet::matching

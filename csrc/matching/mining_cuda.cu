// Hard negative mining on the GPU, by radix select in place of sorting. In the first two launches a thread owns eight
// losses. The first fills each image's histogram. The second marks the losses above the bin in which the selection
// ends, and lists those in that bin. In the third, a block for each image chooses among the listed losses. The counts
// are integers and the choice goes by unique ranks, so the order of the atomics does not change the result.
#include "common/select.h"
#include "matching/matching.h"

namespace fastdet::matching {
namespace {

constexpr int kThreads = kCutThreads;
constexpr int kPriorsPerThread = 8;
constexpr int kPriorsPerBlock = kThreads * kPriorsPerThread;

// One image's, all zero at the start.
struct alignas(16) Tally {
  int sizes[kBins];
  int positives, backgrounds;
  int listed, wanted;  // how many losses the last bin holds, and how many of them count
};

// This block's part of an image. All its loads are issued before any is used.
template <class S>
struct Part {
  int64_t image;
  int first;
  S losses[kPriorsPerThread];
  int64_t matches[kPriorsPerThread];

  __device__ explicit Part(const MiningParams& params) {
    const unsigned blocks_per_image = ceil_div(params.prior_count, kPriorsPerBlock);
    image = blockIdx.x / blocks_per_image;
    first = blockIdx.x % blocks_per_image * kPriorsPerBlock;
#pragma unroll
    for (int i = 0; i < kPriorsPerThread; ++i) {
      const int64_t at = image * params.prior_count + prior(i);
      losses[i] = prior(i) < params.prior_count ? static_cast<const S*>(params.losses)[at] : 0;
      matches[i] = prior(i) < params.prior_count ? params.matches[at] : kIgnored;
    }
  }

  __device__ int prior(int i) const { return first + i * kThreads + threadIdx.x; }
};

struct CountShared {
  int sizes[kBins];
};

template <class S>
__global__ void __launch_bounds__(kThreads) count_kernel(MiningParams params, Tally* tallies) {
  auto& shared = shared_memory<CountShared>();
  const Part<S> part(params);
  Tally& tally = tallies[part.image];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) shared.sizes[bin] = 0;
  __syncthreads();
  int positives = 0, backgrounds = 0;
#pragma unroll
  for (int i = 0; i < kPriorsPerThread; ++i) {
    positives += part.matches[i] >= 0;
    backgrounds += part.matches[i] == kBackground;
    if (part.matches[i] == kBackground) atomicAdd(&shared.sizes[bin_of(part.losses[i])], 1);
  }
  positives = warp_sum(positives), backgrounds = warp_sum(backgrounds);
  if (lane_index() == 0) atomicAdd(&tally.positives, positives), atomicAdd(&tally.backgrounds, backgrounds);
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (shared.sizes[bin]) atomicAdd(&tally.sizes[bin], shared.sizes[bin]);
  }
}

// Simulated, mark_kernel takes 9k cycles with this copy of the histogram, and 23k searching it in global memory.
struct MarkShared {
  alignas(16) int sizes[kBins];
  CutShared cut;
};

template <class S>
__global__ void __launch_bounds__(kThreads) mark_kernel(MiningParams params, Tally* tallies, Rank<S>* lists) {
  const Part<S> part(params);
  Tally& tally = tallies[part.image];
  const int wanted = negatives_wanted(params, tally.positives, tally.backgrounds);
  auto& shared = shared_memory<MarkShared>();
#pragma unroll
  for (int step = 0; step < kBins / (4 * kThreads); ++step) {
    const int bin = 4 * (step * kThreads + threadIdx.x);
    store_pack(shared.sizes + bin, load_pack<4>(tally.sizes + bin));
  }
  __syncthreads();
  const Cut cut = wanted ? find_cut<kBins>(shared.sizes, wanted, shared.cut) : Cut{kBins};
  if (part.prior(0) == 0) tally.wanted = cut.wanted;
  const int64_t row = part.image * params.prior_count;
#pragma unroll
  for (int i = 0; i < kPriorsPerThread; ++i) {
    const int bin = part.matches[i] == kBackground ? bin_of(part.losses[i]) : -1;
    if (part.prior(i) < params.prior_count) params.mask[row + part.prior(i)] = bin > cut.bin;
    if (bin == cut.bin) lists[row + atomicAdd(&tally.listed, 1)] = make_rank(part.losses[i], part.prior(i));
  }
}

template <class S>
__global__ void __launch_bounds__(kSelectThreads)
    choose_kernel(MiningParams params, const Tally* tallies, const Rank<S>* lists) {
  const int listed = tallies[blockIdx.x].listed, wanted = tallies[blockIdx.x].wanted;
  const int64_t row = int64_t{blockIdx.x} * params.prior_count;
  const Rank<S> floor = floor_of_best(lists + row, listed, wanted, shared_memory<SelectShared>());
  for (int i = threadIdx.x; i < listed; i += kSelectThreads) {
    if (const Rank<S> rank = lists[row + i]; rank >= floor) params.mask[row + index_of(rank)] = true;
  }
}

template <class S>
void mine(const MiningParams& params, Context& context) {
  auto* tallies = context.scratch<Tally>(params.images);
  auto* lists = context.scratch<Rank<S>>(params.images * params.prior_count);
  const unsigned blocks = blocks_for(params.images * ceil_div(params.prior_count, kPriorsPerBlock), 1);
  fill_bytes(context, tallies, 0, params.images * sizeof(Tally));
  launch(context, count_kernel<S>, blocks, kThreads, sizeof(CountShared), params, tallies);
  launch(context, mark_kernel<S>, blocks, kThreads, sizeof(MarkShared), params, tallies, lists);
  launch(context, choose_kernel<S>, blocks_for(params.images, 1), kSelectThreads, sizeof(SelectShared), params, tallies,
         lists);
}

}  // namespace

void run(const MiningParams& params, Context& context) {
  dispatch_math(params.dtype, [&]<class S>(S) { mine<S>(params, context); });
}

}  // namespace fastdet::matching

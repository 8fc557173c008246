// Balanced sampling on the GPU, in one launch. A block owns one image. Radix select finds the lowest key that is taken
// among the positives, and among the background. Each warp then counts what is taken in its own range of the priors,
// and writes it after what the warps before it took. Ranks are unique and the rows come out in order, so the same keys
// always give the same result.
#include "common/select.h"
#include "sampling/sampling.h"

namespace fastdet::sampling {
namespace {

using R = Rank<float>;

struct Shared {
  SelectShared select;
  int positives[kSelectWarps], backgrounds[kSelectWarps], taken[kSelectWarps];
};

__device__ __forceinline__ int sum_of_first(const int* by_warp, int warps) {
  int total = 0;
  for (int warp = 0; warp < warps; ++warp) total += by_warp[warp];
  return total;
}

__device__ __forceinline__ void record(int* by_warp, int own) {
  own = warp_sum(own);
  if (lane_index() == 0) by_warp[warp_index()] = own;
}

// `lists` is [images, 2, prior_count]: the ranks of the positives and of the background, with 0 for any other prior.
__global__ void __launch_bounds__(kSelectThreads) sample_kernel(Params params, R* lists) {
  auto& shared = shared_memory<Shared>();
  const int size = params.prior_count;
  const int64_t start = int64_t{blockIdx.x} * size;
  R *positive = lists + 2 * start, *background = positive + size;
  int positives = 0, backgrounds = 0;
  for (int prior = threadIdx.x; prior < size; prior += kSelectThreads) {
    const int64_t match = params.matches[start + prior];
    const R rank = make_rank(params.keys[start + prior], prior);
    positive[prior] = match >= 0 ? rank : 0, background[prior] = match == kBackground ? rank : 0;
    positives += match >= 0, backgrounds += match == kBackground;
  }
  record(shared.positives, positives), record(shared.backgrounds, backgrounds);
  __syncthreads();
  positives = min(sum_of_first(shared.positives, kSelectWarps), params.max_positives);
  backgrounds = min(sum_of_first(shared.backgrounds, kSelectWarps), params.count - positives);
  const R positive_floor = max(floor_of_best(positive, size, positives, shared.select), R{1});
  const R background_floor = max(floor_of_best(background, size, backgrounds, shared.select), R{1});

  const int stretch = ceil_div(size, kSelectWarps), begin = warp_index() * stretch, end = min(begin + stretch, size);
  const auto is_taken = [&](int prior) {
    return prior < end &&
           ((positives && positive[prior] >= positive_floor) || (backgrounds && background[prior] >= background_floor));
  };
  int taken = 0;
  for (int prior = begin + lane_index(); prior < end; prior += kWarpSize) taken += is_taken(prior);
  record(shared.taken, taken);
  __syncthreads();
  int64_t* rows = params.rows + int64_t{blockIdx.x} * params.count;
  for (int first = begin, place = sum_of_first(shared.taken, warp_index()); first < end; first += kWarpSize) {
    const unsigned lanes = __ballot_sync(kFullWarp, is_taken(first + lane_index()));
    if (lanes >> lane_index() & 1) rows[place + __popc(lanes & ((1u << lane_index()) - 1))] = first + lane_index();
    place += __popc(lanes);
  }
  for (int place = positives + backgrounds + threadIdx.x; place < params.count; place += kSelectThreads) {
    rows[place] = -1;
  }
}

}  // namespace

void run(const Params& params, Context& context) {
  R* lists = context.scratch<R>(2 * params.images * params.prior_count);
  launch(context, sample_kernel, blocks_for(params.images, 1), kSelectThreads, sizeof(Shared), params, lists);
}

}  // namespace fastdet::sampling

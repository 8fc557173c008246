// A small correct kernel, and the same kernel with one bug planted. test_planted_bugs.py lists the bugs in this order.
#include "common/binding.h"
#include "common/cuda.h"

namespace fastdet {
namespace {

enum Bug {
  kNone,
  kMissingBarrier,
  kUnwrittenOutput,
  kUnwrittenShared,
  kStorePastOutput,
  kStoreBeforeOutput,
  kStorePastShared,
  kMisalignedLoad,
  kBarrierSkipped,
  kTwoBarriers,
  kShuffleSkipped,
  kPartialMask,
  kEmptyGrid,
  kLargeGrid,
  kLargeBlock,
  kLargeShared,
};

constexpr int kThreads = 64, kPerBlock = 4 * kThreads;

struct Shared {
  float sums[kThreads / kWarpSize];
};

// Adds to each value the sum of its block's 256.
__global__ void add_block_sum(const float* input, float* output, int bug) {
  Shared& shared = shared_memory<Shared>();
  const int thread = threadIdx.x, at = blockIdx.x * kPerBlock + 4 * thread;
  const bool odd_one = blockIdx.x == 0 && thread == 5, last = blockIdx.x == gridDim.x - 1 && thread == kThreads - 1;
  Pack<float, 4> pack = load_pack<4>(input + at + (bug == kMisalignedLoad && odd_one));
  float sum = pack[0] + pack[1] + pack[2] + pack[3];
  if (bug == kPartialMask) sum = __shfl_xor_sync(0xffff, sum, 1);
  if (bug != kShuffleSkipped || !odd_one) sum = warp_sum(sum);
  if (thread % kWarpSize == 0 && (bug != kUnwrittenShared || thread == 0)) shared.sums[thread / kWarpSize] = sum;
  if (bug == kStorePastShared) reinterpret_cast<float*>(&shared + 1)[0] = 0;
  if (bug == kTwoBarriers && odd_one) {
    __syncthreads();
  } else if (bug != kMissingBarrier && (bug != kBarrierSkipped || !odd_one)) {
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) pack[i] += shared.sums[0] + shared.sums[1];
  if (bug != kUnwrittenOutput || !odd_one) store_pack(output + at, pack);
  if (bug == kStorePastOutput && last) output[at + 4] = 0;
  if (bug == kStoreBeforeOutput && odd_one) output[-1] = 0;
}

Tensor planted(Tensor input, int64_t bug) {
  Call call("planted", input);
  Tensor output = call.empty(sizes_of(input), Dtype::Float);
  const dim3 grid(bug == kEmptyGrid ? 0 : input.numel() / kPerBlock, bug == kLargeGrid ? 65536 : 1);
  launch(call, add_block_sum, grid, bug == kLargeBlock ? 1025 : kThreads,
         bug == kLargeShared ? 49 << 10 : sizeof(Shared), input.const_data_ptr<float>(),
         output.mutable_data_ptr<float>(), static_cast<int>(bug));
  return output;
}

FASTDET_OP(planted);

}  // namespace
}  // namespace fastdet

// The sum of a loss over a grid, in two launches. Each block of the loss's kernel reduces its threads' values with
// `block_sum`, and then one block adds the blocks' sums in double. There are no atomics, so the order is always the
// same.
#pragma once

#include "common/cuda.h"

namespace fastdet {

inline constexpr int kSumThreads = 256;

struct SumShared {
  double by_warp[kSumThreads / kWarpSize];
};

// Thread 0 gets the sum over a block of kSumThreads.
template <class T>
__device__ __forceinline__ T block_sum(T value) {
  auto& shared = shared_memory<SumShared>();
  value = warp_sum(value);
  if (threadIdx.x % kWarpSize == 0) shared.by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  double total = 0;
  if (threadIdx.x == 0) {
    for (const double part : shared.by_warp) total += part;
  }
  return total;
}

template <class T>
static __global__ void __launch_bounds__(kSumThreads)
    total_kernel(const T* __restrict__ sums, int64_t count, double factor, T* total) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += kSumThreads) sum += sums[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *total = sum * factor;
}

// Writes `factor` times the sum of the blocks' `sums`.
template <class T>
static void add_up(Context& context, const T* sums, int64_t count, double factor, T* total) {
  launch(context, total_kernel<T>, 1, kSumThreads, sizeof(SumShared), sums, count, factor, total);
}

}  // namespace fastdet

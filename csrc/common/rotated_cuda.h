// What the CUDA kernels for rotated boxes share. An overlap costs hundreds of instructions and few pairs need one, so
// each thread first tests 32 pairs' upright bounds. The pairs that pass go into a queue that the block's threads divide
// evenly.
#pragma once

#include "common/cuda.h"
#include "common/rotated_box.h"

namespace fastdet::rotated {

inline constexpr int kThreads = 128;

template <class T>
__device__ __forceinline__ RotatedBox<T> box_at(const void* boxes, int64_t row) {
  return static_cast<const RotatedBox<T>*>(boxes)[row];
}

template <class T>
__device__ __forceinline__ Box<float> in_fp32(const Box<T>& box) {
  return {float(box.x1), float(box.y1), float(box.x2), float(box.y2)};
}

struct PairQueue {
  int size;
  unsigned short pairs[kThreads * kWarpSize];
};

// Some thread of the block calls `visit(thread, bit)` for each bit of each thread's `bits`. The whole block calls this,
// and waits both before the first visit and after the last.
template <class Visit>
__device__ __forceinline__ void for_each_pair(unsigned bits, PairQueue& queue, const Visit& visit) {
  if (threadIdx.x == 0) queue.size = 0;
  if (!__syncthreads_or(bits != 0)) return;
  for (int at = bits ? atomicAdd(&queue.size, __popc(bits)) : 0; bits; bits &= bits - 1) {
    queue.pairs[at++] = threadIdx.x * kWarpSize + __ffs(bits) - 1;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < queue.size; i += kThreads)
    visit(queue.pairs[i] / kWarpSize, queue.pairs[i] % kWarpSize);
  __syncthreads();
}

// The lowest `count` bits, for any count.
__device__ __forceinline__ unsigned lowest_bits(int64_t count) {
  return count >= kWarpSize ? kFullWarp : count > 0 ? (1u << count) - 1 : 0;
}

}  // namespace fastdet::rotated

// A thread for each pair, with 16-byte loads and stores. Bound by bandwidth, and at training's sizes by the launch.
#include "common/cuda.h"

#include "ciou/ciou.h"

namespace fastdet::ciou {
namespace {

constexpr int kThreads = 256;

struct SumShared {
  double by_warp[kThreads / kWarpSize];
};

// Thread 0 gets the block's sum, always formed in the same order.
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

__device__ __forceinline__ int64_t pair_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class T>
__device__ __forceinline__ Terms<T, T> terms_of(const Pairs& pairs, int64_t i) {
  const Box<T> first = static_cast<const Box<T>*>(pairs.boxes1)[i],
               second = static_cast<const Box<T>*>(pairs.boxes2)[i];
  return {first, second, static_cast<T>(pairs.eps), [](T y, T x) { return std::atan2(y, x); }};
}

template <class T>
__device__ __forceinline__ T weight_of(const Pairs& pairs, int64_t i) {
  return pairs.weight ? static_cast<const T*>(pairs.weight)[i] : 1;
}

// Writes each pair's loss, or each block's sum.
template <class T>
__global__ void __launch_bounds__(kThreads) forward_kernel(Pairs pairs, bool reduce, T* __restrict__ losses) {
  const int64_t i = pair_index();
  const T loss = i < pairs.count ? terms_of<T>(pairs, i).loss(weight_of<T>(pairs, i)) : 0;
  if (reduce) {
    const T sum = block_sum(loss);
    if (threadIdx.x == 0) losses[blockIdx.x] = sum;
  } else if (i < pairs.count) {
    losses[i] = loss;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    total_kernel(const T* __restrict__ sums, int64_t count, double factor, T* total) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) sum += sums[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *total = sum * factor;
}

template <class T>
__global__ void __launch_bounds__(kThreads) backward_kernel(BackwardParams params, T factor) {
  const int64_t i = pair_index();
  if (i >= params.pairs.count) return;
  const T weight = weight_of<T>(params.pairs, i);
  const T grad = static_cast<const T*>(params.grad)[params.grad_per_pair ? i : 0] * factor;
  const Terms<T, T> terms = terms_of<T>(params.pairs, i);
  if (params.grad1) static_cast<Box<T>*>(params.grad1)[i] = terms.gradient1(weight, grad);
  if (params.grad2) static_cast<Box<T>*>(params.grad2)[i] = terms.gradient2(weight, grad);
}

}  // namespace

void run(const ForwardParams& params, Context& context) {
  dispatch_math(params.pairs.dtype, [&]<class T>(T) {
    const unsigned blocks = blocks_for(params.pairs.count, kThreads);
    T* loss = static_cast<T*>(params.loss);
    T* first_output = params.reduce ? context.scratch<T>(blocks) : loss;
    if (blocks)
      launch(context, forward_kernel<T>, blocks, kThreads, sizeof(SumShared), params.pairs, params.reduce,
             first_output);
    if (params.reduce)
      launch(context, total_kernel<T>, 1, kThreads, sizeof(SumShared), first_output, blocks, params.pairs.factor, loss);
  });
}

void run(const BackwardParams& params, Context& context) {
  if (params.pairs.count == 0) return;
  dispatch_math(params.pairs.dtype, [&]<class T>(T) {
    launch(context, backward_kernel<T>, blocks_for(params.pairs.count, kThreads), kThreads, 0, params,
           static_cast<T>(params.pairs.factor));
  });
}

}  // namespace fastdet::ciou

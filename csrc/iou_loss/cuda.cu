// The IoU losses on the GPU. A thread owns one pair, with 16-byte loads and stores. To reduce the loss, each block
// writes its sum and a second launch adds those in a fixed order (common/sum_cuda.h), so the result is deterministic.
// Bound by bandwidth, and at training's sizes by the launch.
#include "common/cuda.h"

#include "common/sum_cuda.h"
#include "iou_loss/iou_loss.h"

namespace fastdet::iou_loss {
namespace {

constexpr int kThreads = kSumThreads;

__device__ __forceinline__ int64_t pair_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <Kind K, class T>
__device__ __forceinline__ Loss<K, T, T> loss_of(const Pairs& pairs, int64_t i) {
  const Box<T> first = static_cast<const Box<T>*>(pairs.boxes1)[i],
               second = static_cast<const Box<T>*>(pairs.boxes2)[i];
  return {first, second, static_cast<T>(pairs.eps), [](T y, T x) { return std::atan2(y, x); }};
}

template <class T>
__device__ __forceinline__ T weight_of(const Pairs& pairs, int64_t i) {
  return pairs.weight ? static_cast<const T*>(pairs.weight)[i] : 1;
}

// Writes each pair's loss, or each block's sum.
template <Kind K, class T>
__global__ void __launch_bounds__(kThreads) forward_kernel(Pairs pairs, bool reduce, T* __restrict__ losses) {
  const int64_t i = pair_index();
  const T loss = i < pairs.count ? loss_of<K, T>(pairs, i).value(weight_of<T>(pairs, i)) : 0;
  if (reduce) {
    const T sum = block_sum(loss);
    if (threadIdx.x == 0) losses[blockIdx.x] = sum;
  } else if (i < pairs.count) {
    losses[i] = loss;
  }
}

template <Kind K, class T>
__global__ void __launch_bounds__(kThreads) backward_kernel(BackwardParams params, T factor) {
  const int64_t i = pair_index();
  if (i >= params.pairs.count) return;
  const T weight = weight_of<T>(params.pairs, i);
  const T grad = static_cast<const T*>(params.grad)[params.grad_per_pair ? i : 0] * factor;
  const auto loss = loss_of<K, T>(params.pairs, i);
  if (params.grad1) static_cast<Box<T>*>(params.grad1)[i] = loss.gradient1(weight, grad);
  if (params.grad2) static_cast<Box<T>*>(params.grad2)[i] = loss.gradient2(weight, grad);
}

}  // namespace

void run(const ForwardParams& params, Context& context) {
  dispatch(params.pairs, [&]<class T, Kind K>(T, overlap::KindTag<K>) {
    const unsigned blocks = blocks_for(params.pairs.count, kThreads);
    T* loss = static_cast<T*>(params.loss);
    T* first_output = params.reduce ? context.scratch<T>(blocks) : loss;
    if (blocks)
      launch(context, forward_kernel<K, T>, blocks, kThreads, sizeof(SumShared), params.pairs, params.reduce,
             first_output);
    if (params.reduce) add_up(context, first_output, blocks, params.pairs.factor, loss);
  });
}

void run(const BackwardParams& params, Context& context) {
  if (params.pairs.count == 0) return;
  dispatch(params.pairs, [&]<class T, Kind K>(T, overlap::KindTag<K>) {
    launch(context, backward_kernel<K, T>, blocks_for(params.pairs.count, kThreads), kThreads, 0, params,
           static_cast<T>(params.pairs.factor));
  });
}

}  // namespace fastdet::iou_loss

// The backward of the sum of a dilated 3×3's taps, in one launch. A thread gathers N neighbouring channels of one
// pixel's nine taps. It only copies values, so the result is deterministic.
#include "common/cuda.h"
#include "dilated_chain/dilated_chain.h"

namespace fastdet::dilated_chain {
namespace {

constexpr int kThreads = 128;

template <class M, int N>
__global__ void __launch_bounds__(kThreads) taps_backward_kernel(const Taps p) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  if (index >= int64_t{p.pixels} * p.growth) return;
  const int pixel = index / p.growth, channel = index - int64_t{pixel} * p.growth;
  const int y = pixel / p.width % p.height, x = pixel % p.width;
  Pack<M, N> values[kTaps] = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const int reader = p.neighbour(pixel, y, x, kTaps - 1 - tap);
    if (reader >= 0) values[tap] = load_pack<N>(static_cast<const M*>(p.grown) + reader * p.grown_stride + channel);
  }
  M* target = static_cast<M*>(p.taps) + int64_t{pixel} * kTaps * p.growth + channel;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) store_pack(target + tap * p.growth, values[tap]);
}

}  // namespace

void run(const TapsBackward& p, Context& context) {
  dispatch_math(p.math, [&](auto zero) {
    using M = decltype(zero);
    constexpr int kWide = 16 / sizeof(M);
    const int step = p.growth % kWide == 0 ? kWide : 1;
    const auto kernel = step == 1 ? taps_backward_kernel<M, 1> : taps_backward_kernel<M, kWide>;
    launch(context, kernel, blocks_for(int64_t{p.pixels} * p.growth / step, kThreads), kThreads, 0, p);
  });
}

}  // namespace fastdet::dilated_chain

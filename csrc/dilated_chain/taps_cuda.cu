// The shifts that turn a stage's nine sets of outputs into a dilated 3×3 convolution. A thread gathers N neighbouring
// channels of one pixel. The taps were just written, so these are bound by L2.
#include "common/cuda.h"
#include "dilated_chain/dilated_chain.h"

namespace fastdet::dilated_chain {
namespace {

constexpr int kThreads = 128;

template <class M, int N, bool Spread>
__global__ void __launch_bounds__(kThreads) taps_kernel(const Taps p) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  if (index >= int64_t{p.pixels} * p.growth) return;
  const int pixel = index / p.growth, channel = index - int64_t{pixel} * p.growth;
  const int y = pixel / p.width % p.height, x = pixel % p.width;
  const auto tap_at = [&](int64_t at, int tap) {
    return static_cast<M*>(p.taps) + (at * kTaps + tap) * p.growth + channel;
  };
  const auto grown_at = [&](int at) { return static_cast<M*>(p.grown) + at * p.grown_stride + channel; };

  Pack<M, N> values[kTaps] = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const int other = p.neighbour(pixel, y, x, Spread ? kTaps - 1 - tap : tap);
    if (other >= 0) values[tap] = load_pack<N>(Spread ? grown_at(other) : tap_at(other, tap));
  }
  Pack<M, N> sum{};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (Spread) store_pack(tap_at(pixel, tap), values[tap]);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += values[tap][i];
  }
  if (!Spread) store_pack(grown_at(pixel), sum);
}

template <bool Spread>
void shift(const Taps& p, Context& context) {
  dispatch_math(p.math, [&](auto zero) {
    using M = decltype(zero);
    constexpr int kWide = 16 / sizeof(M);
    const int step = p.growth % kWide == 0 ? kWide : 1;
    const auto kernel = step == 1 ? taps_kernel<M, 1, Spread> : taps_kernel<M, kWide, Spread>;
    launch(context, kernel, blocks_for(int64_t{p.pixels} * p.growth / step, kThreads), kThreads, 0, p);
  });
}

}  // namespace

void run(const SumTaps& p, Context& context) { shift<false>(p, context); }

void run(const SpreadTaps& p, Context& context) { shift<true>(p, context); }

}  // namespace fastdet::dilated_chain

// The epilogue's forward on the GPU, in one launch that is bound by bandwidth. A thread owns a few packs of the output
// that all have the same channels (walk.h). It starts its loads, computes its channels' scales and shifts, and then
// applies them with the residuals or the pool, and the ReLU. No sum crosses threads, so the result is deterministic.
#include <span>

#include "epilogue/window.h"

namespace fastdet::epilogue {
namespace {

// In a simulated GTX 1080, 4 steps took 88 registers and reached 73% of a copy, and 2 reach 99%. With smaller
// residuals, 1 step reached 82% and 2 reach 93%.
constexpr int kSteps = 2;

template <int N>
constexpr int kPoolSteps = N == 1 ? 4 : 1;

template <class T, int N, bool ChannelsLast>
__device__ __forceinline__ void apply_scale_shifts(const Pack<T, N>& pack,
                                                   const ScaleShift<Math<T>> (&scale_shifts)[ChannelsLast ? N : 1],
                                                   Math<T> (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const ScaleShift<Math<T>>& scale_shift = scale_shifts[ChannelsLast ? i : 0];
    values[i] = fma(static_cast<Math<T>>(pack[i]), scale_shift.scale, scale_shift.shift);
  }
}

template <class T, int N>
__device__ __forceinline__ void add(const Pack<T, N>& pack, Math<T> (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += static_cast<Math<T>>(pack[i]);
}

template <class T, int N, bool ChannelsLast>
__device__ __forceinline__ void store(const Forward& params, const Walk<N, ChannelsLast>& walk, int step,
                                      Math<T> (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = params.relu ? rectified(values[i]) : values[i];
  walk.template store<T>(params.output, step, values);
}

// Every residual has the input's size.
template <class T, int N, bool ChannelsLast>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Forward params, const Tiling tiling) {
  const Walk<N, ChannelsLast> walk(tiling);
  Pack<T, N> inputs[kSteps], terms[kSteps];
  const auto load = [&](const void* map, Pack<T, N>(&packs)[kSteps]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) packs[step] = walk.template load<T>(map, step);
  };
  load(params.input, inputs);
  if (params.residual_count > 0) load(params.residuals[0].data, terms);
  ScaleShift<Math<T>> scale_shifts[walk.kChannels];
  walk.template read_scale_shifts<T>(params.affine, scale_shifts);
  Math<T> values[kSteps][N];
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    apply_scale_shifts<T, N, ChannelsLast>(inputs[step], scale_shifts, values[step]);
#pragma unroll 1
  for (int index = 0; index < params.residual_count; ++index) {
    if (index > 0) load(params.residuals[index].data, terms);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) add(terms[step], values[step]);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) store<T>(params, walk, step, values[step]);
}

// The pixels of a smaller map under a pack that lies within one pixel, or in NCHW within one row.
template <class T, int N, bool ChannelsLast>
__device__ __forceinline__ Pack<T, N> load_coarse(const Residual& residual, const Shape& shape, const Position& at) {
  const int k = residual.halvings;
  const Position coarse{at.map, at.y >> k, at.x >> k, at.channel};
  const T* source = static_cast<const T*>(residual.data) +
                    offset_in<ChannelsLast>(shape.channels, shape.height >> k, shape.width >> k, coarse);
  if constexpr (ChannelsLast || N == 1) return load_read_only<N, unsigned>(source);
  if (k == 0) return load_pack<N>(source);
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += 2) pack[i] = pack[i + (N > 1)] = load_read_only<1, unsigned>(source + (i >> k))[0];
  return pack;
}

// Some residuals are smaller, and mostly come from the caches. No pack reaches past the map's end.
template <class T, int N, bool ChannelsLast>
__global__ void __launch_bounds__(kThreads) upsample_add_kernel(const Forward params, const Tiling tiling) {
  const Walk<N, ChannelsLast> walk(tiling);
  const T* input = static_cast<const T*>(params.input) + walk.origin;
  Pack<T, N> inputs[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (walk.owns(walk.at(step))) inputs[step] = load_pack<N>(input + walk.at(step));
  }
  ScaleShift<Math<T>> scale_shifts[walk.kChannels];
  walk.template read_scale_shifts<T>(params.affine, scale_shifts);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (!walk.owns(walk.at(step))) continue;
    const Position position = walk.locate(step);
    Pack<T, N> terms[kMaxResiduals];
#pragma unroll
    for (int i = 0; i < kMaxResiduals; ++i) {
      if (i < params.residual_count)
        terms[i] = load_coarse<T, N, ChannelsLast>(params.residuals[i], params.shape, position);
    }
    Math<T> values[N];
    apply_scale_shifts<T, N, ChannelsLast>(inputs[step], scale_shifts, values);
#pragma unroll
    for (int i = 0; i < kMaxResiduals; ++i) {
      if (i < params.residual_count) add(terms[i], values);
    }
    store<T>(params, walk, step, values);
  }
}

// Walks the output.
template <class T, int N, bool ChannelsLast>
__global__ void __launch_bounds__(kThreads) pool_kernel(const Forward params, const Tiling tiling) {
  const Walk<N, ChannelsLast> walk(tiling);
  Window<T, N, ChannelsLast> windows[kPoolSteps<N>];
#pragma unroll
  for (int step = 0; step < kPoolSteps<N>; ++step) {
    if (walk.owns(walk.at(step))) windows[step].load(params, walk.locate(step));
  }
  ScaleShift<Math<T>> scale_shifts[walk.kChannels];
  walk.template read_scale_shifts<T>(params.affine, scale_shifts);
#pragma unroll
  for (int step = 0; step < kPoolSteps<N>; ++step) {
    if (!walk.owns(walk.at(step))) continue;
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Math<T> best = windows[step].winner(i, scale_shifts[i]).after;
      pack[i] = static_cast<T>(params.relu ? rectified(best) : best);
    }
    store_pack(static_cast<T*>(params.output) + walk.origin + walk.at(step), pack);
  }
}

}  // namespace

void run(const Forward& params, Context& context) {
  const Shape walked = params.shape.pooled(params.pool);
  const auto start = [&](auto kernel, int pack, int steps) {
    const Tiling tiling(walked, pack, steps);
    launch(context, kernel, tiling.grid, tiling.threads, 0, params, tiling);
  };
  const std::span residuals(params.residuals, params.residual_count);
  if (params.pool != Pool::kNone) {
    dispatch_walk<Packs::kInPixels>(
        params, [&]<class T, int N, bool Last>() { start(pool_kernel<T, N, Last>, N, kPoolSteps<N>); });
  } else if (std::ranges::any_of(residuals, &Residual::halvings)) {
    dispatch_walk<Packs::kInRuns>(
        params, [&]<class T, int N, bool Last>() { start(upsample_add_kernel<T, N, Last>, N, kSteps); });
  } else {
    dispatch_walk<Packs::kAnywhere>(params,
                                    [&]<class T, int N, bool Last>() { start(forward_kernel<T, N, Last>, N, kSteps); });
  }
}

}  // namespace fastdet::epilogue

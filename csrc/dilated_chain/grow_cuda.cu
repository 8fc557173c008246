// A layer's dilated 3×3 in one launch, with the steps after it that need no other pixel. A block owns 32 pixels, or 8
// if that would leave SMs idle. Each of its nine warps takes one tap, so that a single image still has the threads to
// hide its loads. The taps are then added in shared memory. The order of the sums is fixed, and the same for both
// sizes, so the result is deterministic.
#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {
namespace {

constexpr int kThreads = kTaps * kWarpSize;
constexpr int kManyPixels = kWarpSize, kFewPixels = kWarpSize / 4;
constexpr int kDepth = 32;  // grown channels at a time

// The default layer has a kernel of its own, whose addresses are constants. Any other makes 4 outputs at a time.
constexpr int kDefaultGrowth = 12, kDefaultBottleneck = 48;
template <bool Default>
constexpr int kGroup = Default ? kDefaultGrowth : 4;

template <class M>
union GrowShared {
  Quad<M> taps[kTaps * kManyPixels * kDefaultGrowth / 4];  // [kTaps, pixels, kGroup]
  Quad<M> active[kManyPixels][kDepth / 4];
};

FASTDET_HOST_DEVICE bool is_packed(const Stage& stage) {
  return weight_rows(stage, 0).packed && norm_rows(stage, 0).packed;
}

// The first `count` of four values, and zeros.
template <class M>
__device__ __forceinline__ Quad<M> read_quad(const M* values, int count, bool aligned) {
  Patch<M, 1> patch;
  patch.fetch(values, Rows{0, aligned}, 1, count);
  return patch.at[0];
}

// A warp's tap of one group of outputs, for the pixel of its lane. Four lanes share four pixels or one, and split the
// depth so that they read whole sectors.
template <class M, bool Default, int Pixels>
__device__ __forceinline__ void multiply_tap(const Grow& p, int neighbour, int first, Quad<M>* result) {
  constexpr int kOwn = kGroup<Default>, kLines = Pixels / kFewPixels;
  const Stage& stage = p.dilated;
  const int depth = Default ? kDefaultBottleneck : stage.input.channels, normed = stage.state.normed;
  const int tap = threadIdx.x / kWarpSize, part = threadIdx.x % 4 * 4;
  const M* weights = weights_of<M>(stage, 0) + (tap * p.taps.growth + first) * depth + part;
  const M* norm = norm_of<M>(stage, 0) + part;
  M sums[kLines * kOwn] = {};
  constexpr int kUnrolled = kLines == 1 ? kDefaultBottleneck / 16 : 1;
#pragma unroll kUnrolled
  for (int k = 0; k < depth; k += 16) {
    const auto read = [&](const M* row, bool exists = true) {
      if constexpr (Default) {
        return load_read_only<4>(row + k);
      } else {
        return read_quad(row + k, exists ? depth - part - k : 0, is_packed(stage));
      }
    };
    Patch<M, kLines> x;
    for_each<kLines, 1>([&](int r, int) {
      const int64_t pixel = max(kLines == 1 ? neighbour : __shfl_sync(kFullWarp, neighbour, r, 4), 0);
      x.at[r] = read(static_cast<const M*>(stage.input.data) + pixel * depth + part);
    });
    x = Affine<M>{read(norm + kMean * normed), read(norm + kScale * normed), read(norm + kShift * normed)}.activate(x);
#pragma unroll
    for (int g = 0; g < kOwn; ++g) {
      const Quad<M> w = read(weights + g * depth, first + g < p.taps.growth);
      for_each<4, kLines>([&](int i, int r) { sums[r * kOwn + g] = fma(x(r, i), w[i], sums[r * kOwn + g]); });
    }
  }
  if constexpr (kLines == 1) {
    for_each<2, kOwn>([&](int step, int g) { sums[g] += __shfl_xor_sync(kFullWarp, sums[g], 2 >> step); });
    if (part > 0) return;
  } else {
    halve<4 * kOwn>(sums, 2);
    halve<2 * kOwn>(sums, 1);
  }
  for_each<kOwn / 4, 1>([&](int q, int) {
    result[q] = neighbour < 0 ? Quad<M>{} : Quad<M>{{sums[4 * q], sums[4 * q + 1], sums[4 * q + 2], sums[4 * q + 3]}};
  });
}

// Adds the grown channels' contribution to the next bottleneck. A thread owns one output of every sixth pixel.
template <int Pixels, class M>
__device__ __forceinline__ void add_narrow(const Forward& p, int first, int count, GrowShared<M>& shared) {
  constexpr int kThreadLines = kThreads / kColumns, kOwn = ceil_div(Pixels, kThreadLines);
  const Stage& stage = p.stage;
  const int thread = threadIdx.x, row = thread / kColumns;
  for (int channel = 0; channel < stage.input.channels; channel += kDepth) {
    const int left = stage.input.channels - channel;
    if (channel > 0) __syncthreads();
    if (const int pixel = thread / (kDepth / 4), k = thread % (kDepth / 4) * 4; pixel < Pixels) {
      const M* norm = norm_of<M>(stage, 0) + channel + k;
      const M* grown = static_cast<const M*>(stage.input.data) + (first + pixel) * stage.input.pixel_stride;
      Patch<M, 1> x;
      x.fetch(grown + channel + k, pixels_of<true>(stage.input, 1), count - pixel, left - k);
      Affine<M> affine;
      affine.fetch(norm, norm_rows(stage, 0), left - k);
      shared.active[pixel][k / 4] = affine.activate(x).at[0];
    }
    __syncthreads();
    for (int output = thread % kColumns; output < stage.outputs; output += kColumns) {
      const M* weights = weights_of<M>(stage, 0) + output * stage.head[0].weight_stride + channel;
      M* target = static_cast<M*>(p.output) + int64_t{first + row} * stage.outputs + output;
      const Planes strides{kThreadLines * stage.outputs, 1};
      const int lines = ceil_div(count - row, kThreadLines);
      Patch<M, kOwn, 1> sums;
      sums.fetch(target, strides, lines, 1);
      for (int k = 0; k < min(left, kDepth); k += 4) {
        const Quad<M> w = read_quad(weights + k, left - k, weight_rows(stage, 0).packed);
#pragma unroll
        for (int r = 0; r < kOwn; ++r) {
          const Quad<M> active = shared.active[min(row + r * kThreadLines, Pixels - 1)][k / 4];
          for_each<4, 1>([&](int i, int) { sums.at[r][0] = fma(active[i], w[i], sums.at[r][0]); });
        }
      }
      sums.put(target, strides, lines, 1);
    }
  }
}

template <class M>
__device__ __forceinline__ void store_as(const Map& map, int64_t index, M value) {
  if (map.dtype == Dtype::Half) {
    static_cast<Half*>(map.data)[index] = static_cast<float>(value);
  } else if (map.dtype == Dtype::BFloat16) {
    static_cast<BFloat16*>(map.data)[index] = static_cast<float>(value);
  } else {
    static_cast<M*>(map.data)[index] = value;
  }
}

template <class M, bool Default, int Pixels>
__global__ void __launch_bounds__(kThreads, Default&& Pixels == kManyPixels ? 0 : 1) grow_kernel(const Grow p) {
  constexpr int kOwn = kGroup<Default>;
  auto& shared = shared_memory<GrowShared<M>>();
  const Taps& taps = p.taps;
  const int first = blockIdx.x * Pixels, count = min(Pixels, taps.pixels - first);
  const int tap = threadIdx.x / kWarpSize, own = threadIdx.x % kWarpSize / (kWarpSize / Pixels), pixel = first + own;
  const int y = pixel / taps.width % taps.height, x = pixel % taps.width;
  const int neighbour = own < count ? taps.neighbour(pixel, y, x, tap) : -1;
  const int growth = Default ? kDefaultGrowth : taps.growth;
  for (int group = 0; group < growth; group += kOwn) {
    multiply_tap<M, Default, Pixels>(p, neighbour, group, shared.taps + (tap * Pixels + own) * (kOwn / 4));
    __syncthreads();
    for (int index = threadIdx.x; index < count * kOwn; index += kThreads) {
      M sum = 0;
      for_each<kTaps, 1>(
          [&](int t, int) { sum += reinterpret_cast<const M*>(shared.taps)[t * Pixels * kOwn + index]; });
      if (const int channel = group + index % kOwn; channel < growth)
        static_cast<M*>(taps.grown)[(first + index / kOwn) * taps.grown_stride + channel] = sum;
    }
    __syncthreads();
  }
  if (p.next.output) add_narrow<Pixels>(p.next, first, count, shared);
  if (!p.padded.data) return;
  for (int index = threadIdx.x; index < count * p.padded.channels; index += kThreads) {
    const int channel = index % p.padded.channels;
    const int64_t row = first + index / p.padded.channels;
    const M value =
        channel < p.grown.channels ? static_cast<const M*>(p.grown.data)[row * p.grown.channels + channel] : 1;
    store_as(p.padded, row * p.padded.channels + channel, value);
  }
}

}  // namespace

void run(const Grow& p, Context& context) {
  const Stage& stage = p.dilated;
  const bool usual = p.taps.growth == kDefaultGrowth && stage.input.channels == kDefaultBottleneck && is_packed(stage);
  const bool doubles = stage.state.math == Dtype::Double;
  const auto start = [&](auto kernel, int pixels) {
    launch(context, kernel, blocks_for(p.taps.pixels, pixels), kThreads,
           doubles ? sizeof(GrowShared<double>) : sizeof(GrowShared<float>), p);
  };
  if (doubles) return start(grow_kernel<double, false, kManyPixels>, kManyPixels);
  if (!usual) return start(grow_kernel<float, false, kManyPixels>, kManyPixels);
  if (2 * p.taps.pixels > kManyPixels * context.multiprocessors)
    return start(grow_kernel<float, true, kManyPixels>, kManyPixels);
  start(grow_kernel<float, true, kFewPixels>, kFewPixels);
}

}  // namespace fastdet::dilated_chain

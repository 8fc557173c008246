// The taps of up to 16 × 16 bins of one RoI, which a block's first warp lists in shared memory for all its channels.
#pragma once

#include <algorithm>

#include "common/cuda.h"
#include "roi_align/roi_align.h"

namespace fastdet::roi {

inline constexpr int kWindow = kWarpSize / 2;  // bins along a side
inline constexpr int kTableTaps = 896;         // at 7 × 7 that is 64 a bin: every tap of a 420-pixel RoI
inline constexpr int kTapsTogether = 4;        // as many as a bin has at a sampling ratio of 2

// The bins that a block pools.
struct Window {
  int roi, top, left, down, across;
  int capacity;  // for taps, in each list of the table

  static int64_t count(const FeatureMap& pooled) {
    return pooled.batch * ceil_div(pooled.height, kWindow) * ceil_div(pooled.width, kWindow);
  }

  static Window first(const FeatureMap& pooled) {
    const int down = std::min(pooled.height, kWindow), across = std::min(pooled.width, kWindow);
    return {0, 0, 0, down, across, kTableTaps / (down + across) / kTapsTogether * kTapsTogether};
  }

  // The window that comes `index` after the first.
  __device__ __forceinline__ Window advanced(const FeatureMap& pooled, int index) const {
    if (down == pooled.height && across == pooled.width) return {index, 0, 0, down, across, capacity};
    const int rows = ceil_div(pooled.height, kWindow), columns = ceil_div(pooled.width, kWindow);
    const int y = index / columns % rows * kWindow, x = index % columns * kWindow;
    return {index / columns / rows, y, x, min(kWindow, pooled.height - y), min(kWindow, pooled.width - x), capacity};
  }
};

// A tap whose pixel is multiplied by its axis's stride.
template <class Real>
struct alignas(2 * sizeof(Real)) Term {
  unsigned offset;
  Real weight;
};

template <class Real>
using TermPack = Pack<Term<Real>, kTapsTogether>;

// A bin's taps, in whole packs. Those past `count` have no weight.
template <class Real>
struct TapList {
  const Term<Real>* terms;
  int count;

  __device__ __forceinline__ TermPack<Real> take() {
    count -= kTapsTogether, terms += kTapsTogether;
    return load_pack<kTapsTogether>(terms - kTapsTogether);
  }
};

struct Listed {
  int count;
  Range pixels;
};

// Lists the taps of `Axis::for_each_tap`, but with no branch on which a warp could diverge: each sample writes both its
// pixels, and the next one may write over them. The list is whole if `count` is under `capacity`.
template <class Real>
__device__ __forceinline__ Listed list_taps(const Axis<Real>& axis, int bin, unsigned stride, Term<Real>* terms,
                                            int capacity) {
  const Real sample_weight = 1 / axis.samples;
  int place = -1, first = kMaxMapSide, pixel = -2;
  Real here = 0, next = 0;
  axis.for_each_sample(bin, {0, axis.size}, [&](Real position) {
    const int low = static_cast<int>(position);
    const bool same = low == pixel, adjacent = low == pixel + 1;
    place += !same + (!same & !adjacent & (next > 0));
    here = (same ? here : adjacent ? next : 0) + (1 - (position - low));
    next = (same ? next : 0) + (position - low);
    first = min(first, low), pixel = low;
    Term<Real>* pair = terms + min(place, capacity - 2);
    pair[0] = {low * stride, here * sample_weight};
    pair[1] = {low * stride + stride, next * sample_weight};
  });
  const int count = place + 1 + (next > 0);
#pragma unroll
  for (int i = 0; i < kTapsTogether - 1; ++i) terms[min(count + i, capacity - 1)] = {};
  return {count, {first, pixel + 1 + (next > 0)}};
}

template <class Real>
struct TapTable {
  alignas(16) Term<Real> terms[kTableTaps];  // `capacity` for each row of bins, then for each column
  int counts[2 * kWindow];
  Region<Real> region;
  Range pixels;  // from the first column with a weight to the last. Only for an NCHW output
  bool fits;

  __device__ __forceinline__ TapList<Real> rows(const Window& window, int bin) const {
    return {terms + bin * window.capacity, counts[bin]};
  }

  __device__ __forceinline__ TapList<Real> columns(const Window& window, int bin) const {
    return rows(window, window.down + bin);
  }

  __device__ __forceinline__ void fill(const Params& params, const Window& window) {
    const int lane = threadIdx.x;
    const Region<Real> placed = region_of<Real>(params, window.roi);
    const FeatureMap& map = params.levels[placed.level].map;
    const bool is_row = lane < window.down;
    Listed own{0, {kMaxMapSide, 0}};
    if (lane < window.down + window.across) {
      const int bin = is_row ? window.top + lane : window.left + lane - window.down;
      const auto stride = static_cast<unsigned>(is_row ? map.row_stride : map.column_stride);
      own = list_taps(Axis<Real>(is_row ? placed.y : placed.x), bin, stride, terms + lane * window.capacity,
                      window.capacity);
    }
    counts[lane] = own.count;
    const bool all_fit = __all_sync(kFullWarp, own.count < window.capacity);
    if (lane == 0) region = placed, fits = all_fit;
    if (params.channels_last) return;
    const int begin = warp_reduce(is_row ? kMaxMapSide : own.pixels.begin, [](int a, int b) { return min(a, b); });
    const int end = warp_reduce(is_row ? 0 : own.pixels.end, [](int a, int b) { return max(a, b); });
    if (lane == 0) pixels = {begin, end};
  }
};

}  // namespace fastdet::roi

// How CUDA threads divide a dense map, so that each keeps the same channels from one pack of N values to its next. A
// thread then works out its channels' scales once, and can sum their gradients in registers.
//
// In channels-last, the channels of the packs repeat with a period of lcm(channels, N) values. The map is a matrix with
// rows that long, a block takes a tile of it, and a thread goes down one column. In NCHW a warp takes a segment of one
// plane. Packs are aligned to the whole map, so those at a plane's two ends reach into its neighbours.
#pragma once

#include <algorithm>
#include <climits>
#include <numeric>

#include "common/cuda.h"
#include "common/divisor.h"
#include "epilogue/epilogue.h"

namespace fastdet::epilogue {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kLinePacks = 8;  // a warp starts on a 128-byte line

struct Tiling {
  Shape shape;
  int64_t size;
  int pixels, steps;                                   // in a map; packs that a thread takes
  int period = 0, repeats = 0, columns = 1, rows = 0;  // channels-last: a block's step covers `rows` × `columns` packs
  int segments = 1;                                    // NCHW: warps for one plane
  FastDivisor by_channels, by_height, by_width, by_columns, by_segments;
  dim3 grid;
  unsigned threads = kThreads;

  Tiling(const Shape& shape, int pack, int steps)
      : shape(shape),
        size(shape.size()),
        pixels(shape.pixels()),
        steps(steps),
        by_channels(shape.channels),
        by_height(shape.height),
        by_width(shape.width) {
    if (shape.channels_last) {
      period = std::lcm(shape.channels, pack), repeats = period / shape.channels;
      const int tiles = ceil_div(period / pack, kThreads);
      columns = ceil_div(period / pack, tiles), rows = kThreads / columns;
      grid = dim3(blocks_for(ceil_div(size, period), int64_t{rows} * steps), tiles);
      threads = round_up(rows * columns, int{kWarpSize});
    } else {
      const int cache_line = kLinePacks * pack, lead = cache_line - std::gcd(pixels, cache_line);
      segments = ceil_div(lead + pixels, steps * kWarpSize * pack);
      grid = blocks_for(round_up(shape.maps() * segments, kWarps), 1) / kWarps;
    }
    by_columns = FastDivisor(columns), by_segments = FastDivisor(segments);
  }

  // Threads with the same channel fall into this many groups, each within one block.
  int64_t groups() const { return shape.channels_last ? int64_t{grid.x} * repeats : shape.images * segments; }
};

struct Position {
  int map, y, x, channel;  // the channel within the pixel, so 0 in NCHW
};

template <bool ChannelsLast>
__device__ __forceinline__ int64_t offset_in(int channels, int height, int width, const Position& at) {
  if constexpr (ChannelsLast) {
    const int64_t pixel = (at.map * height + at.y) * width + at.x;
    return pixel * channels + at.channel;
  }
  return int64_t{at.map} * (height * width) + (at.y * width + at.x);
}

// Offsets count values from `origin`: the start of the block's tile, or of the warp's plane.
template <int N, bool ChannelsLast>
class Walk {
 public:
  static constexpr int kChannels = ChannelsLast ? N : 1;  // that a thread meets

  int64_t origin;
  int64_t slot;  // group × channels + the thread's first channel

  __device__ __forceinline__ explicit Walk(const Tiling& tiling) : tiling_(tiling) {
    const int channels = tiling.shape.channels;
    bool has_work = true;
    if constexpr (ChannelsLast) {
      const int row = tiling.by_columns.quotient(threadIdx.x), first_row = blockIdx.x * tiling.steps * tiling.rows;
      const int column = ((static_cast<int>(blockIdx.y) - row) * tiling.columns + threadIdx.x) * N;
      const int pixel = tiling.by_channels.quotient(column);
      origin = int64_t{first_row} * tiling.period;
      first_ = row * tiling.period + column, stride_ = tiling.rows * tiling.period;
      channel_ = column - pixel * channels, place_ = (first_row + row) * tiling.repeats + pixel;
      slot = int64_t{blockIdx.x} * tiling.period + column;
      has_work = row < tiling.rows && column < tiling.period;
    } else {
      const int task = blockIdx.x * kWarps + threadIdx.x / kWarpSize, plane = tiling.by_segments.quotient(task);
      const int segment = task - plane * tiling.segments, image = tiling.by_channels.quotient(plane);
      origin = int64_t{plane} * tiling.pixels;
      first_ = (segment * tiling.steps * kWarpSize + threadIdx.x % kWarpSize) * N - (origin & (kLinePacks * N - 1));
      stride_ = kWarpSize * N, channel_ = plane - image * channels, place_ = plane;
      slot = (int64_t{image} * tiling.segments + segment) * channels + channel_;
    }
    const int64_t left = tiling.size - origin;
    readable_ = !has_work || left <= 0 ? INT_MIN : left < INT_MAX ? static_cast<int>(left) : INT_MAX;
    end_ = ChannelsLast ? readable_ : min(readable_, tiling.pixels);
  }

  __device__ __forceinline__ bool is_idle() const { return end_ < 0; }
  __device__ __forceinline__ int at(int step) const { return first_ + step * stride_; }
  __device__ __forceinline__ bool owns(int at) const { return (ChannelsLast || at >= 0) && at < end_; }
  __device__ __forceinline__ bool owns_part(int at) const { return (ChannelsLast || at + N > 0) && at < end_; }

  // Of the first value of a step's pack, which this thread must own.
  __device__ __forceinline__ Position locate(int step) const {
    const Shape& shape = tiling_.shape;
    const int pixel = ChannelsLast ? place_ + step * tiling_.rows * tiling_.repeats : at(step);
    const int row = tiling_.by_width.quotient(pixel), x = pixel - row * shape.width;
    if constexpr (!ChannelsLast) return {place_, row, x, 0};
    const int map = tiling_.by_height.quotient(row);
    return {map, row - map * shape.height, x, channel_};
  }

  template <class T>
  __device__ __forceinline__ void read_scale_shifts(const Affine& affine,
                                                    ScaleShift<Math<T>> (&scale_shifts)[kChannels]) const {
    using Values = Pack<Math<T>, kChannels>;
    const auto read = [&](const void* values) {
      return sizeof(T) == 2 && affine.is_wide ? read_channels<Math<T>>(values) : read_channels<T>(values);
    };
    const Values bias = affine.bias ? read(affine.bias) : Values{};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) scale_shifts[i] = affine.from_bias(bias[i]);
    if (!affine.weight) return;
    const Values weight = read(affine.weight), mean = read(affine.mean), variance = read(affine.variance);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) scale_shifts[i] = affine.from_norm(bias[i], weight[i], mean[i], variance[i]);
  }

  // Only the map's very last pack may have to come value by value.
  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const void* map, int step) const {
    const T* source = static_cast<const T*>(map) + origin + at(step);
    Pack<T, N> pack{};
    if (owns_part(at(step)) && at(step) + N <= readable_) pack = load_pack<N>(source);
    if (at(step) + N > readable_ && owns_part(at(step))) {
#pragma unroll
      for (int i = 0; i < N - 1; ++i) {
        if (at(step) + i < readable_) pack[i] = source[i];
      }
    }
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(void* map, int step, const Math<T> (&values)[N]) const {
    const int to = at(step);
    T* target = static_cast<T*>(map) + origin + to;
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = static_cast<T>(values[i]);
    if (owns(to) && to + N <= end_) return store_pack(target, pack);
    if (!owns_part(to)) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (owns(to + i)) target[i] = pack[i];
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ Pack<Math<T>, kChannels> read_channels(const void* values) const {
    const int channels = tiling_.shape.channels;
    Pack<T, kChannels> pack;
    if (channels % kChannels == 0) {
      pack = load_read_only<kChannels, unsigned>(static_cast<const T*>(values) + channel_);
    } else {
#pragma unroll
      for (int i = 0, channel = channel_; i < kChannels; ++i) {
        pack[i] = load_read_only<1, unsigned>(static_cast<const T*>(values) + channel)[0];
        if (++channel == channels) channel = 0;
      }
    }
    Pack<Math<T>, kChannels> widened;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) widened[i] = pack[i];
    return widened;
  }

  const Tiling& tiling_;
  int first_, stride_, end_, readable_;  // the last two: where the thread's values end, and where the whole map does
  int channel_, place_;                  // the latter is the first pixel in channels-last, and otherwise the plane
};

// Where a kernel lets its packs lie. A run is a pixel in channels-last, and a row in NCHW.
enum class Packs { kAnywhere, kInRuns, kInPixels };

// Calls `body<T, N, ChannelsLast>()`, where N fills 16 bytes if such packs can lie as `Where` says, and is otherwise 1.
template <Packs Where, class Body>
void dispatch_walk(const Params& params, const Body& body) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    constexpr int kPack = 16 / sizeof(T), kLoose = Where == Packs::kAnywhere ? kPack : 1;
    const Shape& shape = params.shape;
    if (shape.channels_last) {
      if (shape.channels % kPack == 0) return body.template operator()<T, kPack, true>();
      return body.template operator()<T, kLoose, true>();
    }
    if (shape.width % kPack == 0) return body.template operator()<T, Where == Packs::kInPixels ? 1 : kPack, false>();
    body.template operator()<T, kLoose, false>();
  });
}

}  // namespace fastdet::epilogue

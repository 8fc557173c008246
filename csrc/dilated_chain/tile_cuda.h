// What the CUDA kernels share: a thread's patch of a matrix or of a map in either layout, folded norms, and sums.
#pragma once

#include "common/cuda.h"
#include "dilated_chain/norms.h"

namespace fastdet::dilated_chain {

// Tiles are 48 columns wide. That is the default bottleneck, and it divides the 384 and 768 channels of AFE-SSD's maps.
inline constexpr int kQuads = 12, kColumns = 4 * kQuads;

template <class T>
using Quad = Pack<T, 4>;

// Calls `body(i, j)` for each pair, unrolled.
template <int Outer, int Inner, class Body>
__device__ __forceinline__ void for_each(Body body) {
#pragma unroll
  for (int i = 0; i < Outer; ++i) {
#pragma unroll
    for (int j = 0; j < Inner; ++j) body(i, j);
  }
}

// Calls `body(T{}, channels_last)` with the map's element type, and its layout as a constant.
template <class Body>
void dispatch_map(const Map& map, Body body) {
  dispatch_floating(map.dtype, [&](auto zero) {
    if (map.channel_stride == 1) return body(zero, std::true_type{});
    body(zero, std::false_type{});
  });
}

// How a patch lies in memory: lines `stride` apart, of values `step` apart. A packed line moves in one access.
struct Rows {
  int stride;
  bool packed;
  static constexpr int step = 1;
};

struct Planes {
  int stride, step;
  static constexpr bool packed = false;
};

// A thread's part of a matrix. From its corner on, the matrix has `lines` lines of `count` values; the rest reads as
// zero and ignores writes. Only a patch on the edge pays for a test of each line or value.
template <class T, int Lines, int Count = 4>
struct Patch {
  Pack<T, Count> at[Lines];

  __device__ __forceinline__ Math<T> operator()(int line, int i) const { return static_cast<Math<T>>(at[line][i]); }

  template <class Strides>
  __device__ __forceinline__ void fetch(const T* corner, Strides strides, int lines, int count) {
    constexpr bool kQuadLines = std::is_same_v<Strides, Rows>;
    const auto whole = [&](int line, const T* values) {
      if constexpr (kQuadLines) {
        at[line] = load_pack<Count>(values);
      } else {
        for_each<Count, 1>([&](int i, int) { at[line][i] = *values, values += strides.step; });
      }
    };
    const bool plain = count >= Count && (strides.packed || !kQuadLines);
    if (plain && lines >= Lines) return walk(corner, strides, Lines, whole);
    *this = {};
    if (plain) return walk(corner, strides, lines, whole);
    walk(corner, strides, count > 0 ? lines : 0, [&](int line, const T* values) {
      for_each<Count, 1>([&](int i, int) {
        if (i < count) at[line][i] = *values;
        values += strides.step;
      });
    });
  }

  template <class Strides>
  __device__ __forceinline__ void put(T* corner, Strides strides, int lines, int count) const {
    if (strides.packed && count >= Count)
      return walk(corner, strides, lines, [&](int line, T* values) { store_pack(values, at[line]); });
    walk(corner, strides, lines, [&](int line, T* values) {
      for_each<Count, 1>([&](int i, int) {
        if (i < count) *values = at[line][i];
        values += strides.step;
      });
    });
  }

 private:
  template <class Value, class Strides, class Body>
  static __device__ __forceinline__ void walk(Value* corner, Strides strides, int lines, Body body) {
    for_each<Lines, 1>([&](int line, int) {
      if (line < lines) body(line, corner);
      corner += strides.stride;
    });
  }
};

// For a patch of a map whose lines are pixels, `apart` pixels from each other.
template <bool ChannelsLast>
__device__ __forceinline__ auto pixels_of(const Map& map, int apart) {
  const int stride = map.pixel_stride;
  if constexpr (ChannelsLast) {
    return Rows{apart * stride, stride % 4 == 0};
  } else {
    return Planes{apart, map.plane};
  }
}

template <bool ChannelsLast>
__device__ __forceinline__ int64_t offset_in(const Map& map, int pixel, int channel) {
  return ChannelsLast ? pixel * static_cast<int>(map.pixel_stride) + channel : pixel + int64_t{channel} * map.plane;
}

// Four channels of a folded norm.
template <class M>
struct Affine {
  Quad<M> mean, scale, shift;

  __device__ __forceinline__ M operator()(M x, int i) const { return fma(x - mean[i], scale[i], shift[i]); }

  // The norm and the ReLU of the patch's channels from `first` on. The ReLU keeps a NaN, as torch's does.
  template <class T, int Lines, int Count>
  __device__ __forceinline__ Patch<M, Lines> activate(const Patch<T, Lines, Count>& x, int first = 0) const {
    Patch<M, Lines> y;
    for_each<Lines, 4>([&](int r, int i) { y.at[r][i] = x(r, first + i) - mean[i]; });
    for_each<Lines, 4>([&](int r, int i) { y.at[r][i] = fma(y.at[r][i], scale[i], shift[i]); });
    for_each<Lines, 4>([&](int r, int i) { y.at[r][i] = y.at[r][i] < 0 ? 0 : y.at[r][i]; });
    return y;
  }

  // `first` is the first channel's mean in the table. Past `channels` a norm is zero.
  __device__ __forceinline__ void fetch(const M* first, Rows table, int channels) {
    Patch<M, 3> rows;
    rows.fetch(first, table, 3, channels);
    *this = {rows.at[kMean], rows.at[kScale], rows.at[kShift]};
  }
};

// Some channels of a folded norm in shared memory, to which each thread brings one value.
template <class M, int Channels>
struct SharedNorm {
  static constexpr int kValues = 3 * Channels;

  Quad<M> rows[3][Channels / 4];

  static __device__ __forceinline__ M fetch(const M* first, int stride, int channels, int index) {
    const int row = index / Channels, channel = index % Channels;
    return index < kValues && channel < channels ? first[row * stride + channel] : 0;
  }

  __device__ __forceinline__ void keep(int index, M value) {
    if (index < kValues) reinterpret_cast<M*>(rows)[index] = value;
  }

  __device__ __forceinline__ Affine<M> operator[](int quad) const {
    return {rows[kMean][quad], rows[kScale][quad], rows[kShift][quad]};
  }
};

template <class M>
__device__ __forceinline__ const M* norm_of(const Stage& stage, int head) {
  return row_of<M>(stage.state, kMean) + stage.head[head].norm.first;
}

template <class M>
__device__ __forceinline__ const M* weights_of(const Stage& stage, int head) {
  return static_cast<const M*>(stage.state.parameters) + stage.head[head].weight;
}

FASTDET_HOST_DEVICE Rows norm_rows(const Stage& stage, int head) {
  return {stage.state.normed, (stage.state.normed | stage.head[head].norm.first) % 4 == 0};
}

FASTDET_HOST_DEVICE Rows weight_rows(const Stage& stage, int head) {
  const int first = stage.head[head].weight, stride = stage.head[head].weight_stride;
  return {stride, (first | stride) % 4 == 0};
}

// Of a stage's output or its gradient, with lines `apart` pixels from each other.
FASTDET_HOST_DEVICE Rows output_rows(const Stage& stage, int apart = 1) {
  return {apart * stage.outputs, stage.outputs % 4 == 0};
}

// One step of a sum over lanes that leaves each with a part of the results: lanes `distance` apart add up, and keep,
// one half each of the first `Count` values.
template <int Count, class M>
__device__ __forceinline__ void halve(M* values, int distance) {
  const bool upper = threadIdx.x & distance;
  M given[Count / 2];
  for_each<Count / 2, 1>([&](int i, int) { given[i] = upper ? values[i] : values[i + Count / 2]; });
  for_each<Count / 2, 1>([&](int i, int) { given[i] = __shfl_xor_sync(kFullWarp, given[i], distance); });
  for_each<Count / 2, 1>([&](int i, int) { values[i] = (upper ? values[i + Count / 2] : values[i]) + given[i]; });
}

// A thread's first row and first quad of columns in a tile.
struct Slot {
  int row, quad;
};

// Adds the spans' results in double. A block takes 8 channels, and 32 threads divide each one's spans, so that few
// warps go through the last steps: GeForce GPUs issue doubles at 1/32 of their rate or less.
struct SpanSums {
  static constexpr int kChannels = 8, kSplits = 32, kThreads = kChannels * kSplits;

  Pack<double, 2> at[kThreads / kWarpSize][kChannels];

  static __device__ __forceinline__ int channel() { return blockIdx.x * kChannels + threadIdx.x % kChannels; }
  static __device__ __forceinline__ int split() { return threadIdx.x / kChannels; }

  __device__ __forceinline__ void keep(Pack<double, 2> sums) {
    for_each<2, 2>([&](int step, int i) { sums[i] += __shfl_xor_sync(kFullWarp, sums[i], kChannels << step); });
    if (threadIdx.x % kWarpSize < kChannels) at[threadIdx.x / kWarpSize][threadIdx.x % kChannels] = sums;
  }

  // After a barrier.
  __device__ __forceinline__ Pack<double, 2> total() const {
    Pack<double, 2> sums{};
    for_each<kThreads / kWarpSize, 2>([&](int warp, int i) { sums[i] += at[warp][threadIdx.x % kChannels][i]; });
    return sums;
  }
};

}  // namespace fastdet::dilated_chain

// How a CUDA thread moves a group of neighbouring channels of one pixel. Loads are separate from sums, so that a kernel
// can start many before it waits for the first.
#pragma once

#include "common/cuda.h"
#include "common/feature_map.h"

namespace fastdet::roi {

// Channels [channel, channel + N) of a map. Packed ones move in one access, so the map must have channel packs.
template <class T, int N, bool Packed>
struct Group {
  using Values = Pack<T, N>;
  using Sums = Pack<Math<T>, N>;

  int64_t stride;
  int count;  // of channels from the first to the map's last, which must be at least one

  __device__ __forceinline__ Group(const FeatureMap& map, int channel)
      : stride(map.channel_stride), count(map.channels - channel) {}

  // Channels past the map's last are zero.
  __device__ __forceinline__ Values load(const T* source) const {
    if constexpr (Packed) {
      return load_read_only<N>(source);
    } else {
      Values values = {};
#pragma unroll
      for (int i = 0; i < N && (i == 0 || i < count); ++i, source += stride) values[i] = load_read_only<1>(source)[0];
      return values;
    }
  }

  // Loads from the first `used` of `sources`. One channel's loads stay together, since they share pages of DRAM: that
  // took `roi-forward-nchw` from 72k simulated cycles to 61k. Past the map's last channel, that one repeats.
  template <int M>
  __device__ __forceinline__ void load(const T* (&sources)[M], int used, Values (&values)[M]) const {
#pragma unroll
    for (int i = 0; i < (Packed ? 1 : N); ++i) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        if constexpr (Packed) {
          if (m < used) values[m] = load_read_only<N>(sources[m]);
        } else {
          if (m < used) values[m][i] = load_read_only<1>(sources[m])[0];
          sources[m] += i + 1 < count ? stride : 0;
        }
      }
    }
  }

  __device__ __forceinline__ void store(T* target, const Sums& sums) const {
    Values values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = static_cast<T>(sums[i]);
    if constexpr (Packed) {
      store_pack(target, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i, target += stride) {
        if (i == 0 || i < count) *target = values[i];
      }
    }
  }
};

template <class Real, class T, int N>
__device__ __forceinline__ void add_weighted(Pack<Real, N>& sums, Real weight, const Pack<T, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] += weight * static_cast<Real>(values[i]);
}

}  // namespace fastdet::roi

// A CUDA thread's running sums for a few neighbouring channels of one pixel.
#pragma once

#include "common/cuda.h"
#include "common/feature_map.h"

namespace fastdet {

// A packed group moves in one 16-byte access, and needs maps that `has_channel_packs`. Any other follows the strides.
template <class T, bool Packed>
struct ChannelGroup {
  static constexpr int kSize = Packed ? 16 / sizeof(T) : 4;

  Math<T> sums[kSize];

  static FASTDET_HOST_DEVICE int count(int channels) { return ceil_div(channels, kSize); }

  // `source` and `target` point to channel `channel` of `map`.
  __device__ __forceinline__ void add(Math<T> weight, const T* source, const FeatureMap& map, int channel) {
    if constexpr (Packed) {
      const Pack<T> pack = load_pack<kSize>(source);
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i] += weight * static_cast<Math<T>>(pack[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (channel + i < map.channels) sums[i] += weight * static_cast<Math<T>>(source[i * map.channel_stride]);
      }
    }
  }

  __device__ __forceinline__ void store(T* target, const FeatureMap& map, int channel) const {
    if constexpr (Packed) {
      Pack<T> pack;
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack[i] = static_cast<T>(sums[i]);
      store_pack(target, pack);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (channel + i < map.channels) target[i * map.channel_stride] = static_cast<T>(sums[i]);
      }
    }
  }
};

}  // namespace fastdet

// A CUDA thread's view of a map: a group of channels in one column.
#pragma once

#include "common/cuda.h"
#include "common/feature_map.h"

namespace fastdet::upsample {

// A packed group is neighbouring channels that move in one 16-byte access, and needs a map that `has_channel_packs`.
// Any other is spread evenly over the channels, so that neighbouring groups are neighbours in channels-last memory.
template <class T, bool Packed>
class Column {
 public:
  static constexpr int kSize = Packed ? 16 / sizeof(T) : 4;
  using Stored = Pack<T, kSize>;
  using Sums = Pack<Math<T>, kSize>;

  static FASTDET_HOST_DEVICE int groups(unsigned channels) { return ceil_div(channels, kSize); }

  Column() = default;

  // Column 0.
  __device__ __forceinline__ Column(const FeatureMap& map, unsigned image, int group)
      : data_(map.at<T>(image) + (Packed ? group * kSize : group * map.channel_stride)),
        row_stride_(map.row_stride),
        column_stride_(map.column_stride),
        member_stride_(groups(map.channels) * map.channel_stride) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) exists_[i] = i == 0 || group + i * groups(map.channels) < map.channels;
  }

  __device__ __forceinline__ Column moved(unsigned columns) const {
    Column other = *this;
    other.data_ += columns * column_stride_;
    return other;
  }

  // Through the read-only cache, since neighbouring threads read the same pixels.
  __device__ __forceinline__ Stored load(unsigned row) const {
    const T* at = data_ + row * row_stride_;
    if constexpr (Packed) {
      return load_read_only<kSize>(at);
    } else {
      Stored values;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = load_read_only<1>(at + (exists_[i] ? i * member_stride_ : 0))[0];
      }
      return values;
    }
  }

  __device__ __forceinline__ void store(unsigned row, const Stored& values) const {
    T* at = data_ + row * row_stride_;
    if constexpr (Packed) {
      __stwb(reinterpret_cast<uint4*>(at), __builtin_bit_cast(uint4, values));  // nvcc may split a plain store
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (exists_[i]) at[i * member_stride_] = values[i];
      }
    }
  }

  static __device__ __forceinline__ Stored rounded(const Sums& sums) {
    Stored values;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = static_cast<T>(sums[i]);
    return values;
  }

 private:
  T* data_;
  int64_t row_stride_, column_stride_, member_stride_;
  bool exists_[kSize];
};

}  // namespace fastdet::upsample

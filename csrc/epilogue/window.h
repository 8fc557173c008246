// A CUDA thread's part of a 2×2 max-pool.
#pragma once

#include "epilogue/walk.h"

namespace fastdet::epilogue {

// The 2×2 input pixels under one pixel of a pool, N channels deep. At an odd edge some are missing.
template <class T, int N, bool ChannelsLast>
struct Window {
  int64_t first, below;  // offsets in the input
  int right;
  bool has_right, has_below;
  Pack<T, N> corners[4];

  __device__ __forceinline__ void load(const Params& params, const Position& position) {
    const Shape& shape = params.shape;
    right = ChannelsLast ? shape.channels : 1, below = int64_t{shape.width} * right;
    first = offset_in<ChannelsLast>(shape.channels, shape.height, shape.width,
                                    {position.map, 2 * position.y, 2 * position.x, position.channel});
    has_right = 2 * position.x + 1 < shape.width, has_below = 2 * position.y + 1 < shape.height;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const T* source = static_cast<const T*>(params.input) + first + (has_below ? row * below : 0);
      if (has_pairs()) {
        const Pack<T, 2> pair = load_pack<2>(source);
        corners[2 * row][0] = pair[0], corners[2 * row + 1][0] = pair[1];
      } else {
        corners[2 * row] = load_pack<N>(source), corners[2 * row + 1] = load_pack<N>(source + (has_right ? right : 0));
      }
    }
  }

  __device__ __forceinline__ void store(void* map, const Pack<T, N> (&packs)[4]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (row == 1 && !has_below) break;
      T* target = static_cast<T*>(map) + first + row * below;
      if (has_pairs()) {
        store_pack(target, Pack<T, 2>{packs[2 * row][0], packs[2 * row + 1][0]});
      } else {
        store_whole(target, packs[2 * row]);
        if (has_right) store_whole(target + right, packs[2 * row + 1]);
      }
    }
  }

  struct Winner {
    int corner;
    Math<T> before, after;  // the scale and shift
  };

  __device__ __forceinline__ Winner winner(int i, const ScaleShift<Math<T>>& scale_shift) const {
    Winner best{};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const Math<T> before = corners[corner][i], after = fma(before, scale_shift.scale, scale_shift.shift);
      const bool exists = (corner % 2 == 0 || has_right) && (corner < 2 || has_below);
      if (corner == 0 || (exists && beats(after, best.after))) best = {corner, before, after};
    }
    return best;
  }

 private:
  // nvcc splits a plain store of a pack that was filled on two branches.
  static __device__ __forceinline__ void store_whole(T* target, const Pack<T, N>& pack) {
    if constexpr (N == 1) {
      *target = pack[0];
    } else {
      __stwb(reinterpret_cast<uint4*>(target), __builtin_bit_cast(uint4, pack));
    }
  }

  __device__ __forceinline__ bool has_pairs() const { return !ChannelsLast && below % 2 == 0; }
};

}  // namespace fastdet::epilogue

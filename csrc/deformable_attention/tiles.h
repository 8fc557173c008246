// How the GPU divides the gradient of `value` among warps, so that it needs no float atomics.
//
// Each map (one level of one head of one image) is cut into tiles, and its samples into groups of 32. A task is one
// warp's work: a tile and the groups that touch it. The task has a bitmap with a bit for each group. Samples set the
// bits in any order, and the warp reads them in a fixed one. A coarse level has few tiles for as many samples, so each
// of its tiles is several tasks that take the groups round-robin (split-K). The sums of these splits are added
// afterwards. docs/design/backward-scatters.md has a diagram.
#pragma once

#include <algorithm>
#include <bit>

#include "common/cuda.h"
#include "deformable_attention/deformable_attention.h"

namespace fastdet::attention {

inline constexpr int kTileWidth = 8, kTileHeight = 8;

// A subwarp is this many lanes, which divide a head's channels, each taking `N` at a time: 4, or 1 if the channels are
// no multiple of 4.
inline constexpr int kSubwarpSize = 8;

// Calls `body(T{}, N)`. With `Wide`, N is 8 in half precision if the channels allow, so that a pack has 16 bytes.
template <bool Wide, class Body>
void dispatch_packs(const Params& params, const Body& body) {
  dispatch_floating(params.dtype, [&](auto zero) {
    if constexpr (Wide && sizeof(zero) == 2) {
      if (params.channels % 8 == 0) return body(zero, std::integral_constant<int, 8>{});
    }
    params.channels % 4 == 0 ? body(zero, std::integral_constant<int, 4>{})
                             : body(zero, std::integral_constant<int, 1>{});
  });
}

// The pack at `source[offset]` if `wanted`, else zeros.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_if(bool wanted, const T* source, int offset) {
  Pack<T, N> pack{};
  if (wanted) pack = load_pack<N>(source + offset);
  return pack;
}

struct LevelTiles {
  int across;      // tiles in a row
  int split_bits;  // a tile has 2^split_bits splits
  int words;       // of each task's bitmap
  int first_task;  // among a head's tasks
  int64_t first_word;
  int64_t first_partial;  // among an image's pixels of partial sums, if there are several splits
};

struct Tiles {
  LevelTiles levels[kMaxLevels];
  int point_bits;    // within its map, a sample's number is query << point_bits | point
  int tasks;         // of each head
  int64_t words;     // of each head
  int64_t partials;  // pixels of each image
  unsigned* bitmap;  // [batch, heads, words], or null if the gradient of `value` is not wanted

  // Sets the bit of the sample's group for each tile that holds a corner of `cell`. `head` counts through the batch.
  template <class Real>
  __device__ __forceinline__ void mark(int64_t head, int level_index, const Level& level, int query, int point,
                                       const Cell<Real>& cell) const {
    const LevelTiles tiles = levels[level_index];
    const unsigned group = static_cast<unsigned>(query << point_bits | point) / kWarpSize;
    const unsigned split = group & ((1u << tiles.split_bits) - 1), bit = group >> tiles.split_bits;
    unsigned* own = bitmap + head * words + tiles.first_word + bit / 32;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const unsigned x = cell.x + corner % 2, y = cell.y + corner / 2;
      const bool repeats = (corner % 2 && x % kTileWidth != 0) || (corner / 2 && y % kTileHeight != 0);
      if (repeats || !cell.has(corner, level)) continue;
      const unsigned task = (y / kTileHeight * tiles.across + x / kTileWidth) << tiles.split_bits | split;
      atomicOr(own + int64_t{task} * tiles.words, 1u << bit % 32);
    }
  }
};

// The tiles of a call, with cleared bitmaps.
Tiles make_tiles(const Params& params, Context& context);

// Writes `grad_value`, once all bitmaps are filled.
void scatter_value_gradient(const Backward& params, const Tiles& tiles, Context& context);

}  // namespace fastdet::attention

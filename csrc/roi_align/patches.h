// How a tile of a gradient finds the RoIs that touch it, in their order, with no sort and no atomics.
//
// A patch is up to 8 × 8 bins of one RoI, so at 7 × 7 it is the RoI. Each image, and each row and column of tiles of
// each level, has a mask with one bit for every patch that reaches it. A tile's patches are the AND of its three masks.
#pragma once

#include "common/cuda.h"
#include "roi_align/roi_align.h"

namespace fastdet::roi {

inline constexpr int kTile = 8;         // pixels along a tile's side
inline constexpr int kPatch = 8;        // bins along a patch's side
inline constexpr int kImageMasks = 64;  // larger batches share masks, so that their memory does not grow as N × K

struct Patch {
  int roi;
  Range rows, columns;  // of bins
};

struct TileGrid {
  int down, across;
  int first_mask;  // of its rows, which its columns follow
  unsigned first_tile;
};

struct Binning {
  TileGrid grids[kMaxLevels];
  int image_masks, mask_count;
  int patches_down, patches_across, patch_count;
  int words;  // in each mask
  unsigned tile_count;
  unsigned* masks;

  __device__ __forceinline__ Patch patch(const FeatureMap& pooled, int index) const {
    const int row = index / patches_across, top = row % patches_down * kPatch, left = index % patches_across * kPatch;
    return {row / patches_down, {top, min(top + kPatch, pooled.height)}, {left, min(left + kPatch, pooled.width)}};
  }

  __device__ __forceinline__ unsigned& word(int mask, int index) const { return masks[int64_t{mask} * words + index]; }
};

// Pixels [kTile × index, kTile × (index + 1)) of an axis.
__device__ __forceinline__ Range tile_range(int index) { return {index * kTile, (index + 1) * kTile}; }

// One thread for each patch. A warp's ballot is a word of a mask, and the blocks along y share out the masks.
template <class Real>
__global__ void mask_kernel(const Params params, const Binning binning) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  int image_mask = -1, first_mask = 0, down = 0, across = 0;
  Range rows{}, columns{};
  if (index < binning.patch_count) {
    const Patch patch = binning.patch(params.pooled, index);
    const Region<Real> region = region_of<Real>(params, patch.roi);
    const TileGrid& grid = binning.grids[region.level];
    image_mask = static_cast<int>(region.image % kImageMasks), first_mask = grid.first_mask;
    down = grid.down, across = grid.across;
    rows = region.y.reach(patch.rows.begin, patch.rows.end);
    columns = region.x.reach(patch.columns.begin, patch.columns.end);
  }
  for (int mask = blockIdx.y; mask < binning.mask_count; mask += gridDim.y) {
    const int row = mask - first_mask, column = row - down;
    const bool reaches = mask == image_mask || (row >= 0 && row < down && rows.overlaps(tile_range(row))) ||
                         (column >= 0 && column < across && columns.overlaps(tile_range(column)));
    const unsigned word = __ballot_sync(kFullWarp, reaches);
    if (index % kWarpSize == 0 && index < binning.patch_count) binning.word(mask, index / kWarpSize) = word;
  }
}

template <class Real>
Binning bin_patches(const Params& params, Context& context) {
  constexpr int kThreads = 128, kMaskShares = 32;
  Binning binning{};
  const int64_t batch = params.levels[0].map.batch;
  binning.mask_count = binning.image_masks = static_cast<int>(batch < kImageMasks ? batch : kImageMasks);
  int64_t tiles = 0;
  for (int level = params.level_count; level-- > 0;) {  // coarse maps have the busiest tiles, so they start first
    const FeatureMap& map = params.levels[level].map;
    const int down = ceil_div(map.height, kTile), across = ceil_div(map.width, kTile);
    binning.grids[level] = {down, across, binning.mask_count, static_cast<unsigned>(tiles)};
    binning.mask_count += down + across;
    tiles += batch * down * across;
  }
  binning.tile_count = blocks_for(tiles, 1);
  binning.patches_down = ceil_div(params.pooled.height, kPatch);
  binning.patches_across = ceil_div(params.pooled.width, kPatch);
  const int64_t patches = params.pooled.batch * binning.patches_down * binning.patches_across;
  FASTDET_CHECK(patches <= 1 << 30, "roi_align_backward: grad has too many bins for one CUDA launch");
  binning.patch_count = static_cast<int>(patches);
  binning.words = ceil_div(binning.patch_count, kWarpSize);
  binning.masks = context.scratch<unsigned>(int64_t{binning.mask_count} * binning.words);
  if (patches > 0) {
    launch(context, mask_kernel<Real>, dim3(blocks_for(patches, kThreads), kMaskShares), kThreads, 0, params, binning);
  }
  return binning;
}

}  // namespace fastdet::roi

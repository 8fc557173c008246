// The binning phase of RoIAlign's backward: each tile of a gradient finds the RoIs that touch it, in order, with no
// sort.
//
// A patch is up to 8 × 8 bins of one RoI, so at 7 × 7 it is the whole RoI. Each image, and each row and column of tiles
// of each level, has a bit mask of the patches that touch it. `mask_kernel` fills them, with a thread for each patch. A
// tile's patches are the AND of its three masks.
//
// `list_jobs_kernel` has a thread for each tile. A tile with a few patches is one job, which is one block's work. A
// tile with many is several jobs, each with a slice of the channels. Where that still leaves a warp too many patches,
// each slice becomes several splits that take different patches (split-K). Atomics decide only the order in which jobs
// are listed and where their partial sums are stored, and neither changes a sum.
#pragma once

#include <algorithm>

#include "common/cuda.h"
#include "roi_align/roi_align.h"

namespace fastdet::roi {

// An NCHW tile that is 8 pixels wide writes 32 bytes in a row, which wastes DRAM. Simulated `roi-backward-nchw` took
// 168k cycles with 8 × 8 tiles and 148k with these, at an occupancy of two blocks for each SM.
inline constexpr int kStrip = 8;  // pixels across
inline constexpr int kStrips = 2, kTileWidth = kStrips * kStrip, kTileHeight = 4;
inline constexpr int kPatch = 8;        // bins along a patch's side
inline constexpr int kImageMasks = 64;  // larger batches share masks, so that their memory does not grow as N × K
// On a simulated Volta, `roi-backward` takes 24k cycles, and 26k with 6.
inline constexpr int kLongJob = 4;             // patches. Such jobs start first, and no shorter one is sliced
inline constexpr int kMaxSplitThreshold = 16;  // patches. A tile with so many is always sliced
// Every slice computes the weights of all the patches again. On a simulated Volta, `roi-backward` takes 41k cycles if
// tiles are sliced from 2 patches on.
inline constexpr int kMinSplitThreshold = 4;
inline constexpr int kMaxSlices = 8;
inline constexpr int kSlotsPerMultiprocessor = 16;  // with more splits than that, the slices alone fill the GPU

// The rows or the columns of a patch.
template <class Real>
struct alignas(16) PatchAxis {
  Axis<Real> axis;
  Range bins;
  int image;
  int64_t offset;  // in the gradient. Those of a patch's two sides add up to that of its first bin
};

struct Tile {
  int level, image, row, column;
};

struct alignas(16) TileSummary {
  Tile tile;
  int patches;
  int first_word;       // the first word of the masks that has any of its patches
  unsigned first_slot;  // of its splits' partial sums, slice by slice, if it is split
};

// The job of a slice's second or later split.
struct alignas(8) ExtraSplit {
  unsigned job;
  int split;
};

struct alignas(16) JobCounts {
  unsigned long_jobs, short_jobs, extra_splits, slots;

  __device__ __forceinline__ unsigned total() const { return extra_splits + long_jobs + short_jobs; }
};

struct TileGrid {
  int down, across;
  int first_mask;  // of its rows, which its columns follow
  unsigned first_tile;
};

template <class Real>
struct Binning {
  TileGrid grids[kMaxLevels];
  int level_count, mask_count;
  int patches_down, patches_across, patch_count;
  int words;            // in each mask
  int split_threshold;  // the patch count that is too many for one warp; up to `kMaxSplitThreshold`
  unsigned tile_count;
  unsigned* masks;
  PatchAxis<Real>* patch_axes;  // each patch's rows, then its columns
  TileSummary* summaries;       // one for each tile
  int* first_patches;           // up to `kMaxSplitThreshold` for each tile
  // Each is tile × kMaxSlices + slice. Long jobs, which start first, fill the array from its front, and short ones from
  // its back. Their order varies from run to run, and changes no sum.
  unsigned* jobs;
  JobCounts* job_counts;
  // Either every tile that needs splits gets them or, if the slots are too few, none does. So the order in which tiles
  // ask changes no sum.
  unsigned slot_count, channel_blocks;
  ExtraSplit* extra_splits;  // [slot_count]
  int* arrivals;             // [channel_blocks, slot_count]: at a slice's first slot, its finished splits

  __device__ __forceinline__ JobCounts final_counts() const {
    JobCounts counts = *job_counts;
    if (counts.slots > slot_count) counts.extra_splits = 0;
    return counts;
  }

  // A power of two that leaves each warp fewer than `split_threshold` patches, if there is one.
  __device__ __forceinline__ int split_factor(int patches) const {
    return patches < split_threshold       ? 1
           : patches < 2 * split_threshold ? 2
           : patches < 4 * split_threshold ? 4
                                           : kMaxSlices;
  }

  __device__ __forceinline__ int slices_for(int patches) const {
    return patches < kLongJob ? 1 : split_factor(patches);
  }

  // More than one exactly where a tile has kMaxSlices slices.
  __device__ __forceinline__ int splits_for(int patches) const { return split_factor(patches / 4); }

  __device__ __forceinline__ unsigned& short_job(unsigned index) const {
    return jobs[tile_count * kMaxSlices - 1 - index];
  }

  __device__ __forceinline__ Tile tile(unsigned index) const {
    int level = level_count - 1;
    while (level > 0 && grids[level - 1].first_tile <= index) --level;
    const TileGrid& grid = grids[level];
    const unsigned place = index - grid.first_tile, row = place / grid.across;
    return {level, static_cast<int>(row / grid.down), static_cast<int>(row % grid.down),
            static_cast<int>(place % grid.across)};
  }

  __device__ __forceinline__ unsigned& word(int mask, int index) const {
    return masks[int64_t{index} * mask_count + mask];
  }

  // Which of patches [32 × index, 32 × (index + 1)) reach the tile.
  __device__ __forceinline__ unsigned patch_mask(const Tile& tile, int index) const {
    if (index >= words) return 0;
    const TileGrid& grid = grids[tile.level];
    return word(tile.image % kImageMasks, index) & word(grid.first_mask + tile.row, index) &
           word(grid.first_mask + grid.down + tile.column, index);
  }
};

__device__ __forceinline__ Range tile_range(int index, int size) { return {index * size, (index + 1) * size}; }

// One thread for each patch. A warp's ballot is a word of a mask, and the blocks along y divide the masks.
template <class Real>
__global__ void mask_kernel(const Params params, const Binning<Real> binning) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  int image_mask = -1, first_mask = 0, down = 0, across = 0;
  Range rows{}, columns{};
  if (index == 0 && blockIdx.y == 0) *binning.job_counts = {};
  if (blockIdx.x == 0) {
    for (unsigned i = blockIdx.y * blockDim.x + threadIdx.x; i < binning.slot_count * binning.channel_blocks;
         i += gridDim.y * blockDim.x)
      binning.arrivals[i] = 0;
  }
  if (index < binning.patch_count) {
    int roi = index, top = 0, left = 0;
    if (binning.patch_count != params.pooled.batch) {
      const int row = index / binning.patches_across;
      roi = row / binning.patches_down, top = row % binning.patches_down * kPatch;
      left = index % binning.patches_across * kPatch;
    }
    const int bottom = min(top + kPatch, params.pooled.height), right = min(left + kPatch, params.pooled.width);
    const Region<Real> region = region_of<Real>(params, roi);
    const TileGrid& grid = binning.grids[region.level];
    const int image = static_cast<int>(region.image);
    image_mask = image % kImageMasks, first_mask = grid.first_mask, down = grid.down, across = grid.across;
    rows = region.y.pixel_range(top, bottom), columns = region.x.pixel_range(left, right);
    if (blockIdx.y == 0) {
      binning.patch_axes[2 * index] = {
          region.y, {top, bottom}, image, roi * params.pooled.image_stride + top * params.pooled.row_stride};
      binning.patch_axes[2 * index + 1] = {region.x, {left, right}, image, left * params.pooled.column_stride};
    }
  }
  for (int mask = blockIdx.y; mask < binning.mask_count; mask += gridDim.y) {
    const int row = mask - first_mask, column = row - down;
    const bool reaches = mask == image_mask ||
                         (row >= 0 && row < down && rows.overlaps(tile_range(row, kTileHeight))) ||
                         (column >= 0 && column < across && columns.overlaps(tile_range(column, kTileWidth)));
    const unsigned word = __ballot_sync(kFullWarp, reaches);
    if (index % kWarpSize == 0 && index < binning.patch_count) binning.word(mask, index / kWarpSize) = word;
  }
}

// The sum of `value` over this lane and those before it.
__device__ __forceinline__ int warp_inclusive_scan(int value) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kFullWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += before;
  }
  return value;
}

// Lists a lane's long or short jobs after those of the lanes before it, so that neighbouring tiles stay together.
template <class Real>
__device__ __forceinline__ void list_jobs(const Binning<Real>& binning, unsigned tile, int patches) {
  const int slices = patches >= kLongJob ? binning.slices_for(patches) : 0, is_short = patches > 0 && slices == 0;
  const int own = slices | is_short << 16, end = warp_inclusive_scan(own), lane = threadIdx.x % kWarpSize;
  const int total = __shfl_sync(kFullWarp, end, kWarpSize - 1) >> 16 * (lane % 2) & 0xffff;
  const unsigned first =
      lane < 2 && total > 0
          ? atomicAdd(lane == 0 ? &binning.job_counts->long_jobs : &binning.job_counts->short_jobs, total)
          : 0;
  const unsigned place = __shfl_sync(kFullWarp, first, is_short) + ((end - own) >> 16 * is_short & 0xffff);
  if (is_short) binning.short_job(place) = tile * kMaxSlices;
  for (int slice = 0; slice < slices; ++slice) binning.jobs[place + slice] = tile * kMaxSlices + slice;
}

// Reserves slots for the splits of the warp's tiles, and returns this lane's first slot. The whole warp lists the extra
// jobs of one split tile at a time.
template <class Real>
__device__ __forceinline__ unsigned list_splits(const Binning<Real>& binning, unsigned tile, int patches) {
  const int splits = binning.splits_for(patches), lane = threadIdx.x % kWarpSize;
  unsigned first_slot = 0, first_job = 0;
  // Once the count is past the limit it need not be exact, and must not overflow.
  if (splits > 1 && __ldcg(&binning.job_counts->slots) <= binning.slot_count) {
    first_slot = atomicAdd(&binning.job_counts->slots, kMaxSlices * splits);
    first_job = atomicAdd(&binning.job_counts->extra_splits, kMaxSlices * (splits - 1));
  }
  for (unsigned left = __ballot_sync(kFullWarp, splits > 1); left; left &= left - 1) {
    const int owner = __ffs(left) - 1, count = kMaxSlices * (__shfl_sync(kFullWarp, splits, owner) - 1);
    const unsigned first = __shfl_sync(kFullWarp, first_job, owner);
    for (int i = lane; i < count && first + i < binning.slot_count; i += kWarpSize)
      binning.extra_splits[first + i] = {(tile - lane + owner) * kMaxSlices + i % kMaxSlices, 1 + i / kMaxSlices};
  }
  return first_slot;
}

// One thread for each tile. It counts the tile's patches and lists its jobs.
template <class Real>
__global__ void list_jobs_kernel(const Binning<Real> binning) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  TileSummary summary{};
  if (index < binning.tile_count) {
    summary.tile = binning.tile(index);
    int* first_patches = binning.first_patches + int64_t{index} * kMaxSplitThreshold;
    constexpr int kTogether = 4;
    for (int first = 0; first < binning.words; first += kTogether) {
      unsigned words[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) words[i] = binning.patch_mask(summary.tile, first + i);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (summary.patches == 0) summary.first_word = first + i;
        for (; words[i] != 0 && summary.patches < kMaxSplitThreshold; words[i] &= words[i] - 1)
          first_patches[summary.patches++] = (first + i) * kWarpSize + __ffs(words[i]) - 1;
        summary.patches += __popc(words[i]);
      }
    }
  }
  summary.first_slot = list_splits(binning, index, summary.patches);
  if (index < binning.tile_count) binning.summaries[index] = summary;
  list_jobs(binning, index, summary.patches);
}

template <class Real>
Binning<Real> bin_patches(const Params& params, int channel_blocks, Context& context) {
  constexpr int kThreads = 128, kMaskBlocks = 32;
  Binning<Real> binning{};
  const int64_t batch = params.levels[0].map.batch;
  binning.level_count = params.level_count;
  binning.mask_count = static_cast<int>(std::min<int64_t>(batch, kImageMasks));
  int64_t tiles = 0;
  for (int level = params.level_count; level-- > 0;) {  // coarse maps have the busiest tiles, so theirs come first
    const FeatureMap& map = params.levels[level].map;
    const int down = ceil_div(map.height, kTileHeight), across = ceil_div(map.width, kTileWidth);
    binning.grids[level] = {down, across, binning.mask_count, static_cast<unsigned>(tiles)};
    binning.mask_count += down + across;
    tiles += batch * down * across;
  }
  FASTDET_CHECK(tiles <= 1 << 28, "roi_align_backward: the maps have too many pixels for one CUDA launch");
  binning.tile_count = static_cast<unsigned>(tiles);
  binning.patches_down = ceil_div(params.pooled.height, kPatch);
  binning.patches_across = ceil_div(params.pooled.width, kPatch);
  const int64_t patches = params.pooled.batch * binning.patches_down * binning.patches_across;
  FASTDET_CHECK(patches <= 1 << 30, "roi_align_backward: grad has too many bins for one CUDA launch");
  binning.patch_count = static_cast<int>(patches);
  // A warp takes its patches one after another. The less work an SM has in all, the sooner one long job sets the time.
  binning.split_threshold = std::clamp<int64_t>(patches * params.pooled.channels / (64 * context.multiprocessors),
                                                kMinSplitThreshold, kMaxSplitThreshold);
  binning.words = ceil_div(binning.patch_count, kWarpSize);
  binning.masks = context.scratch<unsigned>(int64_t{binning.mask_count} * binning.words);
  binning.patch_axes = context.scratch<PatchAxis<Real>>(2 * patches);
  binning.first_patches = context.scratch<int>(tiles * kMaxSplitThreshold);
  binning.summaries = context.scratch<TileSummary>(tiles);
  binning.job_counts = context.scratch<JobCounts>(1);
  binning.jobs = context.scratch<unsigned>(tiles * kMaxSlices);
  binning.channel_blocks = channel_blocks;
  binning.slot_count = kSlotsPerMultiprocessor * context.multiprocessors / channel_blocks;
  binning.extra_splits = context.scratch<ExtraSplit>(binning.slot_count);
  binning.arrivals = context.scratch<int>(binning.slot_count * channel_blocks);
  const dim3 grid(std::max(blocks_for(patches, kThreads), 1u), kMaskBlocks);
  launch(context, mask_kernel<Real>, grid, kThreads, 0, params, binning);
  launch(context, list_jobs_kernel<Real>, blocks_for(tiles, kWarpSize), kWarpSize, 0, binning);
  return binning;
}

}  // namespace fastdet::roi

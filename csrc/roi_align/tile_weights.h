// The steps of RoIAlign's backward that come before the sums. A block's first warp reads its job and lists the tile's
// patches in index order. The block then computes the weight of each patch's bins in each row and column of the tile,
// with a lane for each bin.
#pragma once

#include "roi_align/patches.h"

namespace fastdet::roi {

inline constexpr unsigned kNoJob = ~0u;

// A block's job. It lives in shared memory, which leaves the registers to the sums.
struct Job {
  TileSummary unlisted;  // of the patches that are not listed yet
  int slice, slices, split, splits;
  unsigned next;          // the block's next job, or `kNoJob`
  int count, next_patch;  // of `patches`
  int patches[kWarpSize * kWarpSize];
};

// Run by the first warp. A tile with fewer than kMaxSplitThreshold patches has its list already.
template <class Real>
__device__ __forceinline__ void begin_job(const Binning<Real>& binning, unsigned index, JobCounts counts, Job& job) {
  const unsigned first_short = counts.extra_splits + counts.long_jobs;
  const auto [entry, split] = index < counts.extra_splits ? binning.extra_splits[index]
                              : index < first_short       ? ExtraSplit{binning.jobs[index - counts.extra_splits], 0}
                                                          : ExtraSplit{binning.short_job(index - first_short), 0};
  const unsigned lane = threadIdx.x, tile = entry / kMaxSlices, next = index + gridDim.x;
  TileSummary summary = binning.summaries[tile];
  if (lane < kMaxSplitThreshold) job.patches[lane] = binning.first_patches[int64_t{tile} * kMaxSplitThreshold + lane];
  if (lane != 0) return;
  job.slice = entry % kMaxSlices, job.slices = binning.slices_for(summary.patches);
  job.split = split, job.splits = counts.extra_splits > 0 ? binning.splits_for(summary.patches) : 1;
  job.next_patch = split * kMaxSlices;
  job.next = next < counts.total() ? next : kNoJob;
  job.count = summary.patches < kMaxSplitThreshold ? summary.patches : 0;
  summary.patches -= job.count;
  job.unlisted = summary;
}

// Lists the patches of the next 32 words. Run by the first warp, with a lane for each word.
template <class Real>
__device__ __forceinline__ void list_patches(const Binning<Real>& binning, Job& job) {
  const int lane = threadIdx.x, index = job.unlisted.first_word + lane;
  unsigned word = binning.patch_mask(job.unlisted.tile, index);
  const int end = warp_inclusive_scan(__popc(word));
  __syncwarp();
  if (lane == kWarpSize - 1) job.count = end, job.unlisted.patches -= end, job.unlisted.first_word = index + 1;
  for (int place = end - __popc(word); word != 0; word &= word - 1)
    job.patches[place++] = index * kWarpSize + __ffs(word) - 1;
}

// A patch's weights along the rows of a tile, or along a strip of kStrip of its columns.
template <class Real>
struct StripWeights {
  alignas(16) Real weights[kPatch][kStrip];  // of each bin in each pixel
  int64_t offset;                            // in the gradient: of its first column, or its first row with any weight
  unsigned bins;                             // a bit for each that has any weight
  int first, count;                          // of the bins from the first of those to the last
  int span;                                  // the most bins that one pixel is in
  unsigned char first_bins[kStrip];          // for each pixel, the first of `span` bins that include its own
};

inline constexpr int kPatchStrips = 1 + kStrips;  // its rows, then its columns

// From the lowest set bit to the highest.
__device__ __forceinline__ Range range_of(unsigned bits) { return {max(__ffs(bits) - 1, 0), 32 - __clz(bits)}; }

template <class Real>
__device__ __forceinline__ Pack<Real, kStrip> bin_weights(const Axis<Real>& axis, int bin, Range pixels) {
  Pack<Real, kStrip> line = {};
  const Real sample_weight = 1 / axis.samples, first = static_cast<Real>(pixels.begin);
  axis.for_each_sample(bin, pixels, [&](Real position) {
#pragma unroll
    for (int i = 0; i < kStrip; ++i) line[i] += sample_weight * std::fmax(1 - std::fabs(position - first - i), Real{0});
  });
#pragma unroll
  for (int i = kTileHeight; i < kStrip; ++i) line[i] = i < pixels.end - pixels.begin ? line[i] : 0;
  return line;
}

// Fills strip `index` of a patch. Run by whole warps, with a lane for each bin of a strip.
template <class Real>
__device__ __forceinline__ void compute_weights(const PatchAxis<Real> patch_axis, int index, const Tile& tile,
                                                const FeatureMap& grad, StripWeights<Real>& strip) {
  const int lane = threadIdx.x % kWarpSize, slot = lane % kPatch;
  const Range pixels =
      index == 0 ? tile_range(tile.row, kTileHeight) : tile_range(tile.column * kStrips + index - 1, kStrip);
  Pack<Real, kStrip> line = {};
  if (patch_axis.image == tile.image && patch_axis.bins.begin + slot < patch_axis.bins.end)
    line = bin_weights(patch_axis.axis, patch_axis.bins.begin + slot, pixels);
  store_pack(strip.weights[slot], line);

  unsigned in_strip = 0, in_pixel = 0;  // the bins with a weight in any pixel, and in pixel `slot`
#pragma unroll
  for (int pixel = 0; pixel < kStrip; ++pixel) {
    const unsigned bins = __ballot_sync(kFullWarp, line[pixel] != 0);
    in_strip |= bins;
    if (pixel == slot) in_pixel = bins;
  }
  const Range own = range_of(in_pixel >> (lane - slot) & 0xff);
  int span = own.end - own.begin;
#pragma unroll
  for (int distance = kStrip / 2; distance > 0; distance /= 2)
    span = max(span, __shfl_xor_sync(kFullWarp, span, distance));
  strip.first_bins[slot] = static_cast<unsigned char>(min(own.begin, kPatch - span));
  if (slot != 0) return;
  const unsigned bins = in_strip >> lane & 0xff;
  const Range used = range_of(bins);
  strip.offset = patch_axis.offset + (index == 0 ? used.begin * grad.row_stride : 0);
  strip.bins = bins, strip.first = used.begin, strip.count = used.end - used.begin, strip.span = span;
}

}  // namespace fastdet::roi

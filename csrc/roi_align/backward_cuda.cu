// RoIAlign's backward on the GPU. It is a scatter from bins to pixels, computed as a gather: each pixel is written
// once, in either layout, so there are no float atomics and nothing to zero first. patches.h first finds the patches
// (up to 8 × 8 bins of a RoI) that touch each tile of 16 × 4 pixels, and lists the jobs.
//
// A block runs one job at a time. A warp owns the tile in a few channels, and a lane sums two of its columns in
// registers. For each batch of patches, the block computes their separable weights (tile_weights.h). Each warp then
// accumulates the gradient along y into shared memory, and from there along x into its registers.
//
// A tile with many patches is divided in two ways. Its channels are cut into slices, one for each block, whose warps
// form warp groups that have the same channels and different patches. With still more patches, several blocks divide
// each slice's patches (split-K). Patches are taken in index order, and the sums of warp groups and of splits are added
// in a fixed order, so the result repeats exactly on a given GPU. docs/design/backward-scatters.md has a diagram.
//
// Mostly bound by DRAM. With the sums left out, simulated `roi-backward` still takes two thirds of its cycles, for the
// stores. NCHW opens 2.7 times as many DRAM pages as channels-last, since a row of a tile has only 64 bytes.
#include "common/rank.h"
#include "common/shared_packs.h"
#include "roi_align/groups.h"
#include "roi_align/tile_weights.h"

namespace fastdet::roi {
namespace {

constexpr int kWarps = kMaxSlices, kThreads = kWarps * kWarpSize;
constexpr int kGroupsInWarp = kWarpSize / kStrip;
constexpr int kBatch = kThreads / kPatch / kPatchStrips;  // patches whose weights are computed together
static_assert(kBatch / kMaxSlices == 1, "splits take kMaxSlices patches at a time");

// Occupancy, in blocks for each SM. Simulated `roi-backward` takes a fifth longer with two blocks than with three. Only
// fp32 fits three: the other types' sums take more registers, and in half precision more shared memory than Turing has
// for two.
#if __CUDA_ARCH__ == 750
constexpr int kResidentHalfBlocks = 1;
#else
constexpr int kResidentHalfBlocks = 2;
#endif
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 4   ? 3
                                : sizeof(T) == 8 ? 2
                                                 : kResidentHalfBlocks;

constexpr int kRowsAhead = 2;  // rows of bins whose loads overlap

constexpr int kMinBlocksPerMultiprocessor = 8;  // for small maps that have more jobs than tiles

template <class T>
constexpr int kGroup = 16 / sizeof(T);

template <class T>
using Sums = Pack<Math<T>, kGroup<T>>;

template <class T>
using Column = Sums<T>[kTileHeight];

// A lane's column of each strip.
template <class T>
using Columns = Column<T>[kStrips];

// A warp's columns of bins, spread over the tile's rows.
template <class T>
using Stage = SharedPacks<Math<T>, kGroup<T>, kWarpSize>[kTileHeight];

template <class T>
struct Shared {
  Job job;
  union {
    struct {
      StripWeights<Math<T>> strips[kThreads / kPatch];
      Stage<T> stages[kWarps];
    } patches;
    SharedPacks<Math<T>, kGroup<T>, kThreads / 2> partial[kStrips * kTileHeight];
  };
};

// Whether the gradient of the pooled maps, and those of the levels, have channel packs.
struct Packing {
  bool loads, stores;
};

// The column and channels that a lane owns, chosen so that stores are coalesced in either layout.
struct Lane {
  int x, channel;
  int first, step;  // column `x` of this lane's channels is in lane `first + x × step`
};

template <class T>
__device__ __forceinline__ Lane lane_of(bool channels_last, int warp_of_channels) {
  const int lane = threadIdx.x % kWarpSize, step = channels_last ? kGroupsInWarp : 1;
  const int x = channels_last ? lane / kGroupsInWarp : lane % kStrip;
  const int group = channels_last ? lane % kGroupsInWarp : lane / kStrip;
  return {x, (warp_of_channels * kGroupsInWarp + group) * kGroup<T>, lane - x * step, step};
}

// Lane `x` loads column `x` of the patch's bins from `source`, so that a warp reads each value once, and spreads it
// over the tile's rows. Zero weights are skipped, so that a NaN gradient reaches only its own pixels.
template <class T>
__device__ __forceinline__ void accumulate_rows(const StripWeights<Math<T>>& strip, const FeatureMap& grad, bool packed,
                                                int channel, const T* source, Stage<T>& stage) {
  const int lane = threadIdx.x % kWarpSize;
  const Math<T>* weights = strip.weights[strip.first];
#pragma unroll 1
  for (int done = 0, count = strip.count; done < count; done += kRowsAhead, weights += kRowsAhead * kStrip) {
    Pack<T, kGroup<T>> rows[kRowsAhead];
    const auto load_rows = [&](const auto& load) {
#pragma unroll
      for (int i = 0; i < kRowsAhead; ++i, source += grad.row_stride) {
        if (i == 0 || done + i < count) rows[i] = load();
      }
    };
    packed ? load_rows([&] { return load_pack<kGroup<T>>(source); })
           : load_rows([&] { return Group<T, kGroup<T>, false>(grad, channel).load(source); });
#pragma unroll
    for (int top = 0; top < kTileHeight; top += 2) {  // two rows at a time, to save registers
      Sums<T> sums[2] = {};
      if (done > 0) sums[0] = stage[top].load(lane), sums[1] = stage[top + 1].load(lane);
#pragma unroll
      for (int i = 0; i < kRowsAhead && (i == 0 || done + i < count); ++i) {
        const auto line = load_pack<2>(weights + i * kStrip + top);
#pragma unroll
        for (int y = 0; y < 2; ++y) {
          if (line[y] != 0) add_weighted(sums[y], line[y], rows[i]);
        }
      }
      stage[top].store(lane, sums[0]), stage[top + 1].store(lane, sums[1]);
    }
  }
}

// A lane adds the columns of bins that its column of pixels is in.
template <class T>
__device__ __forceinline__ void accumulate_columns(const StripWeights<Math<T>>& strip, const Lane& lane,
                                                   const Stage<T>& stage, Column<T>& column) {
  const int first_bin = strip.first_bins[lane.x];
  const Math<T>* weights = &strip.weights[first_bin][lane.x];
  int bin = lane.first + first_bin * lane.step;
#pragma unroll 1
  for (int left = strip.span; left > 0; --left, weights += kStrip, bin += lane.step) {
    const Math<T> weight = *weights;
    if (weight == 0) continue;
#pragma unroll
    for (int y = 0; y < kTileHeight; ++y) add_weighted(column[y], weight, stage[y].load(bin));
  }
}

// Adds one warp group's patches, from `strips` up to `end`.
template <class T>
__device__ __forceinline__ void add_patches(const StripWeights<Math<T>>* strips, const StripWeights<Math<T>>* end,
                                            const Job& job, const FeatureMap& grad, bool packed, const Lane& lane,
                                            Stage<T>& stage, Columns<T>& columns) {
  const T* first = grad.at<T>(0, lane.channel, 0, lane.x);
  const unsigned own = lane.channel < grad.channels ? 1u << lane.x : 0;
#pragma unroll 1
  for (; strips < end; strips += job.slices * kPatchStrips) {
    unsigned bins = 0;
#pragma unroll
    for (int i = 1; i <= kStrips; ++i) bins |= strips[i].bins;
    if (strips[0].count == 0) continue;
    __syncwarp();
    if (bins & own) {
      const T* source = first + (strips[0].offset + strips[1].offset);
      accumulate_rows<T>(strips[0], grad, packed, lane.channel, source, stage);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStrips; ++i) accumulate_columns<T>(strips[1 + i], lane, stage, columns[i]);
  }
}

// A tree reduction: the upper half of the warps adds its sums to the lower half's, until one warp group is left.
template <class T>
__device__ __forceinline__ void reduce_warp_groups(int warp_group_threads, Shared<T>& shared, Columns<T>& columns) {
  const int thread = threadIdx.x;
#pragma unroll 1
  for (int half = kThreads / 2; half >= warp_group_threads; half /= 2) {
    __syncthreads();
    if (thread >= half && thread < 2 * half) {
#pragma unroll
      for (int i = 0; i < kStrips * kTileHeight; ++i)
        shared.partial[i].store(thread - half, columns[i / kTileHeight][i % kTileHeight]);
    }
    __syncthreads();
    if (thread < half) {
#pragma unroll
      for (int i = 0; i < kStrips * kTileHeight; ++i)
        add_weighted(columns[i / kTileHeight][i % kTileHeight], Math<T>{1}, shared.partial[i].load(thread));
    }
  }
}

template <class T>
__device__ __forceinline__ void store_columns(const Params& params, bool packed, const Tile& tile, const Lane& lane,
                                              const Columns<T>& columns) {
  const FeatureMap map = params.levels[tile.level].map;
  const int top = tile.row * kTileHeight, x = tile.column * kTileWidth + lane.x;
  if (lane.channel >= map.channels) return;
  T* target = map.at<T>(tile.image, lane.channel, top, x);
  const auto store = [&](const auto& group) {
#pragma unroll
    for (int y = 0; y < kTileHeight && top + y < map.height; ++y, target += map.row_stride) {
#pragma unroll
      for (int i = 0; i < kStrips && x + i * kStrip < map.width; ++i)
        group.store(target + i * kStrip * map.column_stride, columns[i][y]);
    }
  };
  packed ? store(Group<T, kGroup<T>, true>(map, lane.channel)) : store(Group<T, kGroup<T>, false>(map, lane.channel));
}

// The partial sums of one split, in 16-byte pieces.
template <class T>
struct SplitSums {
  static constexpr int kPieces = sizeof(Sums<T>) / sizeof(uint4);
  using Pieces = Pack<uint4, kPieces>;

  uint4 pieces[kStrips * kTileHeight * kPieces][kWarpSize];
};

// Run by the first warp. Returns true in the last of a slice's splits to finish, whose columns then hold the sum of all
// splits, added in index order.
template <class T>
__device__ __forceinline__ bool reduce_splits(const Binning<Math<T>>& binning, const Job& job, SplitSums<T>* slots,
                                              Columns<T>& columns) {
  constexpr int kPieces = SplitSums<T>::kPieces;
  using Pieces = typename SplitSums<T>::Pieces;
  const unsigned first = job.unlisted.first_slot + job.slice * job.splits, lane = threadIdx.x;
  slots += blockIdx.y * binning.slot_count + first;
#pragma unroll
  for (int i = 0; i < kStrips * kTileHeight; ++i) {
    const auto pieces = reinterpret<Pieces>(columns[i / kTileHeight][i % kTileHeight]);
#pragma unroll
    for (int k = 0; k < kPieces; ++k) slots[job.split].pieces[i * kPieces + k][lane] = pieces[k];
    columns[i / kTileHeight][i % kTileHeight] = {};
  }
  __threadfence();
  __syncwarp();
  const bool is_last =
      lane == 0 && atomicAdd(&binning.arrivals[blockIdx.y * binning.slot_count + first], 1) == job.splits - 1;
  if (!__any_sync(kFullWarp, is_last)) return false;
  __threadfence();
#pragma unroll 1
  for (int split = 0; split < job.splits; ++split) {
#pragma unroll
    for (int i = 0; i < kStrips * kTileHeight; ++i) {
      Pieces pieces;
#pragma unroll
      for (int k = 0; k < kPieces; ++k) pieces[k] = __ldcg(&slots[split].pieces[i * kPieces + k][lane]);
      add_weighted(columns[i / kTileHeight][i % kTileHeight], Math<T>{1}, reinterpret<Sums<T>>(pieces));
    }
  }
  return true;
}

// Run by the whole block, for the patches from `first`.
template <class Real>
__device__ __forceinline__ void compute_batch_weights(const Binning<Real>& binning, const FeatureMap& grad,
                                                      const Job& job, int first, StripWeights<Real>* strips) {
  const unsigned item = first * kPatchStrips + threadIdx.x / kPatch, end = job.count * kPatchStrips;
  if (!__any_sync(kFullWarp, item < end)) return;
  const int patch = job.patches[min(item, end - 1) / kPatchStrips], strip = item % kPatchStrips;
  compute_weights(binning.patch_axes[2 * patch + (strip > 0)], strip, job.unlisted.tile, grad,
                  strips[threadIdx.x / kPatch]);
}

// A block has as many warp groups as its tile has channel slices.
template <class T>
__device__ __forceinline__ Lane lane_in(const Params& params, const Job& job) {
  const unsigned warp_group_size = kWarps >> __popc(job.slices - 1);
  return lane_of<T>(params.channels_last, blockIdx.y * kWarps + job.slice * warp_group_size +
                                              (threadIdx.x / kWarpSize & (warp_group_size - 1)));
}

template <class T>
__device__ __forceinline__ void run_job(const Params& params, const Binning<Math<T>>& binning, Packing packing,
                                        SplitSums<T>* slots, Shared<T>& shared) {
  Job& job = shared.job;
  auto& [strips, stages] = shared.patches;
  const unsigned warp = threadIdx.x / kWarpSize;
  Columns<T> columns = {};
  while (job.next_patch < job.count || job.unlisted.patches > 0) {
    int first = job.next_patch;
    const bool needs_list = first >= job.count;
    __syncthreads();
    if (needs_list) {
      if (warp == 0) list_patches(binning, job);
      first = job.split * kMaxSlices;
      __syncthreads();
    }
    const int step = kBatch & -job.slices;  // the same number of patches for each warp group
    if (threadIdx.x == 0) job.next_patch = first + step * job.splits;
    compute_batch_weights(binning, params.pooled, job, first, strips);
    __syncthreads();
    const int warp_group = warp * job.slices / kWarps, batch = min(step, job.count - first);
    const Lane lane = lane_in<T>(params, job);
    if (__any_sync(kFullWarp, lane.channel < params.pooled.channels))
      add_patches<T>(strips + warp_group * kPatchStrips, strips + batch * kPatchStrips, job, params.pooled,
                     packing.loads, lane, stages[warp], columns);
  }

  const unsigned warp_group_threads = kThreads >> __popc(job.slices - 1);
  reduce_warp_groups(warp_group_threads, shared, columns);
  if (threadIdx.x < warp_group_threads && (job.splits == 1 || reduce_splits<T>(binning, job, slots, columns)))
    store_columns<T>(params, packing.stores, Tile(job.unlisted.tile), lane_in<T>(params, job), columns);
}

// Each eight blocks look at eight tiles, and zero those that no patch touches. In NCHW a block's warps take
// neighbouring tiles, to write whole cache lines. They start at the finest map, whose jobs come last.
template <class T>
__device__ __forceinline__ void zero_tiles(const Params& params, const Binning<Math<T>>& binning, bool packed) {
  const unsigned warp = threadIdx.x / kWarpSize, turn = blockIdx.x % kWarps;
  const unsigned index = blockIdx.x - turn + (params.channels_last ? turn : warp);
  if (index >= binning.tile_count) return;
  const TileSummary summary = binning.summaries[binning.tile_count - 1 - index];
  if (summary.patches > 0) return;
  const Lane lane = lane_of<T>(params.channels_last, blockIdx.y * kWarps + (params.channels_last ? warp : turn));
  store_columns<T>(params, packed, summary.tile, lane, {});
}

// Block `i` zeroes its part of the empty tiles and then does job `i`, so that DRAM has stores to do while jobs compute.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    backward_kernel(const Params params, const Binning<Math<T>> binning, Packing packing, SplitSums<T>* slots) {
  Shared<T>& shared = shared_memory<Shared<T>>();
  const JobCounts counts = binning.final_counts();
  zero_tiles<T>(params, binning, packing.stores);
  if (blockIdx.x >= counts.total()) return;
  if (threadIdx.x < kWarpSize) begin_job(binning, blockIdx.x, counts, shared.job);
  while (true) {
    __syncthreads();
    run_job<T>(params, binning, packing, slots, shared);
    const unsigned next = shared.job.next;
    if (next == kNoJob) return;
    __syncthreads();
    if (threadIdx.x < kWarpSize) begin_job(binning, next, binning.final_counts(), shared.job);
  }
}

}  // namespace

void run(const Backward& params, Context& context) {
  dispatch_floating(params.dtype, [&](auto type) {
    using T = decltype(type);
    const int channels = params.pooled.channels;
    const int channel_blocks = ceil_div(channels, kWarps * kGroupsInWarp * kGroup<T>);
    FASTDET_CHECK(channel_blocks <= kMaxGridYZ, "roi_align_backward: grad has too many channels for one CUDA launch");
    const Binning<Math<T>> binning = bin_patches<Math<T>>(params, channel_blocks, context);
    const Packing packing{params.pooled.has_channel_packs<T>(), params.channels_last && channels % kGroup<T> == 0};
    const unsigned to_fill = context.multiprocessors * kMinBlocksPerMultiprocessor, tiles = binning.tile_count;
    const dim3 grid(round_up(std::clamp(to_fill, tiles, tiles * kMaxSlices), kWarps), channel_blocks);
    launch(context, backward_kernel<T>, grid, kThreads, sizeof(Shared<T>), params, binning, packing,
           context.scratch<SplitSums<T>>(binning.slot_count * channel_blocks));
  });
}

}  // namespace fastdet::roi

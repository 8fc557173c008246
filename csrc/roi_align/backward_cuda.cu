// A block owns 8 × 8 pixels of one gradient in 32 packs of channels, and sums them in registers: a warp has a column
// of the tile and a lane a pack. It takes the RoIs that touch the tile in order and writes each pixel once, so there
// are no atomics and nothing to zero first. Bound by the bandwidth of that write, or by the busiest tile's latency.
#include "common/channel_group.h"
#include "roi_align/patches.h"

namespace fastdet::roi {
namespace {

constexpr int kThreads = kTile * kWarpSize;
constexpr int kBatch = kThreads / (2 * kPatch);  // patches weighed together, by one thread for each bin of each axis

struct Tile {
  int level, row, column;
  int64_t image;
};

// A patch as one tile sees it.
template <class Real>
struct Weights {
  alignas(16) Real rows[kPatch][kTile];  // [bin][pixel]
  Real columns[kPatch][kTile];
  bool row_counts[kPatch];  // whether the row of bins has any weight in the tile
  int64_t offset;           // of its first bin in the gradient
};

template <class T>
struct Shared {
  static constexpr int kChannels = kWarpSize * 16 / sizeof(T);
  int hits[kWarpSize * kWarpSize];  // the tile's patches among those of 32 words
  int hit_count;
  Weights<Math<T>> weights[kBatch];
  Math<T> staged[kTile][kChannels + 4];  // a row of the tile on its way to NCHW; the padding spreads it over the banks
};

__device__ __forceinline__ Tile this_tile(const Params& params, const Binning& binning) {
  int level = params.level_count - 1;
  while (level > 0 && binning.grids[level - 1].first_tile <= blockIdx.x) --level;
  const TileGrid& grid = binning.grids[level];
  const unsigned index = blockIdx.x - grid.first_tile, row = index / grid.across;
  return {level, static_cast<int>(row % grid.down), static_cast<int>(index % grid.across), row / grid.down};
}

// Run by one warp, with a lane for each word.
template <class T>
__device__ __forceinline__ void list_hits(const Binning& binning, const Tile& tile, int first_word, Shared<T>& shared) {
  const TileGrid& grid = binning.grids[tile.level];
  const int lane = threadIdx.x, index = first_word + lane;
  unsigned word = 0;
  if (index < binning.words) {
    word = binning.word(static_cast<int>(tile.image % kImageMasks), index) &
           binning.word(grid.first_mask + tile.row, index) &
           binning.word(grid.first_mask + grid.down + tile.column, index);
  }
  int end = __popc(word);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kFullWarp, end, distance);
    if (lane >= distance) end += before;
  }
  if (lane == kWarpSize - 1) shared.hit_count = end;
  for (int place = end - __popc(word); word != 0; word &= word - 1)
    shared.hits[place++] = index * kWarpSize + __ffs(word) - 1;
}

// Each thread fills one bin's weights along one axis of one patch.
template <class Real>
__device__ __forceinline__ void weigh(const Params& params, const Patch& patch, const Tile& tile,
                                      Weights<Real>& weights) {
  const int slot = threadIdx.x % kPatch;
  const bool is_row = threadIdx.x / kPatch % 2 == 0;
  const Region<Real> region = region_of<Real>(params, patch.roi);
  const Axis<Real> axis = is_row ? region.y : region.x;
  const Range bins = is_row ? patch.rows : patch.columns, pixels = tile_range(is_row ? tile.row : tile.column);
  Real* line = is_row ? weights.rows[slot] : weights.columns[slot];
#pragma unroll
  for (int i = 0; i < kTile; ++i) line[i] = 0;
  bool counts = false;
  if (region.image == tile.image && bins.begin + slot < bins.end) {
    axis.for_each_tap(bins.begin + slot, pixels, [&](Tap<Real> tap) {
      line[tap.pixel - pixels.begin] = tap.weight;
      counts = true;
    });
  }
  if (is_row) weights.row_counts[slot] = counts;
  if (is_row && slot == 0) {
    const FeatureMap& grad = params.pooled;
    weights.offset =
        patch.roi * grad.image_stride + patch.rows.begin * grad.row_stride + patch.columns.begin * grad.column_stride;
  }
}

// Sums each row of bins along x and then spreads it down the column. Every branch is uniform over a warp, and zero
// weights are skipped so that a NaN gradient reaches only its own pixels.
template <class T>
__device__ __forceinline__ void add_patch(const Weights<Math<T>>& weights, const FeatureMap& grad, int channel,
                                          ChannelGroup<T, true> (&column)[kTile]) {
  using Group = ChannelGroup<T, true>;
  constexpr int kAhead = Group::kSize == 4 ? 4 : 2;  // rows of bins whose loads overlap: as many as registers allow
  unsigned bin_rows = 0, bin_columns = 0;
#pragma unroll
  for (int bin = 0; bin < kPatch; ++bin) {
    bin_rows |= unsigned{weights.row_counts[bin]} << bin;
    bin_columns |= unsigned{weights.columns[bin][threadIdx.x / kWarpSize] != 0} << bin;
  }
  const T* patch = grad.at<T>(0, channel) + weights.offset;
  while (bin_rows != 0 && bin_columns != 0) {
    const int top = __ffs(bin_rows) - 1;
    const unsigned rows = bin_rows >> top;
    Group sums[kAhead] = {};
    for (unsigned rest = bin_columns; rest != 0; rest &= rest - 1) {
      const int x = __ffs(rest) - 1;
      const Math<T> weight = weights.columns[x][threadIdx.x / kWarpSize];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {  // an idle slot loads the first row again: a branch would serialise the loads
        const int y = rows >> i & 1 ? top + i : top;
        sums[i].add(weight, patch + y * grad.row_stride + x * grad.column_stride, grad, channel);
      }
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (!(rows >> i & 1)) continue;
#pragma unroll
      for (int y = 0; y < kTile; ++y) {
        const Math<T> weight = weights.rows[top + i][y];
        if (weight == 0) continue;
#pragma unroll
        for (int c = 0; c < Group::kSize; ++c) column[y].sums[c] += weight * sums[i].sums[c];
      }
    }
    bin_rows = rows >> kAhead << (top + kAhead);
  }
}

// Turns a row of the tile in shared memory, so that neighbouring threads write neighbouring elements in any layout.
template <class T>
__device__ __forceinline__ void store_staged(const ChannelGroup<T, true>& group, const FeatureMap& map,
                                             const Tile& tile, int y, int first_channel, Shared<T>& shared) {
  constexpr int kSize = ChannelGroup<T, true>::kSize, kChannels = Shared<T>::kChannels;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSize; ++i)
    shared.staged[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize * kSize + i] = group.sums[i];
  __syncthreads();
  const bool channels_inside = map.channel_stride == 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < kTile * kChannels; i += kThreads) {
    const int x = channels_inside ? i / kChannels : i % kTile, channel = channels_inside ? i % kChannels : i / kTile;
    if (tile.column * kTile + x < map.width && first_channel + channel < map.channels) {
      *map.at<T>(tile.image, first_channel + channel, y, tile.column * kTile + x) =
          static_cast<T>(shared.staged[x][channel]);
    }
  }
}

// `params.pooled` must have channel packs. `stores_packs` says whether the levels do.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    spread_kernel(const Params params, const Binning binning, bool stores_packs) {
  using Group = ChannelGroup<T, true>;
  Shared<T>& shared = shared_memory<Shared<T>>();
  const Tile tile = this_tile(params, binning);
  const FeatureMap& map = params.levels[tile.level].map;
  const int first_channel = blockIdx.y * Shared<T>::kChannels,
            channel = first_channel + threadIdx.x % kWarpSize * Group::kSize;
  Group column[kTile] = {};

  for (int first_word = 0; first_word < binning.words; first_word += kWarpSize) {
    __syncthreads();
    if (threadIdx.x < kWarpSize) list_hits(binning, tile, first_word, shared);
    __syncthreads();
    for (int first = 0, hits = shared.hit_count; first < hits; first += kBatch) {
      const int count = min(kBatch, hits - first), slot = threadIdx.x / (2 * kPatch);
      if (slot < count)
        weigh(params, binning.patch(params.pooled, shared.hits[first + slot]), tile, shared.weights[slot]);
      __syncthreads();
      if (channel < map.channels) {
        for (int i = 0; i < count; ++i) add_patch(shared.weights[i], params.pooled, channel, column);
      }
      __syncthreads();
    }
  }

  const int x = tile.column * kTile + threadIdx.x / kWarpSize;
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
    const int y = tile.row * kTile + i;
    if (y >= map.height) continue;
    if (!stores_packs) {
      store_staged(column[i], map, tile, y, first_channel, shared);
    } else if (x < map.width && channel < map.channels) {
      column[i].store(map.at<T>(tile.image, channel, y, x), map, channel);
    }
  }
}

template <class T>
struct Square {
  T values[kWarpSize][kWarpSize + 1];
};

// Copies a gradient into channels-last with its channels padded to whole packs, 32 channels by 32 bins a block.
template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const FeatureMap grad, const FeatureMap packed) {
  Square<T>& square = shared_memory<Square<T>>();
  const int bins = grad.height * grad.width, lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const unsigned across = ceil_div(bins, kWarpSize), down = ceil_div(packed.channels, kWarpSize);
  const int first_bin = blockIdx.x % across * kWarpSize, first_channel = blockIdx.x / across % down * kWarpSize;
  const int64_t roi = blockIdx.x / across / down;
  const int bin = first_bin + lane;
#pragma unroll
  for (int i = warp; i < kWarpSize; i += kThreads / kWarpSize) {
    const bool exists = bin < bins && first_channel + i < grad.channels;
    square.values[i][lane] =
        exists ? *grad.at<T>(roi, first_channel + i, bin / grad.width, bin % grad.width) : static_cast<T>(0.0f);
  }
  __syncthreads();
#pragma unroll
  for (int i = warp; i < kWarpSize; i += kThreads / kWarpSize) {
    if (first_bin + i < bins && first_channel + lane < packed.channels) {
      *packed.at<T>(roi, first_channel + lane, 0, first_bin + i) = square.values[lane][i];
    }
  }
}

template <class T>
FeatureMap with_channel_packs(const FeatureMap& grad, Context& context) {
  if (grad.batch == 0 || grad.has_channel_packs<T>()) return grad;
  const int channels = round_up(grad.channels, ChannelGroup<T, true>::kSize);
  const int64_t size = grad.pixels() * channels;
  const FeatureMap packed{context.scratch<T>(grad.batch * size), grad.batch, channels, grad.height, grad.width, size, 1,
                          int64_t{grad.width} * channels,        channels};
  const int64_t blocks = grad.batch * ceil_div(channels, kWarpSize) * ceil_div(grad.pixels(), kWarpSize);
  launch(context, pack_kernel<T>, blocks_for(blocks, 1), kThreads, sizeof(Square<T>), grad, packed);
  return packed;
}

}  // namespace

void run(const Backward& backward, Context& context) {
  dispatch_floating(backward.dtype, [&](auto type) {
    using T = decltype(type);
    const int channels = backward.pooled.channels, channel_blocks = ceil_div(channels, Shared<T>::kChannels);
    FASTDET_CHECK(channel_blocks <= kMaxGridYZ, "roi_align_backward: grad has too many channels for one CUDA launch");
    Params params = backward;
    params.pooled = with_channel_packs<T>(backward.pooled, context);
    const Binning binning = bin_patches<Math<T>>(params, context);
    const bool stores_packs = params.channels_last && channels % ChannelGroup<T, true>::kSize == 0;
    launch(context, spread_kernel<T>, dim3(binning.tile_count, channel_blocks), kThreads, sizeof(Shared<T>), params,
           binning, stores_packs);
  });
}

}  // namespace fastdet::roi

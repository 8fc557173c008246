// RoIAlign's forward on the GPU, in one launch for all levels. A block owns up to 16 × 16 bins of one RoI in a slice of
// the channels. Its first warp merges each bin's samples into taps (a pixel and its weight) in shared memory. A thread
// then sums one bin in a group of channels. For NCHW, the block usually sums along y first and then along x, so that
// its reads are coalesced. Each sum has one owner and a fixed order, so the result is deterministic.
//
// The grid takes all RoIs through one slice before the next, so that RoIs that overlap find their pixels in L2. Bound
// by DRAM: in the simulated `roi-forward` cases it reads each pixel about once, and is busy three quarters of the time.
// The rest is the table's 3,600 simulated cycles and the last blocks.
#include <algorithm>

#include "common/divisor.h"
#include "roi_align/groups.h"
#include "roi_align/tap_table.h"

namespace fastdet::roi {
namespace {

// Simulated cycles of `roi-forward-nchw`: 52k, against 54k with 1,024 staged sums, and 57k with 256 threads as well.
constexpr int kThreads = 128;
constexpr int kStagedSums = 512;

// Narrow slices fit L2. Simulated cycles: 53k and 52k with 2 and 4 groups in NCHW; 38k and 37k with 4 and 8 packed
// ones.
template <bool Packed>
constexpr int kSliceGroups = Packed ? 8 : 4;

// Slices are halved until there are so many blocks, or a slice is down to a quarter. Two packed groups fill a sector.
constexpr int kBlocksPerMultiprocessor = 4;

template <class T, bool Packed>
constexpr int kGroup = Packed ? 16 / sizeof(T) : 16 / sizeof(Math<T>);

template <class T, bool Packed>
using Channels = Group<T, kGroup<T, Packed>, Packed>;

template <class T, bool Packed>
using Sums = typename Channels<T, Packed>::Sums;

template <class T>
struct Shared {
  TapTable<Math<T>> table;
  alignas(16) Math<T> staged[kStagedSums * kGroup<T, false>];  // only for an NCHW output
};

// How the levels can be read.
struct Reads {
  bool small;            // whether 32 bits reach across a slice of each
  unsigned pixel_packs;  // a bit for each whose rows are whole, aligned packs of pixels
};

// What a block pools. Offsets within it have 32 bits, because a 64-bit product takes Pascal 15 instructions.
template <class T, bool Packed>
struct Slice {
  static constexpr unsigned kSize = kGroup<T, Packed>;

  const FeatureMap &map, &pooled;
  const Window& window;
  int first_channel, groups;
  const T* source;
  T* target;

  static __device__ __forceinline__ unsigned offset_of(const FeatureMap& of, unsigned channel) {
    return Packed ? channel : channel * static_cast<unsigned>(of.channel_stride);
  }

  __device__ __forceinline__ Channels<T, Packed> channels(unsigned group) const {
    return {map, static_cast<int>(first_channel + group * kSize)};
  }

  __device__ __forceinline__ void store(unsigned group, unsigned y, unsigned x, const Sums<T, Packed>& sums) const {
    const unsigned row_stride = pooled.row_stride, column_stride = pooled.column_stride;
    const unsigned offset = offset_of(pooled, group * kSize) + y * row_stride + x * column_stride;
    Channels<T, Packed>(pooled, first_channel + group * kSize).store(target + offset, sums);
  }
};

// Adds `scale` times the first `count` of `terms`. Their loads overlap.
template <class T, int N, bool Packed>
__device__ __forceinline__ void add_terms(Pack<Math<T>, N>& sums, Math<T> scale, const TermPack<Math<T>>& terms,
                                          int count, const Group<T, N, Packed>& group, const T* source,
                                          unsigned offset) {
  const T* sources[kTapsTogether];
#pragma unroll
  for (int i = 0; i < kTapsTogether; ++i) sources[i] = source + (offset + terms[i].offset);
  Pack<T, N> values[kTapsTogether] = {};
  group.load(sources, count, values);
#pragma unroll
  for (int i = 0; i < kTapsTogether; ++i) add_weighted(sums, scale * terms[i].weight, values[i]);
}

// A thread sums a bin with `add(sums, group, y, x)`. Stores are coalesced in either layout.
template <class T, bool Packed, class Add>
__device__ __forceinline__ void pool_bins(const Slice<T, Packed>& slice, bool channels_last, Status status,
                                          const Add& add) {
  const unsigned bins = slice.window.down * slice.window.across;
  const SmallDivisor inner(channels_last ? slice.groups : bins), across(slice.window.across);
  for (unsigned item = threadIdx.x; item < slice.groups * bins; item += kThreads) {
    const unsigned fast = inner.remainder(item), slow = inner.quotient(item);
    const unsigned bin = channels_last ? slow : fast, group = channels_last ? fast : slow;
    const unsigned y = across.quotient(bin), x = across.remainder(bin);
    Sums<T, Packed> sums;
#pragma unroll
    for (int i = 0; i < kGroup<T, Packed>; ++i) sums[i] = filler<Math<T>>(status);
    add(sums, group, y, x);
    slice.store(group, y, x, sums);
  }
}

template <class T, bool Packed>
__device__ __forceinline__ void pool_listed(const Slice<T, Packed>& slice, bool channels_last,
                                            const TapTable<Math<T>>& table) {
  const auto add = [&](Sums<T, Packed>& sums, unsigned group, unsigned y, unsigned x) {
    const TapList<Math<T>> rows = table.rows(slice.window, y);
    const unsigned offset = slice.offset_of(slice.map, group * slice.kSize);
#pragma unroll 1
    for (TapList<Math<T>> columns = table.columns(slice.window, x); columns.count > 0;) {
      const int count = columns.count;
      const TermPack<Math<T>> terms = columns.take();
#pragma unroll 1
      for (int i = 0; i < rows.count; ++i) {
        const Term<Math<T>> row = rows.terms[i];
        add_terms(sums, row.weight, terms, count, slice.channels(group), slice.source, offset + row.offset);
      }
    }
  };
  pool_bins(slice, channels_last, table.region.status, add);
}

// Each thread finds its taps afresh, for a RoI that overflows the table or a map that overflows 32 bits.
template <class T, bool Packed>
__device__ __forceinline__ void pool_walked(const Slice<T, Packed>& slice, bool channels_last,
                                            const Region<Math<T>>& region) {
  const FeatureMap& map = slice.map;
  const auto add = [&](Sums<T, Packed>& sums, unsigned group, unsigned y, unsigned x) {
    region.y.for_each_tap(slice.window.top + y, [&](Tap<Math<T>> row) {
      const T* line = slice.source + group * slice.kSize * map.channel_stride + row.pixel * map.row_stride;
      region.x.for_each_tap(slice.window.left + x, [&](Tap<Math<T>> column) {
        const T* pixel = line + column.pixel * map.column_stride;
        add_weighted(sums, row.weight * column.weight, slice.channels(group).load(pixel));
      });
    });
  };
  pool_bins(slice, channels_last, region.status, add);
}

// A line is a row of bins in a group of channels, before it is summed along x: it has a value for each pixel of a
// range. These are lines [first, first + count) of a slice. They are staged as a plane for each channel of the group.
struct Lines {
  unsigned first, count, left;
  SmallDivisor width, down;

  __device__ __forceinline__ unsigned plane() const { return count * width.value; }
  __device__ __forceinline__ unsigned group(unsigned index) const { return down.quotient(first + index); }
  __device__ __forceinline__ unsigned y(unsigned index) const { return down.remainder(first + index); }
};

template <class T, int N, bool Packed>
__device__ __forceinline__ Pack<Math<T>, N> sum_down(const Group<T, N, Packed>& group, const T* source, unsigned offset,
                                                     TapList<Math<T>> rows) {
  Pack<Math<T>, N> sums = {};
#pragma unroll 1
  while (rows.count > 0) {
    const int count = rows.count;
    const TermPack<Math<T>> terms = rows.take();
    add_terms(sums, Math<T>{1}, terms, count, group, source, offset);
  }
  return sums;
}

// A thread sums a pack of neighbouring pixels in one channel.
template <class T>
__device__ __forceinline__ void stage_pixel_packs(const Slice<T, false>& slice, const Lines& lines, Shared<T>& shared) {
  constexpr int kSize = kGroup<T, false>;
  const SmallDivisor packs(lines.plane() / kSize);
  const unsigned last_channel = slice.map.channels - 1 - slice.first_channel;
  for (unsigned item = threadIdx.x; item < lines.plane(); item += kThreads) {
    const unsigned place = packs.remainder(item) * kSize, line = lines.width.quotient(place);
    const unsigned channel = min(lines.group(line) * kSize + packs.quotient(item), last_channel);
    const unsigned offset = slice.offset_of(slice.map, channel) + lines.left + lines.width.remainder(place);
    const TapList<Math<T>> rows = shared.table.rows(slice.window, lines.y(line));
    store_pack(shared.staged + item * kSize, sum_down(Group<T, kSize, true>(slice.map, 0), slice.source, offset, rows));
  }
}

// A thread sums one pixel in a group of channels.
template <class T>
__device__ __forceinline__ void stage_pixels(const Slice<T, false>& slice, const Lines& lines, Shared<T>& shared) {
  for (unsigned item = threadIdx.x; item < lines.plane(); item += kThreads) {
    const unsigned line = lines.width.quotient(item), group = lines.group(line);
    const unsigned offset = slice.offset_of(slice.map, group * slice.kSize) + lines.left + lines.width.remainder(item);
    const TapList<Math<T>> rows = shared.table.rows(slice.window, lines.y(line));
    const Sums<T, false> sums = sum_down(slice.channels(group), slice.source, offset, rows);
#pragma unroll
    for (unsigned i = 0; i < slice.kSize; ++i) shared.staged[i * lines.plane() + item] = sums[i];
  }
}

template <class T>
__device__ __forceinline__ void sum_across(const Slice<T, false>& slice, const Lines& lines, const Shared<T>& shared) {
  const SmallDivisor across(slice.window.across);
  for (unsigned item = threadIdx.x; item < lines.count * across.value; item += kThreads) {
    const unsigned line = across.quotient(item), x = across.remainder(item);
    const TapList<Math<T>> columns = shared.table.columns(slice.window, x);
    Sums<T, false> sums = {};
#pragma unroll 1
    for (int tap = 0; tap < columns.count; ++tap) {
      const Term<Math<T>> term = columns.terms[tap];
      const Math<T>* staged = shared.staged + (line * lines.width.value + term.offset - lines.left);
#pragma unroll
      for (unsigned i = 0; i < slice.kSize; ++i) sums[i] += term.weight * staged[i * lines.plane()];
    }
    slice.store(lines.group(line), lines.y(line), x, sums);
  }
}

// For NCHW. Summing down before across lets a warp read along the map's rows.
template <class T>
__device__ __forceinline__ void pool_lines(const Slice<T, false>& slice, bool pixel_packs, Shared<T>& shared) {
  const Range pixels = shared.table.pixels;
  const unsigned spare = pixel_packs ? slice.kSize - 1 : 0, left = pixels.begin & ~spare;
  Lines lines{0, 0, left, SmallDivisor((pixels.end - left + spare) & ~spare), SmallDivisor(slice.window.down)};
  for (const unsigned end = slice.groups * slice.window.down; lines.first < end; lines.first += lines.count) {
    lines.count = min(lines.width.quotient(kStagedSums), end - lines.first);
    if (lines.first > 0) __syncthreads();
    pixel_packs ? stage_pixel_packs(slice, lines, shared) : stage_pixels(slice, lines, shared);
    __syncthreads();
    sum_across(slice, lines, shared);
  }
}

// Whether the bins can have weights in half the pixels that they span, and a line fits even when it is padded to packs.
template <class T>
__device__ __forceinline__ bool suits_lines(const Params& params, const Slice<T, false>& slice, Range pixels) {
  const int width = pixels.end - pixels.begin;
  const bool dense = params.sampling_ratio == 0 || width <= 4 * params.sampling_ratio * slice.window.across;
  return slice.map.column_stride == 1 && dense && width > 0 && width + 2 * slice.kSize <= kStagedSums;
}

// Blocks along x take the windows of all RoIs, and those along y and z the slices.
template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 4 : 6)
    pool_kernel(const Params params, const Window first_window, const Reads reads, int slice_groups) {
  Shared<T>& shared = shared_memory<Shared<T>>();
  const FeatureMap& pooled = params.pooled;
  const int first_group = (blockIdx.z * gridDim.y + blockIdx.y) * slice_groups;
  const int groups = min(slice_groups, ceil_div(pooled.channels, kGroup<T, Packed>) - first_group);
  if (groups <= 0) return;
  const Window window = first_window.advanced(pooled, blockIdx.x);
  if (threadIdx.x < kWarpSize) shared.table.fill(params, window);
  __syncthreads();

  const Region<Math<T>>& region = shared.table.region;
  const FeatureMap& map = params.levels[region.level].map;
  const int channel = first_group * kGroup<T, Packed>;
  T* target = pooled.at<T>(window.roi, channel, window.top, window.left);
  const Slice<T, Packed> slice{map, pooled, window, channel, groups, map.at<T>(region.image, channel), target};
  const bool channels_last = Packed || params.channels_last;
  if (!reads.small || !shared.table.fits) return pool_walked(slice, channels_last, region);
  if constexpr (!Packed) {
    if (!channels_last && suits_lines(params, slice, shared.table.pixels))
      return pool_lines(slice, reads.pixel_packs >> region.level & 1, shared);
  }
  pool_listed(slice, channels_last, shared.table);
}

template <class T>
Reads reads_of(const Params& params, int slice_channels) {
  constexpr int kPack = kGroup<T, false>;
  Reads reads{true, 0};
  for (int i = 0; i < params.level_count; ++i) {
    const FeatureMap& map = params.levels[i].map;
    const int64_t in_plane = (map.height - 1) * map.row_stride + (map.width - 1) * map.column_stride;
    reads.small &= (std::min(slice_channels, map.channels) - 1) * map.channel_stride + in_plane <= UINT32_MAX;
    const int64_t lengths = map.width | map.row_stride | map.channel_stride | map.image_stride;
    if (is_aligned(map.data, kPack * sizeof(T)) && lengths % kPack == 0) reads.pixel_packs |= 1u << i;
  }
  return reads;
}

template <class T, bool Packed>
void launch_pool(const Params& params, Context& context) {
  const FeatureMap& pooled = params.pooled;
  const auto slices_of = [&](int groups) { return ceil_div(pooled.channels, groups * kGroup<T, Packed>); };
  int groups = kSliceGroups<Packed>;
  while (4 * groups > kSliceGroups<Packed> &&
         Window::count(pooled) * slices_of(groups) < kBlocksPerMultiprocessor * context.multiprocessors)
    groups /= 2;
  const int slices = slices_of(groups), layers = ceil_div(slices, kMaxGridYZ);
  const dim3 grid(blocks_for(Window::count(pooled), 1), ceil_div(slices, layers), layers);
  const size_t shared_bytes = params.channels_last ? sizeof(TapTable<Math<T>>) : sizeof(Shared<T>);
  launch(context, pool_kernel<T, Packed>, grid, kThreads, shared_bytes, params, Window::first(pooled),
         reads_of<T>(params, groups * kGroup<T, Packed>), groups);
}

}  // namespace

void run(const Forward& params, Context& context) {
  dispatch_floating(params.dtype, [&](auto type) {
    using T = decltype(type);
    bool packed = params.channels_last;
    for (int i = 0; i < params.level_count; ++i) packed &= params.levels[i].map.has_channel_packs<T>();
    packed ? launch_pool<T, true>(params, context) : launch_pool<T, false>(params, context);
  });
}

}  // namespace fastdet::roi

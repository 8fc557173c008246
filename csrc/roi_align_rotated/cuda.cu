// RoIAlign of rotated boxes on the GPU. A first launch computes where each RoI lies on the map. It also transposes an
// NCHW input, because every later read is a 16-byte pack of channels. A thread has eight channels, so it locates a
// sample once for all eight.
//
// In forward, a block owns up to 64 bins of one RoI in 64 channels, and writes them through shared memory, coalesced in
// either layout. In backward, a warp owns one pixel in 256 channels, and gathers with no atomics. A bit mask names the
// RoIs near the pixel's tile. For each such RoI in order, the lanes compute the weights of the samples near the pixel,
// and add up the weights that belong to the same bin. Bins with a weight above 0 go into a queue, from which the warp
// loads four at a time. Each sum has one owner and a fixed order, so both directions are deterministic.
#include "common/cuda.h"

#include "roi_align_rotated/roi_align_rotated.h"

namespace fastdet::rotated_roi {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kChannelsPerThread = 8;
constexpr int kBinLanes = 8, kSlab = kBinLanes * kChannelsPerThread, kBinsAtOnce = 64;
constexpr int kForwardThreads = kBinsAtOnce * kBinLanes;
constexpr int kTile = 8;                                      // pixels on a side
constexpr int kPatchWidth = 8, kPatchHeight = kWarpSize / 8;  // samples that a warp tests at once
constexpr int kQueue = 2 * kWarpSize, kTermsAtOnce = 4;       // bins that a warp holds, and that it loads at once

template <class T>
constexpr int kPack = 16 / sizeof(T);

__device__ __forceinline__ int64_t warp_in_grid() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; }

// A dense map as `[images, pixels, channels]`.
struct Strided {
  void* data;
  int64_t image_stride, pixel_stride, channel_stride;

  Strided(void* data, int64_t pixels, int64_t channels, bool is_channels_last)
      : data(data),
        image_stride(pixels * channels),
        pixel_stride(is_channels_last ? channels : 1),
        channel_stride(is_channels_last ? 1 : pixels) {}

  template <class T>
  __device__ __forceinline__ T* at(int64_t image, int64_t pixel, int64_t channel) const {
    return static_cast<T*>(data) + image * image_stride + pixel * pixel_stride + channel * channel_stride;
  }
};

// A copy between layouts, in tiles of 32 pixels by 32 channels. Channels from `channels` to `padded` become 0.
struct Copy {
  Strided source, target;
  int64_t pixels;
  int channels, padded;
  int64_t tiles;
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <class Word>
using CopyTile = Word[kWarpSize][kWarpSize + 1];

template <class Word>
__device__ __forceinline__ void copy_tile(const Copy& copy, unsigned index) {
  auto& tile = shared_memory<CopyTile<Word>>();
  const int64_t pixels = copy.pixels;
  const int channels = copy.channels, padded = copy.padded;
  const unsigned across = ceil_div(padded, kWarpSize), down = ceil_div(pixels, kWarpSize), band = index / across;
  const unsigned image = band / down;
  const int64_t top = int64_t{band - image * down} * kWarpSize;
  const int left = (index - band * across) * kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto for_each = [&](const Strided& side, const auto& visit) {
    const bool lanes_are_channels = side.channel_stride == 1;
    int pixel = lanes_are_channels ? threadIdx.x / kWarpSize : lane,
        channel = lanes_are_channels ? lane : threadIdx.x / kWarpSize;
    Word* at = side.at<Word>(image, top + pixel, left + channel);
    const int64_t step = kWarps * (lanes_are_channels ? side.pixel_stride : side.channel_stride);
#pragma unroll
    for (int i = 0; i < kWarpSize / kWarps; ++i, at += step, (lanes_are_channels ? pixel : channel) += kWarps) {
      if (top + pixel < pixels && left + channel < padded) visit(tile[pixel][channel], at, left + channel);
    }
  };
  for_each(copy.source, [&](Word& held, const Word* at, int channel) { held = channel < channels ? *at : 0; });
  __syncthreads();
  for_each(copy.target, [&](Word& held, Word* at, int) { *at = held; });
}

template <class Word>
__global__ void __launch_bounds__(kThreads) copy_kernel(Copy copy) {
  copy_tile<Word>(copy, blockIdx.x);
}

// A map in channels_last, with its channels padded to whole packs. It uses the map's own memory if that already has
// this layout, and scratch memory otherwise.
template <class T>
class Packed {
 public:
  Packed(const FeatureMap& map, bool is_channels_last, Context& context)
      : map_(map),
        padded_(round_up(map.channels, kPack<T>)),
        is_copy_((!is_channels_last || padded_ != map.channels) && !map.is_empty()),
        original_(map.data, map.pixels(), map.channels, is_channels_last),
        packed_(is_copy_ ? context.scratch<T>(map.batch * map.pixels() * padded_) : map.data, map.pixels(), padded_,
                true) {}

  const Strided& view() const { return packed_; }
  Copy packing() const { return copy(original_, packed_, padded_); }
  Copy unpacking() const { return copy(packed_, original_, map_.channels); }

 private:
  Copy copy(const Strided& source, const Strided& target, int written) const {
    const int64_t tiles = map_.batch * ceil_div(map_.pixels(), kWarpSize) * ceil_div(written, kWarpSize);
    return {source, target, map_.pixels(), map_.channels, written, is_copy_ ? tiles : 0};
  }

  FeatureMap map_;
  int padded_;
  bool is_copy_;
  Strided original_, packed_;
};

// A pixel of a map or a bin of a gradient, and its weight in a sum.
template <class T>
struct alignas(16) Term {
  const T* pixel;  // its first channel
  Math<T> weight;
};

// The sums of a thread's eight channels. `Lanes` neighbouring threads own adjacent packs, so their loads are coalesced.
template <class T, int Lanes>
struct Sums {
  static constexpr int kPacks = kChannelsPerThread / kPack<T>, kStep = Lanes * kPack<T>;

  Math<T> values[kPacks][kPack<T>];
  int first, channels;

  __device__ __forceinline__ Sums(int slab, int channels, Math<T> start)
      : first(slab * Lanes * kChannelsPerThread + threadIdx.x % Lanes * kPack<T>), channels(channels) {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) values[i / kPack<T>][i % kPack<T>] = start;
  }

  // Adds `term(0)` to `term(Count - 1)`, with all their loads in flight at once. In place of a channel past the end, a
  // thread reads channel 0, so that no load needs a branch.
  template <int Count, class Terms>
  __device__ __forceinline__ void add(const Terms& term) {
    Pack<T> packs[Count][kPacks];
#pragma unroll
    for (int i = 0; i < Count * kPacks; ++i) {
      const int channel = first + i % kPacks * kStep;
      packs[i / kPacks][i % kPacks] = load_pack<kPack<T>>(term(i / kPacks).pixel + (channel < channels ? channel : 0));
    }
#pragma unroll
    for (int i = 0; i < Count * kPacks; ++i) {
      const Math<T> weight = term(i / kPacks).weight;
#pragma unroll
      for (int k = 0; k < kPack<T>; ++k)
        values[i % kPacks][k] += weight * static_cast<Math<T>>(packs[i / kPacks][i % kPacks][k]);
    }
  }
};

// The first blocks compute where each RoI lies on the map. Any further blocks copy the input into its packed layout.
template <class Word, class Real>
__global__ void __launch_bounds__(kThreads, 4)
    prepare_kernel(Params params, Region<Real>* __restrict__ regions, Copy packing) {
  const unsigned placing = gridDim.x - packing.tiles;
  if (blockIdx.x >= placing) return copy_tile<Word>(packing, blockIdx.x - placing);
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row < params.pooled.batch) regions[row] = region_of<Real>(params, row);
}

template <class T>
const Region<Math<T>>* prepare(const Params& params, const Packed<T>& input, Context& context) {
  auto* regions = context.scratch<Region<Math<T>>>(params.pooled.batch);
  const Copy packing = input.packing();
  launch(context, prepare_kernel<Bits<T>, Math<T>>,
         blocks_for(ceil_div(params.pooled.batch, kThreads) + packing.tiles, 1), kThreads, sizeof(CopyTile<Bits<T>>),
         params, regions, packing);
  return regions;
}

template <class Real>
using BinTile = Real[kSlab][kBinsAtOnce + 1];

template <class T, class Real = Math<T>>
__global__ void __launch_bounds__(kForwardThreads, sizeof(T) == 8 ? 1 : 2)
    forward_kernel(Params params, const Region<Real>* __restrict__ regions, Strided map, Strided pooled) {
  auto& tile = shared_memory<BinTile<Real>>();
  const unsigned slabs = ceil_div(params.map.channels, kSlab), row = blockIdx.x / slabs,
                 slab = blockIdx.x - row * slabs;
  const int first = blockIdx.y * kBinsAtOnce, bins = min(kBinsAtOnce, params.bins() - first);
  const Region<Real> region = regions[row];
  if (const int bin = threadIdx.x / kBinLanes; bin < bins) {
    Sums<T, kBinLanes> sums(slab, params.map.channels, roi::filler<Real>(region.status));
    const T* image = map.at<T>(max(region.image, 0), 0, 0);
    region.for_each_sample(params, first + bin, [&](const Taps<Real>& taps) {
      sums.template add<4>([&](int i) { return Term<T>{image + taps.pixels[i] * map.pixel_stride, taps.weights[i]}; });
    });
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) {
      tile[sums.first % kSlab + i / kPack<T> * sums.kStep + i % kPack<T>][bin] =
          sums.values[i / kPack<T>][i % kPack<T>];
    }
  }
  __syncthreads();
  // Neighbouring threads write along whichever axis is inside.
  static_assert(kSlab == kBinsAtOnce);
  const bool is_last = params.pooled_is_channels_last;
  const int channels = min(kSlab, static_cast<int>(params.map.channels - slab * kSlab));
  const int inner = threadIdx.x % kSlab, outers = is_last ? bins : channels;
  if (inner >= (is_last ? channels : bins)) return;
  const int64_t stride = is_last ? pooled.pixel_stride : pooled.channel_stride;
  T* target = pooled.at<T>(row, first, slab * kSlab) + inner;
  for (int outer = threadIdx.x / kSlab; outer < outers; outer += kForwardThreads / kSlab) {
    target[outer * stride] = static_cast<T>(is_last ? tile[inner][outer] : tile[outer][inner]);
  }
}

// For each tile of each image, a bit for each RoI that may have a sample near it.
struct TileMasks {
  unsigned* bits;  // [images, down, across, words]
  int down, across, words;

  FASTDET_HOST_DEVICE int64_t size(int64_t images) const { return images * down * across * words; }
};

// A warp for each word.
template <class Real>
__global__ void __launch_bounds__(kThreads, 1)
    mark_tiles_kernel(Params params, const Region<Real>* __restrict__ regions, TileMasks masks) {
  const int64_t word = warp_in_grid(), tile = word / masks.words, band = tile / masks.across, image = band / masks.down;
  if (image >= params.map.batch) return;
  const int64_t row = (word - tile * masks.words) * kWarpSize + threadIdx.x % kWarpSize;
  constexpr Real kMiddle = Real(kTile - 1) / 2;
  const Real x = (tile - band * masks.across) * kTile + kMiddle, y = (band - image * masks.down) * kTile + kMiddle;
  const bool is_near = row < params.pooled.batch && regions[row].image == image &&
                       !regions[row].near(x, y, kMiddle + 1, kMiddle + 1).is_empty();
  const unsigned bits = __ballot_sync(kFullWarp, is_near);
  if (threadIdx.x % kWarpSize == 0) masks.bits[word] = bits;
}

// Calls `visit(lane)`, in order, for each lane of the warp that votes.
template <class Visit>
__device__ __forceinline__ void for_each_lane(bool vote, const Visit& visit) {
  for (unsigned lanes = __ballot_sync(kFullWarp, vote); lanes; lanes &= lanes - 1) visit(__ffs(lanes) - 1);
}

// Adds up the weights of each bin's samples along one axis of a patch, and returns the bin of this lane's sample. The
// bin's first lane gets the sum, and its other lanes get 0. The axis has `Count` samples, in lanes `Stride` apart.
template <int Count, int Stride, class Real>
__device__ __forceinline__ int merge_bins(unsigned sample, unsigned per_bin, Real& weight) {
  const unsigned bin = sample / per_bin, in_bin = sample - bin * per_bin, in_patch = threadIdx.x / Stride % Count;
  const unsigned lanes_left = min(per_bin - in_bin, Count - in_patch);
#pragma unroll
  for (unsigned distance = 1; distance < Count && distance < per_bin; distance *= 2) {
    const Real further = __shfl_down_sync(kFullWarp, weight, distance * Stride);
    if (distance < lanes_left) weight += further;
  }
  if (in_bin > 0 && in_patch > 0) weight = 0;
  return bin;
}

template <class T>
using Queues = Term<T>[kWarps][kQueue];

template <class T, class Real = Math<T>>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(Params params, const Region<Real>* __restrict__ regions,
                                                               TileMasks masks, Strided grad, Strided map) {
  const int slabs = ceil_div(params.map.channels, kWarpSize * kChannelsPerThread), lane = threadIdx.x % kWarpSize;
  const int64_t pixel = warp_in_grid() / slabs, line = pixel / params.map.width, image = line / params.map.height;
  if (image >= params.map.batch) return;
  const int x = pixel - line * params.map.width, y = line - image * params.map.height;
  Sums<T, kWarpSize> sums(warp_in_grid() - pixel * slabs, params.map.channels, 0);

  Term<T>* queue = shared_memory<Queues<T>>()[threadIdx.x / kWarpSize];
  int queued = 0;

  const auto add_queued = [&] {
    __syncwarp();
    int i = 0;
#pragma unroll 1
    for (; i + kTermsAtOnce <= queued; i += kTermsAtOnce)
      sums.template add<kTermsAtOnce>([&](int k) { return queue[i + k]; });
#pragma unroll 1
    for (; i < queued; ++i) sums.template add<1>([&](int) { return queue[i]; });
    __syncwarp();
    queued = 0;
  };

  const auto add_roi = [&](int row, const Samples& near) {
    const Region<Real> region = regions[row];
    for (int top = near.y.begin; top < near.y.end; top += kPatchHeight) {
      for (int left = near.x.begin; left < near.x.end; left += kPatchWidth) {
        const int column = left + lane % kPatchWidth, sample_row = top + lane / kPatchWidth;
        Real weight = 0;
        if (column < near.x.end && sample_row < near.y.end) {
          region.locate(params.map, column, sample_row, [&](const Between<Real>& across, const Between<Real>& down) {
            weight = down.weight_of(y) * region.sample_weight * across.weight_of(x);
          });
        }
        const int bin_column = merge_bins<kPatchWidth, 1>(column, region.across.per_bin, weight);
        const int bin_row = merge_bins<kPatchHeight, kPatchWidth>(sample_row, region.down.per_bin, weight);
        const unsigned lanes = __ballot_sync(kFullWarp, weight > 0);
        if (weight > 0) {
          queue[queued + __popc(lanes & ((1u << lane) - 1))] = {
              grad.at<T>(row, bin_row * params.pooled.width + bin_column, 0), weight};
        }
        queued += __popc(lanes);
        if (queued > kQueue - kWarpSize) add_queued();
      }
    }
  };

  const unsigned* words = masks.bits + ((image * masks.down + y / kTile) * masks.across + x / kTile) * masks.words;
  for (int first = 0; first < masks.words; first += kWarpSize) {
    const unsigned own_word = first + lane < masks.words ? words[first + lane] : 0;
    for_each_lane(own_word != 0, [&](int word) {
      const int first_row = (first + word) * kWarpSize;
      Samples near{};
      if (__shfl_sync(kFullWarp, own_word, word) >> lane & 1) near = regions[first_row + lane].near(x, y, 1, 1);
      for_each_lane(!near.is_empty(), [&](int source) {
        const auto shared = [&](Range own) {
          return Range{__shfl_sync(kFullWarp, own.begin, source), __shfl_sync(kFullWarp, own.end, source)};
        };
        add_roi(first_row + source, Samples{shared(near.x), shared(near.y)});
      });
    });
  }
  add_queued();

#pragma unroll
  for (int k = 0; k < sums.kPacks; ++k) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) pack[i] = static_cast<T>(sums.values[k][i]);
    const int channel = sums.first + k * sums.kStep;
    if (channel < sums.channels) store_pack(map.at<T>(0, pixel, channel), pack);
  }
}

}  // namespace

void run(const Forward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    const FeatureMap& pooled = params.pooled;
    const Packed<T> map(params.map, params.map_is_channels_last, context);
    const dim3 grid(blocks_for(pooled.batch * ceil_div(pooled.channels, kSlab), 1),
                    blocks_for(params.bins(), kBinsAtOnce));
    launch(context, forward_kernel<T>, grid, kForwardThreads, sizeof(BinTile<Math<T>>), Params(params),
           prepare(params, map, context), map.view(),
           Strided(pooled.data, pooled.pixels(), pooled.channels, params.pooled_is_channels_last));
  });
}

void run(const Backward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    const FeatureMap& map = params.map;
    if (params.pooled.batch == 0)
      return fill_bytes(context, map.data, 0, map.batch * map.pixels() * map.channels * sizeof(T));
    const Packed<T> grad(params.pooled, params.pooled_is_channels_last, context);
    const auto* regions = prepare(params, grad, context);
    TileMasks masks{nullptr, ceil_div(map.height, kTile), ceil_div(map.width, kTile),
                    static_cast<int>(ceil_div(params.pooled.batch, kWarpSize))};
    masks.bits = context.scratch<unsigned>(masks.size(map.batch));
    launch(context, mark_tiles_kernel<Math<T>>, blocks_for(masks.size(map.batch), kWarps), kThreads, 0, Params(params),
           regions, masks);
    const Packed<T> gradient(map, params.map_is_channels_last, context);
    const int64_t warps = map.batch * map.pixels() * ceil_div(map.channels, kWarpSize * kChannelsPerThread);
    launch(context, backward_kernel<T>, blocks_for(warps, kWarps), kThreads, sizeof(Queues<T>), Params(params), regions,
           masks, grad.view(), gradient.view());
    if (const Copy copy = gradient.unpacking(); copy.tiles > 0)
      launch(context, copy_kernel<Bits<T>>, blocks_for(copy.tiles, 1), kThreads, sizeof(CopyTile<Bits<T>>), copy);
  });
}

}  // namespace fastdet::rotated_roi

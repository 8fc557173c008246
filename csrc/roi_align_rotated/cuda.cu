// RoIAlign of rotated boxes on the GPU. Every read is a 16-byte pack of channels, so an NCHW tensor is first
// transposed. A small launch places each RoI on the map. A thread has eight channels, so it locates a sample once for
// all eight.
//
// In forward, a block owns up to 64 bins of one RoI in 64 channels, and writes them through shared memory, coalesced in
// either layout. In backward, a warp owns one pixel in 256 channels, and gathers with no atomics. A bit mask names the
// RoIs near the pixel's tile. For each of them in order, the lanes compute the weights of the few samples near the
// pixel, and the warp adds those that are not zero. Each sum has one owner and a fixed order, so both are
// deterministic.
#include "common/cuda.h"

#include "roi_align_rotated/roi_align_rotated.h"

namespace fastdet::rotated_roi {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kChannelsPerThread = 8;
constexpr int kBinLanes = 8, kSlab = kBinLanes * kChannelsPerThread, kBinsAtOnce = 64;
constexpr int kTile = 8;                                      // pixels on a side
constexpr int kPatchWidth = 8, kPatchHeight = kWarpSize / 8;  // samples that a warp tests at once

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

// A block moves 32 pixels of 32 channels. Channels from `channels` to `padded` become 0.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(Strided source, Strided target, int64_t pixels, int channels, int padded) {
  auto& tile = shared_memory<Word[kWarpSize][kWarpSize + 1]>();
  const unsigned across = ceil_div(padded, kWarpSize), down = ceil_div(pixels, kWarpSize), band = blockIdx.x / across;
  const unsigned image = band / down;
  const int64_t top = int64_t{band - image * down} * kWarpSize;
  const int left = (blockIdx.x - band * across) * kWarpSize, lane = threadIdx.x % kWarpSize;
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
  for_each(source, [&](Word& held, const Word* at, int channel) { held = channel < channels ? *at : 0; });
  __syncthreads();
  for_each(target, [&](Word& held, Word* at, int) { *at = held; });
}

// A map with whole packs of channels inside. Unless the map is so already, this is scratch memory of the same shape.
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
  void read(Context& context) const { copy(original_, packed_, padded_, context); }
  void write(Context& context) const { copy(packed_, original_, map_.channels, context); }

 private:
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

  void copy(const Strided& source, const Strided& target, int written, Context& context) const {
    if (!is_copy_) return;
    const int64_t tiles = map_.batch * ceil_div(map_.pixels(), kWarpSize) * ceil_div(written, kWarpSize);
    launch(context, copy_kernel<Word>, blocks_for(tiles, 1), kThreads, sizeof(Word) * kWarpSize * (kWarpSize + 1),
           source, target, map_.pixels(), map_.channels, written);
  }

  FeatureMap map_;
  int padded_;
  bool is_copy_;
  Strided original_, packed_;
};

// A thread's eight sums, of which `Lanes` neighbouring threads have neighbouring packs.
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

  // `source` is this thread's first channel of a pixel.
  __device__ __forceinline__ void add(const T* source, Math<T> weight) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (first + k * kStep >= channels) break;
      const Pack<T> pack = load_pack<kPack<T>>(source + k * kStep);
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) values[k][i] += weight * static_cast<Math<T>>(pack[i]);
    }
  }
};

template <class Real>
__global__ void __launch_bounds__(kThreads, 1) place_kernel(Params params, Region<Real>* __restrict__ regions) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row < params.pooled.batch) regions[row] = region_of<Real>(params, row);
}

template <class Real>
const Region<Real>* place(const Params& params, Context& context) {
  auto* regions = context.scratch<Region<Real>>(params.pooled.batch);
  launch(context, place_kernel<Real>, blocks_for(params.pooled.batch, kThreads), kThreads, 0, params, regions);
  return regions;
}

template <class Real>
using BinTile = Real[kSlab][kBinsAtOnce + 1];

template <class T, class Real = Math<T>>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(Params params, const Region<Real>* __restrict__ regions, Strided map, Strided pooled) {
  auto& tile = shared_memory<BinTile<Real>>();
  const unsigned slabs = ceil_div(params.map.channels, kSlab), row = blockIdx.x / slabs,
                 slab = blockIdx.x - row * slabs;
  const int first = blockIdx.y * kBinsAtOnce, bins = min(kBinsAtOnce, params.bins() - first);
  const Region<Real> region = regions[row];
  for (int bin = threadIdx.x / kBinLanes; bin < bins; bin += kThreads / kBinLanes) {
    Sums<T, kBinLanes> sums(slab, params.map.channels, roi::filler<Real>(region.status));
    const T* image = map.at<T>(max(region.image, 0), 0, sums.first);
    region.for_each_sample(params, first + bin, [&](const Taps<Real>& taps) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.add(image + taps.pixels[i] * map.pixel_stride, taps.weights[i]);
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
  for (int outer = threadIdx.x / kSlab; outer < outers; outer += kThreads / kSlab) {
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

template <class T, class Real = Math<T>>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(Params params, const Region<Real>* __restrict__ regions,
                                                               TileMasks masks, Strided grad, Strided map) {
  const int slabs = ceil_div(params.map.channels, kWarpSize * kChannelsPerThread), lane = threadIdx.x % kWarpSize;
  const int64_t pixel = warp_in_grid() / slabs, line = pixel / params.map.width, image = line / params.map.height;
  if (image >= params.map.batch) return;
  const int x = pixel - line * params.map.width, y = line - image * params.map.height;
  Sums<T, kWarpSize> sums(warp_in_grid() - pixel * slabs, params.map.channels, 0);

  const auto add_roi = [&](int row, const Samples& near) {
    const Region<Real> region = regions[row];
    const T* bins = grad.at<T>(row, 0, sums.first);
    for (int top = near.y.begin; top < near.y.end; top += kPatchHeight) {
      for (int left = near.x.begin; left < near.x.end; left += kPatchWidth) {
        const int column = left + lane % kPatchWidth, sample_row = top + lane / kPatchWidth;
        Real weight = 0;
        if (column < near.x.end && sample_row < near.y.end) {
          region.locate(params.map, column, sample_row, [&](const Between<Real>& across, const Between<Real>& down) {
            weight = down.weight_of(y) * region.sample_weight * across.weight_of(x);
          });
        }
        const int bin =
            unsigned(sample_row) / region.down.per_bin * params.pooled.width + unsigned(column) / region.across.per_bin;
        for_each_lane(weight > 0, [&](int source) {
          const T* given = bins + __shfl_sync(kFullWarp, bin, source) * grad.pixel_stride;
          sums.add(given, __shfl_sync(kFullWarp, weight, source));
        });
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
    map.read(context);
    const dim3 grid(blocks_for(pooled.batch * ceil_div(pooled.channels, kSlab), 1),
                    blocks_for(params.bins(), kBinsAtOnce));
    launch(context, forward_kernel<T>, grid, kThreads, sizeof(BinTile<Math<T>>), Params(params),
           place<Math<T>>(params, context), map.view(),
           Strided(pooled.data, pooled.pixels(), pooled.channels, params.pooled_is_channels_last));
  });
}

void run(const Backward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    const FeatureMap& map = params.map;
    if (params.pooled.batch == 0)
      return fill_bytes(context, map.data, 0, map.batch * map.pixels() * map.channels * sizeof(T));
    const auto* regions = place<Math<T>>(params, context);
    TileMasks masks{nullptr, ceil_div(map.height, kTile), ceil_div(map.width, kTile),
                    static_cast<int>(ceil_div(params.pooled.batch, kWarpSize))};
    masks.bits = context.scratch<unsigned>(masks.size(map.batch));
    launch(context, mark_tiles_kernel<Math<T>>, blocks_for(masks.size(map.batch), kWarps), kThreads, 0, Params(params),
           regions, masks);
    const Packed<T> grad(params.pooled, params.pooled_is_channels_last, context);
    const Packed<T> gradient(map, params.map_is_channels_last, context);
    grad.read(context);
    const int64_t warps = map.batch * map.pixels() * ceil_div(map.channels, kWarpSize * kChannelsPerThread);
    launch(context, backward_kernel<T>, blocks_for(warps, kWarps), kThreads, 0, Params(params), regions, masks,
           grad.view(), gradient.view());
    gradient.write(context);
  });
}

}  // namespace fastdet::rotated_roi

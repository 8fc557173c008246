// One launch each way. Every part has its own range of blocks, so a block either copies or interpolates. All kernels
// are bound by bandwidth: a thread finds its coordinates once and then moves several 16-byte packs.
#include <algorithm>

#include "common/channel_group.h"
#include "upsample_concat/upsample_concat.h"

namespace fastdet::upsample {
namespace {

constexpr int kThreads = 256;
constexpr int kSteps = 4;      // packs that a forward thread writes
constexpr int kMaxParts = 16;  // in one launch, whose arguments must fit 4 KB

// A part's work in one image is a grid of `rows` × `columns` items, and a block takes neighbouring items of one row.
struct Extent {
  int64_t rows, columns;
};

template <class T>
struct Job {
  Pair<T> pair;
  int64_t columns;
  unsigned first_block, blocks_per_row, rows;
  bool is_packed;  // planar kernel only: a copy can load whole packs
};

template <class T>
struct Jobs {
  Job<T> list[kMaxParts];
  int count;
};

struct Item {
  int job;
  unsigned image, row;
  int64_t column;
};

template <class T>
__device__ __forceinline__ Item this_item(const Jobs<T>& jobs) {
  int index = 0;
  while (index + 1 < jobs.count && jobs.list[index + 1].first_block <= blockIdx.x) ++index;
  const Job<T>& job = jobs.list[index];
  const unsigned block = blockIdx.x - job.first_block, row = block / job.blocks_per_row;
  return {index, row / job.rows, row % job.rows, int64_t{block % job.blocks_per_row} * kThreads + threadIdx.x};
}

template <class Real>
__device__ __forceinline__ Real mix(Real low, Real high, Real fraction) {
  return (1 - fraction) * low + fraction * high;
}

template <class T, class Real>
__device__ __forceinline__ T bilinear(T top_left, T top_right, T bottom_left, T bottom_right, Real x, Real y) {
  return static_cast<T>(mix(mix<Real>(top_left, top_right, x), mix<Real>(bottom_left, bottom_right, x), y));
}

// Channels-last output. A thread owns N channels of one column, in kSteps rows.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) join_pixels_kernel(const Jobs<T> jobs) {
  const Item item = this_item(jobs);
  if (item.column >= jobs.list[item.job].columns) return;
  const Pair<T>& pair = jobs.list[item.job].pair;
  const unsigned packs = pair.part.channels / N;
  const int x = static_cast<int>(item.column / packs), channel = static_cast<int>(item.column % packs) * N;
  const Blend<Math<T>> across = pair.x.blend(x);
  const auto load = [&](int row, int column) {
    return load_pack<N>(pair.part.template at<T>(item.image, channel, row, column));
  };

  Pack<T, N> packs_out[kSteps];  // every load is issued before the first store, which might alias it
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int y = min(static_cast<int>(item.row) * kSteps + step, pair.joined.height - 1);
    if (pair.is_copy()) {
      packs_out[step] = load(y, x);
      continue;
    }
    const Blend<Math<T>> down = pair.y.blend(y);
    const Pack<T, N> a = load(down.low, across.low), b = load(down.low, across.high);
    const Pack<T, N> c = load(down.high, across.low), d = load(down.high, across.high);
#pragma unroll
    for (int i = 0; i < N; ++i) packs_out[step][i] = bilinear(a[i], b[i], c[i], d[i], across.fraction, down.fraction);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int y = item.row * kSteps + step;
    if (y < pair.joined.height) store_pack(pair.joined.template at<T>(item.image, channel, y, x), packs_out[step]);
  }
}

// nvcc turns a plain store of a pack that was filled on two branches into one store for each element.
template <class T, int N>
__device__ __forceinline__ void store_unsplit(T* target, const Pack<T, N>& pack) {
  if constexpr (N == 1) {
    *target = pack[0];
  } else {
    __stwb(reinterpret_cast<uint4*>(target), __builtin_bit_cast(uint4, pack));
  }
}

// NCHW output. N planes hold a whole number of packs whatever their size, so a thread owns one pack of such a group,
// and the same pack, with the same coordinates, of the next kSteps - 1 groups.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) join_planes_kernel(const Jobs<T> jobs) {
  const Item item = this_item(jobs);
  const Job<T>& job = jobs.list[item.job];
  if (item.column >= job.columns) return;
  const Pair<T>& pair = job.pair;
  const FeatureMap& part = pair.part;
  const int first_channel = item.row * kSteps * N;
  const int64_t pixels = pair.joined.pixels(), first = first_channel * pixels + item.column * N;
  const auto exists = [&](int step) { return first + step * N * pixels < part.channels * pixels; };
  if (!exists(0)) return;

  Pack<T, N> packs[kSteps];
  if (job.is_packed) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (exists(step)) packs[step] = load_pack<N>(part.at<T>(item.image) + first + step * N * pixels);
    }
  } else {
    const int64_t row = item.column * N / pair.joined.width;
    int x = static_cast<int>(item.column * N - row * pair.joined.width);
    int y = static_cast<int>(row) % pair.joined.height,
        channel = first_channel + static_cast<int>(row) / pair.joined.height;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Blend<Math<T>> down = pair.y.blend(y), across = pair.x.blend(x);
      const T* corner = part.at<T>(item.image, channel, down.low, across.low);
      const int64_t right = across.high > across.low ? part.column_stride : 0;
      const int64_t below = down.high > down.low ? part.row_stride : 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const T* at = corner + (exists(step) ? step * N * part.channel_stride : 0);
        packs[step][i] = pair.is_copy()
                             ? *at
                             : bilinear(*at, at[right], at[below], at[below + right], across.fraction, down.fraction);
      }
      if (++x == pair.joined.width) x = 0, ++y;
      if (y == pair.joined.height) y = 0, ++channel;
    }
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (exists(step)) store_unsplit(pair.joined.template at<T>(item.image) + first + step * N * pixels, packs[step]);
  }
}

// A thread owns a group of channels of one input pixel, and gathers the gradients of the output pixels that read it.
// Neighbouring threads take neighbouring channels in channels-last, and otherwise neighbouring pixels.
template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads) gather_kernel(const Jobs<T> jobs, bool channels_last) {
  using Group = ChannelGroup<T, Packed>;
  const Item item = this_item(jobs);
  if (item.column >= jobs.list[item.job].columns) return;
  const Pair<T>& pair = jobs.list[item.job].pair;
  const FeatureMap &part = pair.part, &grad = pair.joined;
  const int inner = channels_last ? Group::count(part.channels) : part.width;
  const int fast = static_cast<int>(item.column % inner), slow = static_cast<int>(item.column / inner);
  const int channel = (channels_last ? fast : item.row) * Group::kSize;
  const int y = channels_last ? item.row : slow, x = channels_last ? slow : fast;

  const int left = pair.x.first_output(x - 1), right = pair.x.first_output(x + 1);
  Group sum{};
  for (int row = pair.y.first_output(y - 1), bottom = pair.y.first_output(y + 1); row < bottom; ++row) {
    const Math<T> row_weight = pair.y.weight(row, y);
#pragma unroll 4
    for (int column = left; column < right; ++column) {
      const Math<T> weight = row_weight * pair.x.weight(column, x);
      if (weight != 0) sum.add(weight, grad.at<T>(item.image, channel, row, column), grad, channel);
    }
  }
  sum.store(part.at<T>(item.image, channel, y, x), part, channel);
}

template <class T>
bool is_flat_and_aligned(const FeatureMap& map) {
  constexpr int kPack = 16 / sizeof(T);
  return map.column_stride == 1 && map.row_stride == map.width && map.channel_stride == map.pixels() &&
         is_aligned(map.data) && (map.image_stride | map.channels * map.pixels()) % kPack == 0;
}

template <class T>
class Launcher {
  static constexpr int kPack = 16 / sizeof(T);

 public:
  Launcher(const Params& params, Context& context) : params_(params), context_(context) {
    for (const Part& part : params.parts) pairs_.emplace_back(params, part);
  }

  void forward() {
    if (params_.channels_last) return has_channel_packs() ? join_pixels<kPack>() : join_pixels<1>();
    const bool packs =
        std::ranges::all_of(pairs_, [](const Pair<T>& pair) { return is_flat_and_aligned<T>(pair.joined); });
    packs ? join_planes<kPack>() : join_planes<1>();
  }

  void backward() { params_.channels_last&& has_channel_packs() ? gather<true>() : gather<false>(); }

 private:
  bool has_channel_packs() const {
    return std::ranges::all_of(pairs_, [](const Pair<T>& pair) {
      return pair.part.template has_channel_packs<T>() && pair.joined.template has_channel_packs<T>();
    });
  }

  template <int N>
  void join_pixels() {
    launch_parts(join_pixels_kernel<T, N>, [](const FeatureMap&, const FeatureMap& joined) {
      return Extent{ceil_div(joined.height, kSteps), int64_t{joined.width} * (joined.channels / N)};
    });
  }

  template <int N>
  void join_planes() {
    launch_parts(join_planes_kernel<T, N>, [](const FeatureMap&, const FeatureMap& joined) {
      return Extent{ceil_div(joined.channels, kSteps * N), joined.pixels()};
    });
  }

  template <bool Packed>
  void gather() {
    const auto extent_of = [&](const FeatureMap& part, const FeatureMap&) {
      const int64_t groups = ChannelGroup<T, Packed>::count(part.channels);
      return params_.channels_last ? Extent{part.height, part.width * groups} : Extent{groups, part.pixels()};
    };
    launch_parts(gather_kernel<T, Packed>, extent_of, params_.channels_last);
  }

  template <class Kernel, class ExtentOf, class... Arguments>
  void launch_parts(Kernel kernel, const ExtentOf& extent_of, Arguments... arguments) {
    for (size_t first = 0; first < pairs_.size(); first += kMaxParts) {
      Jobs<T> jobs{};
      int64_t blocks = 0;
      for (size_t i = first; i < std::min(first + kMaxParts, pairs_.size()); ++i) {
        const Pair<T>& pair = pairs_[i];
        const Extent extent = extent_of(pair.part, pair.joined);
        const unsigned blocks_per_row = blocks_for(extent.columns, kThreads);
        jobs.list[jobs.count++] = {pair,
                                   extent.columns,
                                   static_cast<unsigned>(blocks),
                                   blocks_per_row,
                                   static_cast<unsigned>(extent.rows),
                                   pair.is_copy() && is_flat_and_aligned<T>(pair.part)};
        blocks += pair.part.batch * extent.rows * blocks_per_row;
      }
      launch(context_, kernel, blocks_for(blocks, 1), kThreads, 0, jobs, arguments...);
    }
  }

  const Params& params_;
  Context& context_;
  std::vector<Pair<T>> pairs_;
};

}  // namespace

void run(const Forward& params, Context& context) {
  dispatch_floating(params.dtype, [&](auto type) { Launcher<decltype(type)>(params, context).forward(); });
}

void run(const Backward& params, Context& context) {
  dispatch_floating(params.dtype, [&](auto type) { Launcher<decltype(type)>(params, context).backward(); });
}

}  // namespace fastdet::upsample

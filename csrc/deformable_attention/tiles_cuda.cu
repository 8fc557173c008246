// Deformable attention's gradient of `value` on the GPU. A block is one warp, which owns one task (tiles.h) in up to 32
// channels and keeps the tile's sums in shared memory. It reads the task's bitmap, queues the samples that touch the
// tile, adds them in the order of their numbers, and stores the tile. A second launch adds the splits in order. Every
// sum has a fixed order, so the result is deterministic.
//
// Of a sample's four corners, exactly one is in an even column and an even row, one in an odd column and an even row,
// and so on. Each of the warp's four subwarps owns the pixels of one such parity. So all lanes work on every sample,
// and no two ever add to the same sum.
#include "deformable_attention/tiles.h"

namespace fastdet::attention {
namespace {

constexpr int kSlots = kTileWidth * kTileHeight / 4;  // pixels of one parity
constexpr int kQueue = 2 * kWarpSize;
constexpr int kGroupsInFlight = 4, kGradsInFlight = 8;
constexpr int kReduceThreads = 256;

// The most samples that a task should get on average: 173 for 300 queries of 4 points, and 1,414 for 20,000. Long tasks
// leave SMs idle, and short ones are all overhead: with 64, attention-backward-encoder takes 904k simulated cycles.
int64_t samples_per_task(int64_t map_samples) { return 5 * std::sqrt(static_cast<double>(map_samples)); }

struct Task {
  int64_t image;
  int head, channel;  // this lane's first
  int level_index, split;
  int left, top;
  const unsigned* bitmap;
};

__device__ __forceinline__ Task own_task(const Params& p, const Tiles& tiles, int pack) {
  const unsigned slices = ceil_div(p.channels, kSubwarpSize * pack), columns = slices * p.heads;
  const unsigned column = blockIdx.x % columns, rest = blockIdx.x / columns;
  const int image = rest / tiles.tasks, head = column / slices;
  int task = tiles.tasks - 1 - rest % tiles.tasks, level = 0;  // the last levels have the longest tasks
  while (level + 1 < p.level_count && task >= tiles.levels[level + 1].first_task) ++level;
  const LevelTiles own = tiles.levels[level];
  task -= own.first_task;
  const unsigned tile = task >> own.split_bits;
  return {image,
          head,
          static_cast<int>(column % slices * kSubwarpSize + threadIdx.x % kSubwarpSize) * pack,
          level,
          task & ((1 << own.split_bits) - 1),
          static_cast<int>(tile % own.across) * kTileWidth,
          static_cast<int>(tile / own.across) * kTileHeight,
          tiles.bitmap + (int64_t{image} * p.heads + head) * tiles.words + own.first_word + int64_t{task} * own.words};
}

template <class Real, int N>
struct TileShared {
  Pack<Real, N> sums[kSlots][kWarpSize];
  // The samples that wait to be added. For each parity, the corner's weight and its slot, or kSlots outside the tile.
  alignas(16) Real weights[4][kQueue];
  alignas(16) int grads[kQueue];  // offsets within the image
  alignas(16) uint8_t slots[4][kQueue];
};

// One warp's sums. All lanes call each method together.
template <class T, int N, class Real = Math<T>>
class TileSums {
 public:
  // `grad` points to this lane's channels of the image's first query. A lane that is not `active` has none.
  __device__ __forceinline__ TileSums(const T* grad, bool active) : grad_(grad), active_(active) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) shared_.sums[slot][lane_] = {};
  }

  // Each lane brings a sample, whose cell is counted from the tile's corner.
  __device__ __forceinline__ void enqueue(const Cell<Real>& cell, Real weight, int grad_offset) {
    const bool touches = cell.x >= -1 && cell.x < kTileWidth && cell.y >= -1 && cell.y < kTileHeight;
    const unsigned touching = __ballot_sync(kFullWarp, touches);
    if (touches) {
      const int place = queued_ + __popc(touching & ((1u << lane_) - 1));
      shared_.grads[place] = grad_offset;
#pragma unroll
      for (int parity = 0; parity < 4; ++parity) {
        const int right = (cell.x ^ parity) & 1, down = (cell.y ^ parity / 2) & 1;
        const unsigned x = cell.x + right, y = cell.y + down;
        shared_.weights[parity][place] =
            weight * (right ? cell.right : 1 - cell.right) * (down ? cell.down : 1 - cell.down);
        shared_.slots[parity][place] = x < kTileWidth && y < kTileHeight ? y / 2 * (kTileWidth / 2) + x / 2 : kSlots;
      }
    }
    queued_ += __popc(touching);
    if (queued_ > kQueue - kWarpSize) flush();
  }

  __device__ __forceinline__ void flush() {
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < queued_; first += kGradsInFlight) {
      const auto offsets = load_pack<kGradsInFlight>(shared_.grads + first);
      const auto weights = load_pack<kGradsInFlight>(shared_.weights[parity_] + first);
      const auto slots = load_pack<kGradsInFlight>(shared_.slots[parity_] + first);
      Pack<T, N> grads[kGradsInFlight];
#pragma unroll
      for (int k = 0; k < kGradsInFlight; ++k) grads[k] = load_if<N>(active_ && first + k < queued_, grad_, offsets[k]);
#pragma unroll
      for (int k = 0; k < kGradsInFlight; ++k) {
        if (first + k >= queued_ || slots[k] == kSlots) continue;
        Pack<Real, N> sum = shared_.sums[slots[k]][lane_];
#pragma unroll
        for (int i = 0; i < N; ++i) sum[i] += weights[k] * static_cast<Real>(grads[k][i]);
        shared_.sums[slots[k]][lane_] = sum;
      }
    }
    queued_ = 0;
    __syncwarp();
  }

  // `map` points to this lane's channels of the level's first pixel.
  template <class To>
  __device__ __forceinline__ void store(To* map, const Task& task, const Level& level, int pixel_stride) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int x = task.left + slot % (kTileWidth / 2) * 2 + parity_ % 2;
      const int y = task.top + slot / (kTileWidth / 2) * 2 + parity_ / 2;
      const Pack<Real, N> sum = shared_.sums[slot][lane_];
      Pack<To, N> rounded;
#pragma unroll
      for (int i = 0; i < N; ++i) rounded[i] = static_cast<To>(sum[i]);
      if (active_ && x < level.width && y < level.height)
        store_pack(map + (y * level.width + x) * pixel_stride, rounded);
    }
  }

 private:
  TileShared<Real, N>& shared_ = shared_memory<TileShared<Real, N>>();
  const int lane_ = threadIdx.x, parity_ = threadIdx.x / kSubwarpSize;
  const T* const grad_;
  const bool active_;
  int queued_ = 0;
};

// Hands out the numbers of a task's set bits in order, and then -1. The warp reads 32 words at a time.
class BitmapReader {
 public:
  __device__ __forceinline__ BitmapReader(const unsigned* bitmap, int words) : bitmap_(bitmap), words_(words) {}

  __device__ __forceinline__ int next() {
    if (bits_ == 0) {
      while (filled_ == 0) {
        if (read_ >= words_) return -1;
        own_ = read_ + static_cast<int>(threadIdx.x) < words_ ? bitmap_[read_ + threadIdx.x] : 0;
        filled_ = __ballot_sync(kFullWarp, own_ != 0);
        read_ += kWarpSize;
      }
      const int lane = take_lowest(filled_);
      bits_ = __shfl_sync(kFullWarp, own_, lane);
      word_ = read_ - kWarpSize + lane;
    }
    return word_ * 32 + take_lowest(bits_);
  }

 private:
  static __device__ __forceinline__ int take_lowest(unsigned& bits) {
    const int lowest = __ffs(bits) - 1;
    bits &= bits - 1;
    return lowest;
  }

  const unsigned* const bitmap_;
  const int words_;
  int read_ = 0, word_ = 0;
  unsigned own_ = 0, filled_ = 0, bits_ = 0;
};

template <class T, int N>
__global__ void __launch_bounds__(kWarpSize, 1)
    value_gradient_kernel(const Backward p, const Tiles tiles, Math<T>* partials) {
  using Real = Math<T>;
  const Task task = own_task(p, tiles, N);
  const Level level = p.levels[task.level_index];
  const LevelTiles own = tiles.levels[task.level_index];
  const int column = task.head * p.channels + task.channel, query_samples = p.heads * p.row_samples();
  const int64_t first_sample =
      task.image * p.queries * query_samples + task.head * p.row_samples() + task.level_index * p.points;
  const Real* locations = static_cast<const Real*>(p.locations) + 2 * first_sample;
  const Real* weights = static_cast<const Real*>(p.weights) + first_sample;

  TileSums<T, N> sums(static_cast<const T*>(p.grad) + task.image * p.queries * p.pixel_stride() + column,
                      task.channel < p.channels);
  BitmapReader bitmap(task.bitmap, own.words);
  for (int found = kGroupsInFlight; found == kGroupsInFlight;) {
    int queries[kGroupsInFlight];  // -1 where the lane has no sample
    Pack<Real, 2> location[kGroupsInFlight];
    Pack<Real, 1> weight[kGroupsInFlight];
    found = 0;
#pragma unroll
    for (int k = 0; k < kGroupsInFlight; ++k) {
      const int bit = bitmap.next();
      if (bit < 0) break;
      const int number = (bit << own.split_bits | task.split) * kWarpSize + threadIdx.x;
      const int query = number >> tiles.point_bits, point = number & ((1 << tiles.point_bits) - 1);
      const bool exists = query < p.queries && point < p.points;
      const int sample = exists ? query * query_samples + point : 0;
      queries[k] = exists ? query : -1;
      location[k] = load_pack<2>(locations + 2 * sample);
      weight[k] = load_pack<1>(weights + sample);
      ++found;
    }
#pragma unroll
    for (int k = 0; k < kGroupsInFlight; ++k) {
      if (k >= found) break;
      Cell<Real> cell = queries[k] < 0 ? Cell<Real>{} : locate(location[k][0], location[k][1], level);
      cell.x -= task.left, cell.y -= task.top;
      sums.enqueue(cell, weight[k][0], queries[k] * p.pixel_stride());
    }
  }
  sums.flush();

  if (own.split_bits == 0) {
    T* map = static_cast<T*>(p.grad_value) + (task.image * p.pixels + level.first) * p.pixel_stride();
    sums.store(map + column, task, level, p.pixel_stride());
  } else {
    const int64_t pixel =
        task.image * tiles.partials + own.first_partial + int64_t{task.split} * level.height * level.width;
    sums.store(partials + pixel * p.pixel_stride() + column, task, level, p.pixel_stride());
  }
}

// Adds the splits of level `blockIdx.y` in order. Each image has `blocks` blocks.
template <class T, int N>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_splits_kernel(const Backward p, const Tiles tiles, const Math<T>* __restrict__ partials, unsigned blocks) {
  const Level level = p.levels[blockIdx.y];
  const LevelTiles own = tiles.levels[blockIdx.y];
  const int64_t image = blockIdx.x / blocks;
  const int size = level.height * level.width * p.pixel_stride();
  const int at = (blockIdx.x % blocks * kReduceThreads + threadIdx.x) * N;
  if (own.split_bits == 0 || at >= size) return;
  const Math<T>* source = partials + (image * tiles.partials + own.first_partial) * p.pixel_stride() + at;
  Math<T> sums[N] = {};
  for (int split = 0; split < 1 << own.split_bits; split += 2, source += 2 * int64_t{size}) {
    const Pack<Math<T>, N> one = load_pack<N>(source), other = load_pack<N>(source + size);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += one[i] + other[i];
  }
  Pack<T, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = static_cast<T>(sums[i]);
  store_pack(static_cast<T*>(p.grad_value) + (image * p.pixels + level.first) * p.pixel_stride() + at, result);
}

}  // namespace

// The splits follow from one image's shapes, so an image gets the same bits in any batch and on any GPU.
Tiles make_tiles(const Params& p, Context& context) {
  Tiles tiles{};
  tiles.point_bits = std::bit_width(p.points - 1u);
  const int64_t map_samples = int64_t{p.queries} * p.points;
  const int64_t groups = ceil_div(int64_t{p.queries} << tiles.point_bits, kWarpSize);
  const int64_t task_samples = samples_per_task(map_samples);
  for (int i = 0; i < p.level_count; ++i) {
    const Level& level = p.levels[i];
    const int across = ceil_div(level.width, kTileWidth), count = across * ceil_div(level.height, kTileHeight);
    const uint64_t splits = count ? std::bit_ceil<uint64_t>(ceil_div(map_samples, count * task_samples)) : 1;
    const int words = ceil_div(groups, 32 * splits);
    tiles.levels[i] = {across, std::countr_zero(splits), words, tiles.tasks, tiles.words, tiles.partials};
    tiles.tasks += count * splits;
    tiles.words += count * splits * words;
    if (splits > 1) tiles.partials += splits * level.height * level.width;
  }
  const int64_t words = p.batch * p.heads * tiles.words;
  tiles.bitmap = context.scratch<unsigned>(words);
  fill_bytes(context, tiles.bitmap, 0, words * sizeof(unsigned));
  return tiles;
}

void scatter_value_gradient(const Backward& p, const Tiles& tiles, Context& context) {
  int largest = 0;  // of the levels that are split
  for (int i = 0; i < p.level_count; ++i) {
    if (tiles.levels[i].split_bits > 0) largest = std::max(largest, p.levels[i].height * p.levels[i].width);
  }
  // Its time goes to the sums in shared memory, which are fp32 for half precision too: four make a 16-byte access.
  dispatch_packs<false>(p, [&]<class T>(T, auto pack) {
    Math<T>* partials = largest ? context.scratch<Math<T>>(p.batch * tiles.partials * p.pixel_stride()) : nullptr;
    const int64_t tasks = p.batch * tiles.tasks * p.heads * ceil_div(p.channels, kSubwarpSize * pack);
    launch(context, value_gradient_kernel<T, pack>, blocks_for(tasks, 1), kWarpSize, sizeof(TileShared<Math<T>, pack>),
           p, tiles, partials);
    if (largest == 0) return;
    const unsigned blocks = blocks_for(largest * p.pixel_stride(), kReduceThreads * pack);
    launch(context, reduce_splits_kernel<T, pack>, dim3(blocks_for(p.batch * blocks, 1), p.level_count), kReduceThreads,
           0, p, tiles, partials, blocks);
  });
}

}  // namespace fastdet::attention

// Deformable attention's forward on the GPU, and the gradients of its locations and weights. A block owns eight rows of
// one head, and a subwarp of 8 lanes owns one row. Each lane locates one of 8 samples, and then the whole subwarp reads
// each sample's corners, up to 16 bytes a lane. The backward kernel also fills the bitmaps of tiles.h.
//
// In half precision four lanes cover 32 channels, so each half of the subwarp reads its own four samples. Every sum
// stays within one subwarp and has the same fixed order in both cases. So the result is deterministic, and half
// precision differs only in its rounding. Blocks take one head after another, so that the caches hold one head's pixels
// at a time.
#include "deformable_attention/tiles.h"

namespace fastdet::attention {
namespace {

constexpr int kThreads = 64;
constexpr int kBlockRows = kThreads / kSubwarpSize;
constexpr int kBatch = 2;  // samples whose loads are issued together

constexpr int kHalfSubwarp = kSubwarpSize / 2;

// The lanes that read one sample, with N channels each.
template <int N>
constexpr int kReaders = N == 8 ? kHalfSubwarp : kSubwarpSize;

struct Row {
  int64_t head;   // counted through the batch
  int64_t index;  // among all rows
  int64_t value;  // where the head's first pixel is
  int query;
  bool exists;
};

__device__ __forceinline__ Row own_row(const Params& p) {
  const unsigned blocks = ceil_div(p.queries, kBlockRows), heads = p.heads;
  const unsigned batch_head = blockIdx.x / blocks, image = batch_head / heads, head = batch_head % heads;
  const int query = blockIdx.x % blocks * kBlockRows + threadIdx.x / kSubwarpSize;
  return {batch_head, (int64_t{image} * p.queries + query) * heads + head,
          int64_t{image} * p.image_stride() + head * p.channels, query, query < p.queries};
}

template <int N, class V>
__device__ __forceinline__ V from_reader(V value, int reader) {
  return __shfl_sync(kFullWarp, value, reader, kReaders<N>);
}

// A lane's sample. Every lane of the warp must construct one, and call `load_corners`, together.
//
// Positions alternate between the two ends of a row's samples. Fine levels wait for DRAM and coarse ones for the cache,
// so the two overlap.
template <class Real, int N>
struct Sample {
  int64_t index;
  bool exists;
  int level_index = 0, point = 0;
  Level level{};
  Cell<Real> cell;
  Real weight = 0;
  int offset, line;    // of corner 0, and from there to corner 2
  unsigned on_map[4];  // for each corner, a bit for each lane that reads this sample

  __device__ __forceinline__ Sample(const Params& p, const Row& row, int position)
      : exists(row.exists && position < p.row_samples()) {
    const unsigned number = position % 2 ? p.row_samples() - 1 - position / 2 : position / 2;
    index = row.index * p.row_samples() + number;
    if (exists) {
      const Pack<Real, 2> location = load_pack<2>(static_cast<const Real*>(p.locations) + 2 * index);
      weight = static_cast<const Real*>(p.weights)[index];
      level_index = number / p.points, point = number % p.points;
      level = p.levels[level_index];
      cell = locate(location[0], location[1], level);
    }
    line = level.width * p.pixel_stride();
    offset = cell.y < -1 ? 0 : (level.first + cell.x) * p.pixel_stride() + cell.y * line;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      on_map[corner] =
          __ballot_sync(kFullWarp, cell.has(corner, level)) >> (threadIdx.x % kWarpSize / kReaders<N> * kReaders<N>);
    }
  }

  // This lane's channels of the corners of kBatch readers' samples. A lane that is not `active` has none.
  template <class T>
  __device__ __forceinline__ void load_corners(const T* value, int pixel_stride, int first_reader, bool active,
                                               Pack<T, N> (&pixels)[kBatch][4]) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const T* top = value + from_reader<N>(offset, first_reader + k);
      const T* bottom = top + from_reader<N>(line, first_reader + k);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const bool wanted = on_map[corner] & (unsigned{active} << first_reader << k);
        pixels[k][corner] = load_if<N>(wanted, corner / 2 ? bottom : top, corner % 2 * pixel_stride);
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void add_corners(const Pack<T, N> (&pixels)[kBatch][4], int first_reader,
                                              Real (&sums)[N]) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const Real top = from_reader<N>(weight * (1 - cell.down), first_reader + k);
      const Real bottom = from_reader<N>(weight * cell.down, first_reader + k);
      const Real right = from_reader<N>(cell.right, first_reader + k);
      const Real weights[] = {top * (1 - right), top * right, bottom * (1 - right), bottom * right};
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += weights[corner] * static_cast<Real>(pixels[k][corner][i]);
      }
    }
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 1) attend_kernel(const Forward p, const T* __restrict__ values) {
  using Real = Math<T>;
  const Row row = own_row(p);
  const int self = threadIdx.x % kSubwarpSize;
  for (int slice = 0; slice < p.channels; slice += kReaders<N> * N) {
    const int channel = slice + self % kReaders<N> * N;
    const bool active = channel < p.channels;
    Real sums[kReaders<N> / kHalfSubwarp][N] = {};
    for (int first = 0; first < p.row_samples(); first += kSubwarpSize) {
      const Sample<Real, N> own(p, row, first + self);
#pragma unroll
      for (int half = 0; half < kReaders<N> / kHalfSubwarp; ++half) {
#pragma unroll 1
        for (int reader = half * kHalfSubwarp; reader < (half + 1) * kHalfSubwarp && first + reader < p.row_samples();
             reader += kBatch) {
          Pack<T, N> pixels[kBatch][4];
          own.load_corners(values + row.value + channel, p.pixel_stride(), reader, active, pixels);
          own.add_corners(pixels, reader, sums[half]);
        }
      }
    }
    Pack<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kReaders<N> == kSubwarpSize) {
        result[i] = static_cast<T>(sums[0][i] + sums[1][i]);
      } else {
        result[i] = static_cast<T>(sums[0][i] + __shfl_xor_sync(kFullWarp, sums[0][i], kHalfSubwarp));
      }
    }
    if (row.exists && active && self < kReaders<N>)
      store_pack(static_cast<T*>(p.output) + row.index * p.channels + channel, result);
  }
}

// Leaves the readers' sum of `parts[m % kBatch]` in `parts[0]` of each reader m. A lane that holds several samples'
// parts hands half of them over at each step.
template <int N, class Real>
__device__ __forceinline__ void sum_over_readers(Real (&parts)[kBatch][4]) {
#pragma unroll
  for (int half = kBatch / 2; half > 0; half /= 2) {
    const bool upper = threadIdx.x & half;
#pragma unroll
    for (int i = 0; i < 4 * half; ++i) {
      const Real low = parts[i / 4][i % 4], high = parts[i / 4 + half][i % 4];
      parts[i / 4][i % 4] = (upper ? high : low) + __shfl_xor_sync(kFullWarp, upper ? low : high, half);
    }
  }
#pragma unroll
  for (int distance = kBatch; distance < kReaders<N>; distance *= 2) {
#pragma unroll
    for (Real& part : parts[0]) part += __shfl_xor_sync(kFullWarp, part, distance);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 1)
    differentiate_kernel(const Backward p, const Tiles tiles, const T* __restrict__ values) {
  using Real = Math<T>;
  const Row row = own_row(p);
  const int self = threadIdx.x % kSubwarpSize;
  for (int first = 0; first < p.row_samples(); first += kSubwarpSize) {
    const Sample<Real, N> own(p, row, first + self);
    if (own.exists && tiles.bitmap) {
      tiles.mark(row.head, own.level_index, own.level, row.query, own.point, own.cell);
    }
    Real dots[4] = {};
    for (int slice = 0; slice < p.channels; slice += kReaders<N> * N) {
      const int channel = slice + self % kReaders<N> * N;
      const bool active = row.exists && channel < p.channels;
      const Pack<T, N> grad = load_if<N>(active, static_cast<const T*>(p.grad) + row.index * p.channels, channel);
#pragma unroll 1
      for (int reader = 0; reader < kReaders<N> && first + reader < p.row_samples(); reader += kBatch) {
        Pack<T, N> pixels[kBatch][4];
        own.load_corners(values + row.value + channel, p.pixel_stride(), reader, active, pixels);
        Real parts[kBatch][4];
#pragma unroll
        for (int j = 0; j < 4 * kBatch; ++j) {
          Real fours[ceil_div(N, 4)] = {};
#pragma unroll
          for (int i = 0; i < N; ++i)
            fours[i / 4] += static_cast<Real>(grad[i]) * static_cast<Real>(pixels[j / 4][j % 4][i]);
          parts[j / 4][j % 4] = N == 8 ? fours[0] + fours[N / 8] : fours[0];
        }
        sum_over_readers<N>(parts);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner)
          dots[corner] += self % kReaders<N> / kBatch * kBatch == reader ? parts[0][corner] : 0;
      }
    }
    if (!own.exists) continue;
    const SampleGradient<Real> gradient = sample_gradient(dots, own.cell, own.weight, own.level);
    store_pack(static_cast<Real*>(p.grad_locations) + 2 * own.index, Pack<Real, 2>{gradient.x, gradient.y});
    static_cast<Real*>(p.grad_weights)[own.index] = gradient.weight;
  }
}

unsigned row_blocks(const Params& p) { return blocks_for(p.batch * p.heads * ceil_div(p.queries, kBlockRows), 1); }

}  // namespace

void run(const Forward& p, Context& context) {
  dispatch_packs<true>(p, [&]<class T>(T, auto pack) {
    launch(context, attend_kernel<T, pack>, row_blocks(p), kThreads, 0, p, static_cast<const T*>(p.value));
  });
}

void run(const Backward& p, Context& context) {
  const Tiles tiles = p.grad_value ? make_tiles(p, context) : Tiles{};
  dispatch_packs<true>(p, [&]<class T>(T, auto pack) {
    launch(context, differentiate_kernel<T, pack>, row_blocks(p), kThreads, 0, p, tiles,
           static_cast<const T*>(p.value));
  });
  if (p.grad_value) scatter_value_gradient(p, tiles, context);
}

}  // namespace fastdet::attention

// Selecting and sorting ranks within one CUDA block. Every thread of the block must call each function, with the same
// arguments. Shared memory may be handed straight from one call to the next.
#pragma once

#include "common/cuda.h"
#include "common/rank.h"

namespace fastdet {

inline constexpr int kSelectThreads = 512;  // the block size, unless a function says otherwise
inline constexpr int kSelectWarps = kSelectThreads / kWarpSize;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// Where a selection of the largest values ends: it takes every bin above `bin`, and `wanted` of the `size` in that one.
struct Cut {
  int bin, wanted, size;
};

inline constexpr int kCutThreads = 256;

struct CutShared {
  int warp_sums[kCutThreads / kWarpSize];
  Cut cut;
};

// The histogram must hold at least `wanted`, which is at least 1. The block needs kCutThreads threads or more.
template <int Bins>
__device__ __forceinline__ Cut find_cut(const int* sizes, int wanted, CutShared& shared) {
  constexpr int kBinsPerThread = Bins / kCutThreads;
  const bool takes_part = threadIdx.x < kCutThreads;
  int bin = Bins - 1 - static_cast<int>(threadIdx.x) * kBinsPerThread, own = 0, through = 0;
  if (takes_part) {
    for (int i = 0; i < kBinsPerThread; ++i) own += sizes[bin - i];
    through = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kFullWarp, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    if (lane_index() == kWarpSize - 1) shared.warp_sums[warp_index()] = through;
  }
  __syncthreads();
  if (takes_part) {
    wanted -= through - own;
    for (int warp = 0; warp < warp_index(); ++warp) wanted -= shared.warp_sums[warp];
    if (wanted > 0 && wanted <= own) {
      while (wanted > sizes[bin]) wanted -= sizes[bin--];
      shared.cut = {bin, wanted, sizes[bin]};
    }
  }
  __syncthreads();
  return shared.cut;
}

struct SelectShared {
  int sizes[kCutThreads];
  CutShared cut;
};

// Calls `visit(rank)` for this thread's part of the ranks, with four loads in flight.
template <class R, class Visit>
__device__ __forceinline__ void for_each_rank(const R* ranks, int count, const Visit& visit) {
  constexpr int kLoads = 4;
  for (int first = threadIdx.x; first < count; first += kLoads * kSelectThreads) {
    R loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      loaded[i] = first + i * kSelectThreads < count ? ranks[first + i * kSelectThreads] : 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (loaded[i]) visit(loaded[i]);
    }
  }
}

// A value that the best `wanted` of the ranks reach, and at most `spare` others. Radix select: a pass for each leading
// byte, until the bin in which the selection ends can be taken whole. Distinct fp32 scores take about three.
template <class R>
__device__ __forceinline__ R floor_of_best(const R* ranks, int count, int wanted, SelectShared& shared, int spare = 0) {
  if (wanted == 0) return ~R{0};
  if (wanted + spare >= count) return 1;
  R floor = 0;
  for (int shift = kRankBits<R> - 8;; shift -= 8) {
    if (threadIdx.x < kCutThreads) shared.sizes[threadIdx.x] = 0;
    __syncthreads();
    for_each_rank(ranks, count, [&](R rank) {
      const R digit = (rank ^ floor) >> shift;
      if (digit < 256) atomicAdd(&shared.sizes[static_cast<int>(digit)], 1);
    });
    __syncthreads();
    const Cut cut = find_cut<256>(shared.sizes, wanted, shared.cut);
    floor |= static_cast<R>(cut.bin) << shift;
    if (cut.wanted + spare >= cut.size) return floor;
    wanted = cut.wanted;
  }
}

// The ranks that `count_better` reads at a time.
template <int Lanes, class R>
inline constexpr int kCountStep = 4 * Lanes * (16 / sizeof(R));

// How many of `ranks[count]` beat the rank that `Lanes` neighbouring lanes all have. The ranks are in shared memory,
// and are followed by zeros up to a multiple of kCountStep. Only whole warps need to call this.
template <int Lanes, class R>
__device__ __forceinline__ int count_better(const R* ranks, int count, R rank) {
  constexpr int kPack = 16 / sizeof(R);
  int better = 0;
  for (int first = 0; first < count; first += kCountStep<Lanes, R>) {
#pragma unroll
    for (int at = 0; at < kCountStep<Lanes, R>; at += Lanes * kPack) {
      const Pack<R> pack = load_pack<kPack>(ranks + first + at + threadIdx.x % Lanes * kPack);
#pragma unroll
      for (int i = 0; i < kPack; ++i) better += pack[i] > rank;
    }
  }
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) better += __shfl_xor_sync(kFullWarp, better, distance);
  return better;
}

template <class R>
struct SortShared {
  alignas(16) R unsorted[kSelectThreads], merged[kSelectThreads];
  int count;
};

// The place of this thread's rank once its run, of `Run` descending `ranks`, is merged with the three runs beside it.
template <int Run, class R>
__device__ __forceinline__ int merged_place(const R* ranks, R rank) {
  const int own = threadIdx.x / Run * Run;
  int place = threadIdx.x / (4 * Run) * (4 * Run) + threadIdx.x % Run;
#pragma unroll
  for (int way = 1; way < 4; ++way) {
    const int first = own ^ (way * Run);
    int next = first;
#pragma unroll
    for (int step = Run / 2; step > 0; step /= 2) next += ranks[next + step - 1] > rank ? step : 0;
    place += next - first + (ranks[next] > rank);
  }
  return place;
}

// Each thread gets its own place of `shared.unsorted` in descending order. That holds `count` ranks, and
// then zeros. Sixteen runs are sorted by counting how many beat each rank, and are then merged four at a time.
template <class R>
__device__ __forceinline__ R sort_ranks(int count, SortShared<R>& shared) {
  constexpr int kRun = kSelectThreads / 16;
  R rank = shared.unsorted[threadIdx.x];
  int place = threadIdx.x;
  if (rank) {
    const R* run = shared.unsorted + (place = threadIdx.x / kRun * kRun);
#pragma unroll 16
    for (int i = 0; i < kRun; ++i) place += run[i] > rank;
  }
  shared.merged[place] = rank;
  __syncthreads();
  rank = shared.merged[threadIdx.x];
  if (count <= kRun) return rank;
  if (rank) shared.unsorted[merged_place<kRun>(shared.merged, rank)] = rank;
  __syncthreads();
  rank = shared.unsorted[threadIdx.x];
  if (count <= 4 * kRun) return rank;
  if (rank) shared.merged[merged_place<4 * kRun>(shared.unsorted, rank)] = rank;
  __syncthreads();
  return shared.merged[threadIdx.x];
}

template <class R>
struct Sorted {
  R rank;     // this thread's, or 0 past the last
  int count;  // of the whole block
};

// As `sort_ranks`, of the ranks from `floor` to below `ceiling`, of which there are at most kSelectThreads.
template <class R>
__device__ __forceinline__ Sorted<R> sort_between(const R* ranks, int count, R floor, R ceiling,
                                                  SortShared<R>& shared) {
  if (threadIdx.x == 0) shared.count = 0;
  shared.unsorted[threadIdx.x] = 0;
  __syncthreads();
  for_each_rank(ranks, count, [&](R rank) {
    if (rank >= floor && rank < ceiling) shared.unsorted[atomicAdd(&shared.count, 1)] = rank;
  });
  __syncthreads();
  const int found = shared.count;
  return {sort_ranks(found, shared), found};
}

// The best of each `Lanes` neighbouring lanes.
template <int Lanes = kWarpSize, class R>
__device__ __forceinline__ R warp_best(R rank) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    R other = __shfl_xor_sync(kFullWarp, static_cast<unsigned long long>(rank), distance);
    if constexpr (sizeof(R) > 8) {
      const R high = __shfl_xor_sync(kFullWarp, static_cast<unsigned>(rank >> 64), distance);
      other |= high << 64;
    }
    rank = other > rank ? other : rank;
  }
  return rank;
}

// The best of each thread's rank, round after round, with one barrier a round: rounds use two buffers in turn.
template <class R>
class BlockBest {
 public:
  struct Shared {
    R by_warp[2][kSelectWarps];
  };

  __device__ explicit BlockBest(Shared& shared) : shared_(shared) {}

  __device__ __forceinline__ R operator()(R rank) {
    R* by_warp = shared_.by_warp[turn_ ^= 1];
    if (__any_sync(kFullWarp, rank != 0)) rank = warp_best(rank);
    if (lane_index() == 0) by_warp[warp_index()] = rank;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kSelectWarps; ++warp) rank = by_warp[warp] > rank ? by_warp[warp] : rank;
    return rank;
  }

 private:
  Shared& shared_;
  int turn_ = 0;
};

}  // namespace fastdet

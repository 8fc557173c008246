// Hard suppression of up to 512 sorted boxes by one block, a box for each thread.
#pragma once

#include "nms/block.h"

namespace fastdet::suppression::hard {

// The best boxes of one class crowd together, so a filter such as that of cores.h would pass most
// pairs. Every pair gets a test with no branch
// or division: IoU exceeds t where the intersection exceeds the sum of the boxes' dues, which are t / (1 + t) of their
// areas.
template <class T>
class Test {
 public:
  static constexpr T kHarmless = std::numeric_limits<T>::infinity();  // the due of a box that takes no part

  struct Rivals {
    Box<T> boxes[kSelectThreads];
    T dues[kSelectThreads];
  };

  __device__ explicit Test(T threshold) : threshold_(threshold), share_(threshold / (1 + threshold)) {}

  // NaN where the test does not hold.
  __device__ __forceinline__ T due(const Box<T>& box) const {
    if (!(threshold_ > T(1e-6) && area(box) < std::numeric_limits<T>::max() / 4))
      return std::numeric_limits<T>::quiet_NaN();
    return box.x1 < box.x2 && box.y1 < box.y2 ? share_ * area(box) : kHarmless;
  }

  // A bit for each of the 32 rivals from `first` on that would suppress the box.
  __device__ __forceinline__ unsigned suppressors(const Box<T> box, T own_due, const Rivals& rivals, int first) const {
    unsigned bits = 0;
#pragma unroll 2
    for (int group = first + kWarpSize - kGroup; group >= first; group -= kGroup) {
      bits = bits << kGroup | of_group(box, own_due, rivals.boxes + group, load_pack<kGroup>(rivals.dues + group));
    }
    return bits;
  }

 private:
  static constexpr int kGroup = 4;

  // Where rounding could decide for one of the group, IoU itself decides.
  __device__ __forceinline__ unsigned of_group(const Box<T>& box, T own_due, const Box<T>* boxes,
                                               const Pack<T, kGroup>& dues) const {
    const T doubt = 32 * std::numeric_limits<T>::epsilon() * area(box) + std::numeric_limits<T>::min();
    unsigned bits = 0;
    bool is_sure = true;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const Box<T> other = boxes[i];
      const T width = greater(lesser(box.x2, other.x2) - greater(box.x1, other.x1), T{0});
      const T excess = fma(width, lesser(box.y2, other.y2) - greater(box.y1, other.y1), -own_due - dues[i]);
      bits |= unsigned{excess > 0} << i;
      is_sure &= fabs(excess) > doubt;
    }
    if (is_sure) return bits;
    bits = 0;
#pragma unroll 1
    for (int i = 0; i < kGroup; ++i) bits |= unsigned{iou(Box<T>(boxes[i]), box) > threshold_} << i;
    return bits;
  }

  T threshold_, share_;
};

// A tile is the pairs between the boxes of one warp and those of the same or an earlier one. They go warp by warp.
FASTDET_HOST_DEVICE constexpr int tiles_before(int warp) { return warp * (warp + 1) / 2; }

inline constexpr int kTileWords = tiles_before(kSelectWarps) * kWarpSize;

// Blocks that hold the same boxes, and share out their tiles. The last to finish goes on alone, so none ever waits.
struct Team {
  int member, size;
  unsigned* tiles;  // [kTileWords]
  int* finished;    // 0 at the start

  __device__ __forceinline__ bool is_last_to_finish() const {
    __threadfence();
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && atomicAdd(finished, 1) == size - 1;
    __threadfence();
    return __syncthreads_or(is_last);
  }
};

template <class T, class S>
struct Shared {
  typename Test<T>::Rivals rivals;
  union {
    SortShared<Rank<S>> sort;  // for the caller, between calls
    unsigned tiles[kTileWords];
  };
  BlockBits<kSelectWarps> rounds[2];
};

// Whether any of `picks[count]` suppresses this thread's box.
template <class T, class S>
__device__ __forceinline__ bool is_beaten(const Box<T>& box, bool beaten, const Rows<T, S>& rows, const Rank<S>* picks,
                                          int count, const Test<T>& test, typename Test<T>::Rivals& staged) {
  for (int first = 0; first < count; first += kSelectThreads) {
    const Box<T> pick = rows.box(index_of(picks[min(first + static_cast<int>(threadIdx.x), count - 1)]));
    staged.boxes[threadIdx.x] = pick, staged.dues[threadIdx.x] = test.due(pick);
    __syncthreads();
    const int size = min(kSelectThreads, count - first);
    for (int i = 0; i < size && !beaten; i += kWarpSize) beaten = test.suppressors(box, test.due(box), staged, i);
    __syncthreads();
  }
  return beaten;
}

// Stages the boxes of the first `size` threads, which have a `rank`, and returns whether this one survives the picks
// that the list's better boxes gave.
template <class T, class S>
__device__ __forceinline__ bool stage(const Rows<T, S>& rows, Rank<S> rank, int size, const Rank<S>* picks, int picked,
                                      const Test<T>& test, Shared<T, S>& shared) {
  const bool exists = static_cast<int>(threadIdx.x) < size;
  const Box<T> box = exists ? rows.box(index_of(rank)) : Box<T>{};
  const bool alive = !is_beaten(box, !exists, rows, picks, picked, test, shared.rivals);
  shared.rivals.boxes[threadIdx.x] = box, shared.rivals.dues[threadIdx.x] = alive ? test.due(box) : Test<T>::kHarmless;
  __syncthreads();
  return alive;
}

// Fills `shared.tiles` for the `size` staged boxes. Returns false in a block whose team goes on without it.
template <class T, class S>
__device__ __forceinline__ bool test_tiles(int size, const Test<T>& test, const Team& team, Shared<T, S>& shared) {
  const int count = tiles_before(ceil_div(size, kWarpSize));
  unsigned* tiles = team.size > 1 ? team.tiles : shared.tiles;
  for (int warp = 0, tile = warp_index() * team.size + team.member; tile < count; tile += kSelectWarps * team.size) {
    while (tiles_before(warp + 1) <= tile) ++warp;
    const int row = warp * kWarpSize + lane_index(), first = (tile - tiles_before(warp)) * kWarpSize;
    tiles[tile * kWarpSize + lane_index()] =
        test.suppressors(shared.rivals.boxes[row], shared.rivals.dues[row], shared.rivals, first);
  }
  if (team.size > 1) {
    if (!team.is_last_to_finish()) return false;
#pragma unroll 3
    for (int i = threadIdx.x; i < count * kWarpSize / 4; i += kSelectThreads) {
      reinterpret_cast<uint4*>(shared.tiles)[i] = __ldcg(reinterpret_cast<const uint4*>(team.tiles) + i);
    }
  }
  __syncthreads();
  return true;
}

template <class T, class S>
__device__ __forceinline__ Verdict settle(bool alive, Shared<T, S>& shared) {
  const unsigned* words = shared.tiles + tiles_before(warp_index()) * kWarpSize + lane_index();
  BlockBits<kSelectWarps> earlier;
#pragma unroll
  for (int warp = 0; warp < kSelectWarps; ++warp)
    earlier.words[warp] = alive && warp < warp_index() ? words[warp * kWarpSize] : 0;
  return settle_block(alive, alive ? words[warp_index() * kWarpSize] & earlier_lanes() : 0, earlier, shared.rounds);
}

}  // namespace fastdet::suppression::hard

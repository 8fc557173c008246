// Hard NMS of up to 512 sorted boxes by one block. A thread owns one box. There are three phases:
//
// 1. `stage` tests each box against the picks of earlier batches, and puts it in shared memory.
// 2. `test_tiles` tests every pair. A warp takes a tile of 32 × 32 pairs at a time, and writes one mask for each lane.
// 3. `resolve` finds the kept boxes from the masks (block.h).
//
// Several blocks can divide the tiles of phase 2. Each mask has one writer and does not depend on who that is, so the
// result is deterministic.
#pragma once

#include "nms/block.h"

namespace fastdet::suppression::hard {

// The best boxes of one class are clustered, so overlap_filter.h would pass most pairs. Instead, every pair gets a test
// with no branch or division: IoU exceeds t where the intersection exceeds the sum of the two scaled areas. A box's
// scaled area is t / (1 + t) times its area.
template <class T>
class IouTest {
 public:
  static constexpr T kInactive = std::numeric_limits<T>::infinity();  // the scaled area of an inactive box

  struct SharedBoxes {
    Box<T> boxes[kSelectThreads];
    T scaled_areas[kSelectThreads];
  };

  __device__ explicit IouTest(T threshold) : threshold_(threshold), area_factor_(threshold / (1 + threshold)) {}

  // NaN where the division-free test is not valid, which makes `test_pack` compute the exact IoU.
  __device__ __forceinline__ T scaled_area(const Box<T>& box) const {
    if (!(threshold_ > T(1e-6) && area(box) < std::numeric_limits<T>::max() / 4))
      return std::numeric_limits<T>::quiet_NaN();
    return box.x1 < box.x2 && box.y1 < box.y2 ? area_factor_ * area(box) : kInactive;
  }

  // A bit for each of the 32 staged boxes from `first` on that would suppress the box.
  __device__ __forceinline__ unsigned suppressors(const Box<T> box, T own_scaled_area, const SharedBoxes& staged,
                                                  int first) const {
    unsigned bits = 0;
#pragma unroll 2
    for (int pack = first + kWarpSize - kPackSize; pack >= first; pack -= kPackSize) {
      bits = bits << kPackSize |
             test_pack(box, own_scaled_area, staged.boxes + pack, load_pack<kPackSize>(staged.scaled_areas + pack));
    }
    return bits;
  }

 private:
  static constexpr int kPackSize = 4;

  // If any pair of the pack is within rounding error of the threshold, the exact IoU decides for the whole pack.
  __device__ __forceinline__ unsigned test_pack(const Box<T>& box, T own_scaled_area, const Box<T>* boxes,
                                                const Pack<T, kPackSize>& scaled_areas) const {
    const T error_bound = 32 * std::numeric_limits<T>::epsilon() * area(box) + std::numeric_limits<T>::min();
    unsigned bits = 0;
    bool is_certain = true;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const Box<T> other = boxes[i];
      const T width = greater(lesser(box.x2, other.x2) - greater(box.x1, other.x1), T{0});
      const T excess =
          fma(width, lesser(box.y2, other.y2) - greater(box.y1, other.y1), -own_scaled_area - scaled_areas[i]);
      bits |= unsigned{excess > 0} << i;
      is_certain &= fabs(excess) > error_bound;
    }
    if (is_certain) return bits;
    bits = 0;
#pragma unroll 1
    for (int i = 0; i < kPackSize; ++i) bits |= unsigned{iou(Box<T>(boxes[i]), box) > threshold_} << i;
    return bits;
  }

  T threshold_, area_factor_;
};

// A tile is the pairs between the boxes of one warp and those of the same or an earlier one. Tiles are numbered by the
// later warp, and then by the earlier.
FASTDET_HOST_DEVICE constexpr int tiles_before(int warp) { return warp * (warp + 1) / 2; }

inline constexpr int kTileWords = tiles_before(kSelectWarps) * kWarpSize;

// Blocks that hold the same boxes, and divide their tiles. The last to finish goes on alone, so none ever waits.
struct BlockGroup {
  int index, size;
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
  typename IouTest<T>::SharedBoxes staged;
  union {
    SortShared<Rank<S>> sort;  // for the caller, between calls
    unsigned tiles[kTileWords];
  };
  BlockBits<kSelectWarps> rounds[2];
};

// Whether any of `picks[count]` suppresses this thread's box.
template <class T, class S>
__device__ __forceinline__ bool is_suppressed(const Box<T>& box, bool suppressed, const Rows<T, S>& rows,
                                              const Rank<S>* picks, int count, const IouTest<T>& test,
                                              typename IouTest<T>::SharedBoxes& staged) {
  for (int first = 0; first < count; first += kSelectThreads) {
    const Box<T> pick = rows.box(index_of(picks[min(first + static_cast<int>(threadIdx.x), count - 1)]));
    staged.boxes[threadIdx.x] = pick, staged.scaled_areas[threadIdx.x] = test.scaled_area(pick);
    __syncthreads();
    const int size = min(kSelectThreads, count - first);
    for (int i = 0; i < size && !suppressed; i += kWarpSize)
      suppressed = test.suppressors(box, test.scaled_area(box), staged, i);
    __syncthreads();
  }
  return suppressed;
}

// Stages the boxes of the first `size` threads, which have a `rank`, and returns whether this one survives the picks
// that the list's better boxes gave.
template <class T, class S>
__device__ __forceinline__ bool stage(const Rows<T, S>& rows, Rank<S> rank, int size, const Rank<S>* picks, int picked,
                                      const IouTest<T>& test, Shared<T, S>& shared) {
  const bool exists = static_cast<int>(threadIdx.x) < size;
  const Box<T> box = exists ? rows.box(index_of(rank)) : Box<T>{};
  const bool alive = !is_suppressed(box, !exists, rows, picks, picked, test, shared.staged);
  shared.staged.boxes[threadIdx.x] = box,
  shared.staged.scaled_areas[threadIdx.x] = alive ? test.scaled_area(box) : IouTest<T>::kInactive;
  __syncthreads();
  return alive;
}

// Fills `shared.tiles` for the `size` staged boxes. Returns false in a block whose group goes on without it.
template <class T, class S>
__device__ __forceinline__ bool test_tiles(int size, const IouTest<T>& test, const BlockGroup& block_group,
                                           Shared<T, S>& shared) {
  const int count = tiles_before(ceil_div(size, kWarpSize));
  unsigned* tiles = block_group.size > 1 ? block_group.tiles : shared.tiles;
  for (int warp = 0, tile = warp_index() * block_group.size + block_group.index; tile < count;
       tile += kSelectWarps * block_group.size) {
    while (tiles_before(warp + 1) <= tile) ++warp;
    const int row = warp * kWarpSize + lane_index(), first = (tile - tiles_before(warp)) * kWarpSize;
    tiles[tile * kWarpSize + lane_index()] =
        test.suppressors(shared.staged.boxes[row], shared.staged.scaled_areas[row], shared.staged, first);
  }
  if (block_group.size > 1) {
    if (!block_group.is_last_to_finish()) return false;
#pragma unroll 3
    for (int i = threadIdx.x; i < count * kWarpSize / 4; i += kSelectThreads) {
      reinterpret_cast<uint4*>(shared.tiles)[i] = __ldcg(reinterpret_cast<const uint4*>(block_group.tiles) + i);
    }
  }
  __syncthreads();
  return true;
}

template <class T, class S>
__device__ __forceinline__ KeepMask resolve(bool alive, Shared<T, S>& shared) {
  const unsigned* words = shared.tiles + tiles_before(warp_index()) * kWarpSize + lane_index();
  BlockBits<kSelectWarps> earlier;
#pragma unroll
  for (int warp = 0; warp < kSelectWarps; ++warp)
    earlier.words[warp] = alive && warp < warp_index() ? words[warp * kWarpSize] : 0;
  return resolve_block(alive, alive ? words[warp_index() * kWarpSize] & earlier_lanes() : 0, earlier, shared.rounds);
}

}  // namespace fastdet::suppression::hard

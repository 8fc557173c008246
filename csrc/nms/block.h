// The steps of hard NMS that run inside one warp or block. Each thread owns one box, in rank order, and has a bit mask
// of the better boxes that overlap it too much. Greedy NMS is then a fixed point: a box is kept if no kept box is in
// its mask. All threads iterate at once until nothing changes. A box depends only on better boxes, so the fixed point
// is unique and equals the sequential result.
#pragma once

#include "common/select.h"
#include "nms/nms.h"

namespace fastdet::suppression {

__device__ __forceinline__ unsigned earlier_lanes() { return (1u << lane_index()) - 1; }
__device__ __forceinline__ int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

// A strided view of one list of the input.
template <class T, class S>
struct Rows {
  const Box<T>* boxes;
  const S* scores;
  const int64_t* labels;  // or null for one class
  int box_stride;
  int64_t score_stride;
  unsigned rows_per_box = 1;  // neighbouring rows that share a box

  __device__ __forceinline__ Box<T> box(int row) const {
    if (rows_per_box > 1) row /= rows_per_box;
    return boxes[row * box_stride];
  }
  __device__ __forceinline__ S score(int row) const { return scores[row * score_stride]; }
  __device__ __forceinline__ int64_t label(int row) const { return labels ? labels[row] : 0; }
};

// Hard suppression among 32 boxes in rank order; `overlap_mask` has a bit for each earlier lane whose box would
// suppress this one. Returns a bit for each box kept, starting from any guess. Each ballot makes at least one more lane
// final, and two or three ballots usually suffice.
__device__ __forceinline__ unsigned resolve_warp(bool alive, unsigned overlap_mask, unsigned kept = 0) {
  while (true) {
    const unsigned next = __ballot_sync(kFullWarp, alive && !(overlap_mask & kept));
    if (next == kept) return kept;
    kept = next;
  }
}

// A bit for each thread of a block of `Warps` warps.
template <int Warps>
struct alignas(16) BlockBits {
  unsigned words[Warps];

  // Every word from `used` on must be 0.
  __device__ __forceinline__ bool intersects(const BlockBits& other, int used = Warps) const {
    unsigned common = 0;
#pragma unroll
    for (int first = 0; first < Warps; first += 4) {
      if (first >= used) break;
      const Pack<unsigned> pack = load_pack<4>(other.words + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) common |= words[first + i] & pack[i];
    }
    return common;
  }
};

struct KeepMask {
  unsigned warp_bits;  // the boxes of this warp that are kept
  int before, total;   // how many of the block's are kept: ahead of this thread's, and in all

  __device__ __forceinline__ bool is_kept() const { return warp_bits >> lane_index() & 1; }
};

// `resolve_warp` for a block. `earlier` has a bit for each box of an earlier warp that would suppress this one. In each
// round, every warp resolves again against what the others kept, until no warp's result changes. Each round makes at
// least one more warp final, and the longest chain of suppressions also bounds the number of rounds.
template <int Warps>
__device__ __forceinline__ KeepMask resolve_block(bool alive, unsigned overlap_mask, const BlockBits<Warps>& earlier,
                                                  BlockBits<Warps> (&shared)[2]) {
  unsigned kept = 0;
  for (int round = 0;; ++round) {
    const bool is_free = alive && (round == 0 || !earlier.intersects(shared[(round - 1) & 1], warp_index()));
    const unsigned next = resolve_warp(is_free, overlap_mask, kept);
    if (lane_index() == 0) shared[round & 1].words[warp_index()] = next;
    const bool changed = round == 0 || next != kept;
    kept = next;
    if (!__syncthreads_or(changed)) break;
  }
  // Both buffers hold the answer, and a next call writes the first one first.
  const int count = lane_index() < Warps ? __popc(shared[1].words[lane_index()]) : 0;
  const int sums = warp_sum(count << 16 | (lane_index() < warp_index() ? count : 0));
  return {kept, (sums & 0xffff) + __popc(kept & earlier_lanes()), sums >> 16};
}

}  // namespace fastdet::suppression

// The steps of suppression that run inside one warp or block.
#pragma once

#include "common/select.h"
#include "nms/nms.h"

namespace fastdet::suppression {

__device__ __forceinline__ unsigned earlier_lanes() { return (1u << lane_index()) - 1; }

template <class Test>
__device__ __forceinline__ unsigned bits_where(unsigned bits, const Test& test) {
  for (unsigned left = bits; left; left &= left - 1) {
    if (!test(__ffs(left) - 1)) bits ^= left & -left;
  }
  return bits;
}

// A thread's box, to be tested against rivals in shared memory for hard suppression.
template <class T>
class Contender {
 public:
  // IoU is at most the shared part of this box's area. The bound is lowered by more than rounding can move IoU.
  __device__ Contender(const Box<T>& box, T threshold)
      : box_(box),
        threshold_(threshold),
        harmless_(threshold < 0 ? -1
                                : greater(T(0.999) * threshold * area(box) - std::numeric_limits<T>::min(), T{0})) {}

  // Those bits of `among` whose box, of 32 `rivals`, suppresses this one. A pass with no branch or division clears
  // most.
  __device__ __forceinline__ unsigned suppressors(const Box<T>* rivals, unsigned among = kFullWarp) const {
    unsigned suspects = 0;
#pragma unroll 8
    for (int i = 0; i < kWarpSize; ++i)
      suspects |= unsigned{!(intersection(Box<T>(rivals[i]), box_) <= harmless_)} << i;
    return bits_where(suspects & among, [&](int i) { return iou(Box<T>(rivals[i]), box_) > threshold_; });
  }

 private:
  Box<T> box_;
  T threshold_, harmless_;
};

// Hard suppression among 32 boxes in rank order; `rivals` has a bit for each earlier lane whose box would suppress this
// one. Returns a bit for each box kept. Each vote settles at least one more lane, and two or three usually settle all.
__device__ __forceinline__ unsigned settle_warp(bool alive, unsigned rivals) {
  for (unsigned kept = 0;;) {
    const unsigned next = __ballot_sync(kFullWarp, alive && !(rivals & kept));
    if (next == kept) return kept;
    kept = next;
  }
}

// Soft-NMS of `ranks[count]` by one block, which uses them up. Returns how many it picked, and has thread 0 call
// `emit(number, rank)` for each. `box_at` and `label_at` take a rank's index.
// One pass over what is left both applies a pick and finds the next. Thread t alone touches places t, t + 512, ...,
// and closes the gaps among them as boxes go. Bound by latency: a pass, a warp reduction and a barrier for each pick.
template <class T, class S, class BoxAt, class LabelAt, class Emit>
__device__ __forceinline__ int suppress_softly(Rank<S>* ranks, int count, int limit, const Rule<T, S>& rule,
                                               const BoxAt& box_at, const LabelAt& label_at, const Emit& emit,
                                               typename BlockBest<Rank<S>>::Shared& shared) {
  BlockBest<Rank<S>> block_best(shared);
  Rank<S> own_best = 0;
  for (int i = threadIdx.x; i < count; i += kSelectThreads) own_best = greater(own_best, ranks[i]);
  for (int picked = 0;;) {
    const Rank<S> pick = block_best(own_best);
    if (!pick) return picked;
    if (threadIdx.x == 0) emit(picked, pick);
    if (++picked == limit) return picked;

    const Box<T> pick_box = box_at(index_of(pick));
    const auto pick_label = label_at(index_of(pick));
    int end = threadIdx.x;
    own_best = 0;
    for (int i = threadIdx.x; i < count; i += kSelectThreads) {
      const Rank<S> before = ranks[i];
      if (!before || before == pick) continue;
      const bool is_rival = label_at(index_of(before)) == pick_label;
      const Rank<S> after =
          is_rival ? rule.demote(before, iou(pick_box, box_at(index_of(before)), rule.offset)) : before;
      if (!after) continue;
      if (after != before || end != i) ranks[end] = after;
      end += kSelectThreads;
      own_best = greater(own_best, after);
    }
    count = end;
  }
}

}  // namespace fastdet::suppression

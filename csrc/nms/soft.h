// Soft-NMS of one list by one block, many picks at a time. A thread owns every 512th box. A score that is not negative
// never rises, so the block can work in rounds:
//
// 1. `fill_window` sorts the best 32 remaining boxes, the window, into shared memory.
// 2. `test_window` computes the decay factor of each pair in the window, with a thread for each pair.
// 3. One warp runs sequential Soft-NMS on the window, for as long as its picks outrank every box outside it.
// 4. Every thread applies those picks to its own boxes.
//
// Ranks are unique, and each box takes its decays in the order of the picks. So each score is rounded as it would be
// with one pick at a time, and the result is deterministic. docs/design/soft-nms.md has a diagram.
//
// Bound by latency: in the simulator, half of a round is six short steps that find its picks, and half applies them.
#pragma once

#include "nms/block.h"
#include "nms/overlap_index.h"

namespace fastdet::suppression::soft {

inline constexpr int kWindow = kWarpSize;
inline constexpr int kGroups = 64;  // of neighbouring threads, each of which reports its best box
inline constexpr int kGroupThreads = kSelectThreads / kGroups;
inline constexpr int kAttempts = 6;  // halvings from kWindow to 1
// On 1,000 boxes in a simulated GTX 1080, a round takes 8,800 cycles, and a single pick 2,500.
inline constexpr int kMinPicksPerRound = 3;
inline constexpr int kMaxSinglePicks = 128;

template <class T, class S>
struct Entry {
  Box<T> box;
  Rank<S> rank;
  int64_t label;
};

// The boxes that are left. Thread t owns places t, t + 512, ... of the list. It holds its first `InRegisters` boxes in
// registers, and keeps the others' ranks in global memory, which it compacts as boxes are removed.
template <class T, class S, int InRegisters>
class RemainingBoxes {
 public:
  // Takes the `ranks` that reach `floor`, and uses their memory.
  __device__ __forceinline__ RemainingBoxes(const Rows<T, S>& rows, Rank<S>* ranks, int count, Rank<S> floor)
      : rows_(rows), ranks_(ranks), end_(threadIdx.x) {
    int i = threadIdx.x;
#pragma unroll
    for (Entry<T, S>& entry : in_registers_) {
      Rank<S> rank = 0;
      for (; i < count && rank < floor; i += kSelectThreads) rank = ranks[i];
      entry = rank >= floor ? load(rank) : Entry<T, S>{};
      best_ = greater(best_, entry.rank);
    }
    for (; i < count; i += kSelectThreads) {
      if (const Rank<S> rank = ranks[i]; rank >= floor) ranks[end_] = rank, append(rank);
    }
  }

  __device__ __forceinline__ Entry<T, S> load(Rank<S> rank) const {
    return {rows_.box(index_of(rank)), rank, rows_.label(index_of(rank))};
  }

  // This thread's best rank, or 0.
  __device__ __forceinline__ Rank<S> best() const { return best_; }

  template <class Visit>
  __device__ __forceinline__ void for_each_from(Rank<S> floor, const Visit& visit) const {
    if (best_ < floor) return;
#pragma unroll
    for (const Entry<T, S>& entry : in_registers_) {
      if (entry.rank >= floor) visit(entry);
    }
    for (int i = threadIdx.x; i < end_; i += kSelectThreads) {
      if (const Rank<S> rank = ranks_[i]; rank >= floor) visit(load(rank));
    }
  }

  // Gives each box the rank `change(entry)`, where 0 removes it.
  template <class Change>
  __device__ __forceinline__ void update(const Change& change) {
    best_ = 0;
#pragma unroll
    for (Entry<T, S>& entry : in_registers_) {
      if (entry.rank) entry.rank = change(entry);
      best_ = greater(best_, entry.rank);
    }
    const int count = end_;
    end_ = threadIdx.x;
    for (int i = threadIdx.x; i < count; i += kSelectThreads) {
      const Rank<S> before = ranks_[i], after = change(load(before));
      if (!after) continue;
      if (after != before || end_ != i) ranks_[end_] = after;
      append(after);
    }
  }

 private:
  __device__ __forceinline__ void append(Rank<S> rank) {
    end_ += kSelectThreads;
    best_ = greater(best_, rank);
  }

  Rows<T, S> rows_;
  Rank<S>* ranks_;
  int end_;
  Entry<T, S> in_registers_[InRegisters];
  Rank<S> best_ = 0;
};

// The input row to load at this place. It interleaves the rows, so that if they are sorted by score, as they often are,
// the best of them belong to different thread groups.
__device__ __forceinline__ int spread_row(int place) {
  return place - threadIdx.x + threadIdx.x % kGroupThreads * kGroups + threadIdx.x / kGroupThreads;
}

// A round's picks lie in the slots of `Shared::picks` in their order. Those are their places in the window, unless a
// decayed box was picked.
struct Round {
  unsigned slots;
  bool is_reordered;
};

template <class T, class S>
struct Shared {
  Rank<S> group_bests[kGroups], sorted_group_bests[kGroups];
  int listed_counts[kAttempts];
  Round round;
  Entry<T, S> listed[kGroups], window[kWindow], picks[kWindow];
  OverlapIndex window_index;
  unsigned slot_bits[kWindow];      // for each box of the window, its bit in `round.slots`, or 0
  S factors[kWindow][kWindow];      // between two boxes of the window, where it is not 1
  unsigned overlap_masks[kWindow];  // a bit for each such factor
  typename BlockBest<Rank<S>>::Shared best;
};

// How many of `rank_at(0)` to `rank_at(63)` beat the rank that all threads of this group have.
template <class RankAt, class R>
__device__ __forceinline__ int place_among(const RankAt& rank_at, R rank) {
  constexpr int kEach = kGroups / kGroupThreads;
  const int first = threadIdx.x % kGroupThreads;
  R others[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) others[i] = rank_at(first + i * kGroupThreads);
  int place = 0;
#pragma unroll
  for (const R other : others) place += other > rank;
#pragma unroll
  for (int distance = 1; distance < kGroupThreads; distance *= 2) place += __shfl_xor_sync(kFullWarp, place, distance);
  return place;
}

template <class R>
struct Window {
  int size;
  R floor;  // every box outside ranks below this
};

// Sorts the best remaining boxes into `shared.window`. The cutoff is the 32nd highest of the groups' best ranks, which
// about 44 boxes reach. If more than 64 do, the 16th highest is tried, and so on.
template <class T, class S, int InRegisters>
__device__ __forceinline__ Window<Rank<S>> fill_window(const RemainingBoxes<T, S, InRegisters>& remaining,
                                                       Shared<T, S>& shared) {
  const int group = threadIdx.x / kGroupThreads;
  const bool is_first_in_group = threadIdx.x % kGroupThreads == 0;
  const Rank<S> group_best = warp_best<kGroupThreads>(remaining.best());
  if (is_first_in_group) shared.group_bests[group] = group_best, shared.sorted_group_bests[group] = 0;
  if (threadIdx.x < kWindow) shared.overlap_masks[threadIdx.x] = 0;
  if (threadIdx.x < kAttempts) shared.listed_counts[threadIdx.x] = 0;
  __syncthreads();
  const int group_place = place_among([&](int i) { return shared.group_bests[i]; }, group_best);
  if (is_first_in_group && group_best) shared.sorted_group_bests[group_place] = group_best;
  __syncthreads();

  Rank<S> floor;
  int count = kGroups + 1;
  for (int attempt = 0; count > kGroups; ++attempt) {
    floor = greater(shared.sorted_group_bests[(kWindow >> attempt) - 1], Rank<S>{1});
    remaining.for_each_from(floor, [&](const Entry<T, S>& entry) {
      const int i = atomicAdd(&shared.listed_counts[attempt], 1);
      if (i < kGroups) shared.listed[i] = entry;
    });
    __syncthreads();
    count = shared.listed_counts[attempt];
  }

  const Entry<T, S> entry = shared.listed[group];
  const int place = place_among([&](int i) { return i < count ? shared.listed[i].rank : 0; }, entry.rank);
  if (is_first_in_group && group < count && place < kWindow) shared.window[place] = entry;
  __syncthreads();
  return {min(count, kWindow), count > kWindow ? shared.window[kWindow - 1].rank : floor};
}

template <class T, class S>
__device__ __forceinline__ S factor_between(const Entry<T, S>& a, const Entry<T, S>& b, const Rule<T, S>& rule) {
  if (a.label != b.label) return 1;
  const T overlap = iou(a.box, b.box, rule.offset);
  return rule.leaves_unchanged(overlap) ? 1 : rule.factor(overlap);
}

// A thread for each pair: a warp takes the short and the long row of the triangle that have 31 pairs between them.
template <class T, class S>
__device__ __forceinline__ void test_window(int size, const Rule<T, S>& rule, Shared<T, S>& shared) {
  const int flip = lane_index() > warp_index() ? kWindow - 1 : 0, i = warp_index() ^ flip, j = lane_index() ^ flip;
  if (j < i && i < size) {
    if (const S factor = factor_between(Entry<T, S>(shared.window[i]), Entry<T, S>(shared.window[j]), rule);
        factor != 1) {
      shared.factors[i][j] = shared.factors[j][i] = factor;
      atomicOr(&shared.overlap_masks[i], 1u << j), atomicOr(&shared.overlap_masks[j], 1u << i);
    }
  }
  __syncthreads();
}

// One warp makes the window's picks, down to its floor. The first are those that hard suppression would keep, as far as
// they outrank every box that one of them decayed. Any others follow one at a time.
template <class T, class S>
__device__ __forceinline__ void pick_from_window(const Window<Rank<S>>& window, const Rule<T, S>& rule,
                                                 Shared<T, S>& shared) {
  const int lane = lane_index();
  const Entry<T, S>& own = shared.window[lane];
  const unsigned overlap_mask = shared.overlap_masks[lane];
  Rank<S> rank = lane < window.size ? own.rank : 0;
  const auto decayed_by = [&](int pick) { return rule.decay(rank, shared.factors[pick][lane]); };

  const unsigned kept = resolve_warp(rank >= window.floor, overlap_mask & earlier_lanes());
  const unsigned decayers = overlap_mask & earlier_lanes() & kept;
  const Rank<S> decayed = decayers ? decayed_by(lowest_bit(decayers)) : 0;
  const bool any_stays = __any_sync(kFullWarp, decayed >= window.floor);
  const unsigned taken = any_stays ? kept & __ballot_sync(kFullWarp, rank > warp_best(decayed)) : kept;
  int count = __popc(taken), number = taken >> lane & 1 ? __popc(taken & earlier_lanes()) : -1;

  if (any_stays) {
    for (unsigned left = overlap_mask & taken; left && rank && number < 0; left &= left - 1) {
      rank = decayed_by(lowest_bit(left));
    }
    for (; __any_sync(kFullWarp, number < 0 && rank >= window.floor); ++count) {
      const Rank<S> best = warp_best(number < 0 ? rank : Rank<S>{0});
      const int pick = lowest_bit(__ballot_sync(kFullWarp, rank == best));
      if (lane == pick) number = count;
      if (number < 0 && rank && overlap_mask >> pick & 1) rank = decayed_by(pick);
    }
  }
  const int slot = any_stays ? number : lane;
  if (number >= 0) shared.picks[slot] = {own.box, rank, own.label};
  shared.slot_bits[lane] = number >= 0 ? 1u << slot : 0;
  if (lane == 0) shared.round = {any_stays ? kFullWarp >> (kWindow - count) : taken, any_stays};
}

// A box's rank after the round's picks, or 0 if it is one of them.
template <class T, class S>
__device__ __forceinline__ Rank<S> after_picks(const Entry<T, S>& entry, const Round& round, const Rule<T, S>& rule,
                                               const OverlapFilter<T>& filter, const Shared<T, S>& shared) {
  S score = score_of<S>(entry.rank);
  bool is_pick = false;
  unsigned near = shared.window_index.near(entry.box, filter);
  if (round.is_reordered) {
    unsigned slots = 0;
    for (; near; near &= near - 1) slots |= shared.slot_bits[lowest_bit(near)];
    near = slots;
  }
  near &= round.slots;
  for (; near; near &= near - 1) {
    const Entry<T, S> pick = shared.picks[lowest_bit(near)];
    is_pick |= index_of(pick.rank) == index_of(entry.rank);
    score = product(score, factor_between(pick, entry, rule));
  }
  // A score that fell below the minimum stays there. A pick whose shrunk box is empty has kept its rank.
  const Rank<S> rank = rule.rank_if_left(score, index_of(entry.rank));
  return is_pick || rank >= shared.picks[kWindow - 1 - __clz(round.slots)].rank ? 0 : rank;
}

// Returns how many boxes it picked, and has some thread call `emit(number, rank)` for each.
// Where rounds give few picks, because all boxes overlap or scores are negative, it makes ever longer stretches of
// single picks between them.
template <class T, class S, int InRegisters, class Emit>
__device__ __forceinline__ int suppress(RemainingBoxes<T, S, InRegisters>& remaining, int limit, const Rule<T, S>& rule,
                                        const OverlapFilter<T>& filter, const Emit& emit, Shared<T, S>& shared) {
  // Decay can raise a negative score as far as 0.
  const Rank<S> safe_floor = rule.min_score < 0 ? pack_rank<S>(ordered_bits(S{0}), 0) + 1 : 1;
  BlockBest<Rank<S>> block_best(shared.best);
  for (int picked = 0, singles = 0;;) {
    Window<Rank<S>> window = fill_window(remaining, shared);
    if (window.size == 0) return picked;
    window.floor = greater(window.floor, safe_floor);
    test_window(window.size, rule, shared);
    const int builder = kSelectWarps - 1 - warp_index();
    if (warp_index() == 0) pick_from_window(window, rule, shared);
    if (builder < OverlapIndex::kBuilders)
      shared.window_index.build(builder, Box<T>(shared.window[lane_index()].box), filter);
    __syncthreads();
    const Round round = shared.round;
    const int count = __popc(round.slots), number = picked + __popc(round.slots & earlier_lanes());
    if (warp_index() == 0 && round.slots >> lane_index() & 1 && number < limit)
      emit(number, shared.picks[lane_index()].rank);
    if ((picked += count) >= limit) return limit;
    if (window.floor == 1) return picked;  // the window held every box
    if (count > 0)
      remaining.update([&](const Entry<T, S>& entry) { return after_picks(entry, round, rule, filter, shared); });

    singles = count < kMinPicksPerRound ? min(4 * singles + 3, kMaxSinglePicks) : 0;
    for (int single = 0; single < singles; ++single) {
      const Rank<S> best = block_best(remaining.best());
      if (!best) return picked;
      if (threadIdx.x == 0) emit(picked, best);
      if (++picked == limit) return picked;
      const Entry<T, S> pick = remaining.load(best);
      remaining.update([&](const Entry<T, S>& entry) -> Rank<S> {
        if (entry.rank == best) return 0;
        const S factor = factor_between(pick, entry, rule);
        return factor != 1 ? rule.decay(entry.rank, factor) : entry.rank;
      });
    }
  }
}

}  // namespace fastdet::suppression::soft

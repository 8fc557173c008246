// NMS on the CPU with a tournament tree, on one thread. The candidates are put in an R-tree, by class and then by
// position in the image, and each node also holds the best rank below each of its children. So the next pick is found
// from the root, and a pick touches only the remaining boxes near it. The cost follows the number of overlaps, and not
// the square of the number of boxes.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/box_tree.h"
#include "common/radix_sort.h"
#include "nms/nms.h"

namespace fastdet::suppression {

template <class T, class S>
struct Candidate {
  Box<T> box;
  Rank<S> rank;
  int64_t label;
};

// Each box's place on a Z-order curve through all four coordinates, so that close places have close sizes too.
template <class T, class S>
std::vector<uint32_t> curve_places(const std::vector<Candidate<T, S>>& candidates) {
  // Measured on a sample, without its extremes, so that a few wild boxes do not squeeze the rest into one cell.
  constexpr size_t kSamples = 128;
  const size_t samples = std::min(kSamples, candidates.size()), trimmed = samples / 64;
  T lows[2][kSamples], highs[2][kSamples], origin[2], scale[2];
  for (size_t i = 0; i < samples; ++i) {
    const Box<T>& box = candidates[i * candidates.size() / samples].box;
    lows[0][i] = box.x1, lows[1][i] = box.y1, highs[0][i] = box.x2, highs[1][i] = box.y2;
  }
  for (int axis = 0; axis < 2; ++axis) {
    std::partial_sort(lows[axis], lows[axis] + trimmed + 1, lows[axis] + samples);
    std::partial_sort(highs[axis], highs[axis] + trimmed + 1, highs[axis] + samples, std::greater<>());
    origin[axis] = lows[axis][trimmed];
    scale[axis] = 256 / greater(highs[axis][trimmed] - origin[axis], std::numeric_limits<T>::epsilon());
  }
  const auto spread = [&](T coordinate, int axis) {
    auto bits = static_cast<uint32_t>(lesser(greater((coordinate - origin[axis]) * scale[axis], T{0}), T{255}));
    bits = (bits | bits << 12) & 0x000f000f;
    bits = (bits | bits << 6) & 0x03030303;
    return (bits | bits << 3) & 0x11111111;
  };
  std::vector<uint32_t> places(candidates.size());
  for (size_t i = 0; i < places.size(); ++i) {
    const Box<T>& box = candidates[i].box;
    places[i] = spread(box.x1, 0) << 3 | spread(box.y1, 1) << 2 | spread(box.x2, 0) << 1 | spread(box.y2, 1);
  }
  return places;
}

template <class T, class S>
class Tournament {
 public:
  // There must be at least one candidate.
  Tournament(const std::vector<Candidate<T, S>>& candidates, const Rule<T, S>& rule)
      : Tournament(candidates, rule, tree_order(candidates)) {}

  // The rank of the next pick, or 0 when nothing is left.
  Rank<S> best() const { return best_; }

  void pick() {
    int64_t position = 0;
    for (int level = tree_.top(); level >= 0; --level) {
      const Rank<S>* ranks = child_ranks_[tree_.id(level, position)].ranks;
      int slot = 0;
      for (int i = 0; i < kFanOut; ++i) slot += ranks[i] == best_ ? i : 0;
      position = position * kFanOut + slot;
    }
    Pick pick{tree_.box(position), position, 0, static_cast<int64_t>(labels_.size()) - 1};
    if (has_classes_) {
      const auto [first, end] = std::equal_range(labels_.begin(), labels_.end(), labels_[position]);
      pick.first = first - labels_.begin();
      pick.last = end - labels_.begin() - 1;
    }
    best_ = apply(pick, tree_.top(), 0, best_);
  }

 private:
  static constexpr int kFanOut = BoxTree<T>::kFanOut, kFanOutBits = BoxTree<T>::kFanOutBits;

  // The state of one node's children.
  struct ChildRanks {
    Rank<S> ranks[kFanOut];
    uint32_t alive;

    void set(int slot, Rank<S> rank) {
      ranks[slot] = rank;
      alive = (alive & ~(1u << slot)) | uint32_t{rank != 0} << slot;
    }

    Rank<S> best() const {
      Rank<S> even = 0, odd = 0;  // two chains of comparisons, to halve the wait
      for (int i = 0; i < kFanOut; i += 2) even = greater(even, ranks[i]), odd = greater(odd, ranks[i + 1]);
      return greater(even, odd);
    }
  };

  struct Pick {
    Box<T> box;
    int64_t position, first, last;  // its own, and the two ends of its class
  };

  static std::vector<int> tree_order(const std::vector<Candidate<T, S>>& candidates) {
    std::vector<int> order(candidates.size());
    std::iota(order.begin(), order.end(), 0);
    const std::vector<uint32_t> places = curve_places(candidates);
    sort_by_key(order, [&](int i) { return places[i]; });
    sort_by_key(order, [&](int i) { return static_cast<uint64_t>(candidates[i].label); });
    return order;
  }

  Tournament(const std::vector<Candidate<T, S>>& candidates, const Rule<T, S>& rule, const std::vector<int>& order)
      : rule_(rule),
        min_iou_(rule.min_iou()),
        affects_disjoint_boxes_(rule.affects_disjoint_boxes()),
        tree_(order.size(), rule.offset, [&](int64_t position) { return candidates[order[position]].box; }),
        child_ranks_(tree_.size()),
        labels_(order.size()) {
    for (size_t position = 0; position < order.size(); ++position) {
      child_ranks_[position / kFanOut].set(position % kFanOut, candidates[order[position]].rank);
      labels_[position] = candidates[order[position]].label;
    }
    for (int level = 0; level < tree_.top(); ++level) {
      for (int64_t node = 0; node < tree_.width(level); ++node) {
        child_ranks_[tree_.id(level + 1, node / kFanOut)].set(node % kFanOut,
                                                              child_ranks_[tree_.id(level, node)].best());
      }
    }
    has_classes_ = labels_.front() != labels_.back();
    best_ = child_ranks_.back().best();
  }

  // One bit for each child of `node` that holds any of the positions from `first` to `last`.
  static uint32_t slots_holding(int64_t first, int64_t last, int level, int64_t node) {
    const auto slots_before = [&](int64_t child) {
      return (1u << std::clamp<int64_t>(child - node * kFanOut, 0, kFanOut)) - 1;
    };
    return slots_before((last >> level * kFanOutBits) + 1) & ~slots_before(first >> level * kFanOutBits);
  }

  // Removes the pick and demotes the boxes that it overlaps below one node, whose best rank was `best`. Returns the new
  // best.
  Rank<S> apply(const Pick& pick, int level, int64_t node, Rank<S> best) {
    ChildRanks& children = child_ranks_[tree_.id(level, node)];
    const uint32_t near = affects_disjoint_boxes_ ? ~0u : tree_.reaching(level, node, pick.box, min_iou_);
    uint32_t slots = near & children.alive;
    if (has_classes_) slots &= slots_holding(pick.first, pick.last, level, node);
    const int64_t own = pick.position >> level * kFanOutBits;
    slots |= uint32_t{own >> kFanOutBits == node} << (own & (kFanOut - 1));
    bool stale = false;
    for (; slots; slots &= slots - 1) {
      const int slot = std::countr_zero(slots);
      const int64_t child = node * kFanOut + slot;
      const Rank<S> before = children.ranks[slot];
      const Rank<S> after = level > 0 ? apply(pick, level - 1, child, before)
                            : child == pick.position
                                ? 0
                                : rule_.demote(before, iou(pick.box, tree_.box(child), rule_.offset));
      children.set(slot, after);
      stale |= (before == best && after != before) || after > before;  // decay raises a negative score
    }
    return stale ? children.best() : best;
  }

  Rule<T, S> rule_;
  T min_iou_;                    // a pick changes no box that it overlaps by less
  bool affects_disjoint_boxes_;  // ... unless the rule acts at IoU 0
  BoxTree<T> tree_;
  std::vector<ChildRanks> child_ranks_;
  std::vector<uint64_t> labels_;  // by position, so ascending
  bool has_classes_;
  Rank<S> best_;
};

// The ranks of the picks, in order. It stops after `limit`, or before a rank below `floor`, which is at least 1.
template <class T, class S>
std::vector<Rank<S>> suppress(const std::vector<Candidate<T, S>>& candidates, const Rule<T, S>& rule, size_t limit,
                              Rank<S> floor = 1) {
  std::vector<Rank<S>> picks;
  if (candidates.empty()) return picks;
  for (Tournament<T, S> tournament(candidates, rule); picks.size() < limit && tournament.best() >= floor;
       tournament.pick()) {
    picks.push_back(tournament.best());
  }
  return picks;
}

}  // namespace fastdet::suppression

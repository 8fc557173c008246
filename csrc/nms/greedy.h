// Hard NMS of one class on the CPU, in rounds. A round sorts only a batch of the best boxes and runs greedy NMS on it.
// It then filters the other boxes, a vector at a time, against those that it kept. The batch grows from round to round,
// so where few boxes survive, most are gone before they are ever sorted.
//
// The cost is quadratic in the survivors. So a long list that does not thin out is handed back, for tournament.h.
#pragma once

#include <bit>
#include <span>
#include <vector>

#include "common/box_vectors.h"
#include "common/radix_sort.h"
#include "common/rank.h"

namespace fastdet::suppression {

// Best first. Equal scores keep their order.
template <class S>
void sort_by_score(std::span<int> rows, const S* scores) {
  sort_by_key(rows, [scores](int row) { return ~ordered_bits(scores[row]); });
}

template <class T, class S>
class GreedyFilter {
 public:
  // `threshold` is not negative.
  GreedyFilter(const Box<T>* boxes, const S* scores, T threshold)
      : boxes_(boxes), scores_(scores), threshold_(threshold), area_factor_(threshold / (1 + threshold)) {}

  // Appends the survivors among `rows` to `kept`, best first. `rows` ascend, and are overwritten. Returns the rows that
  // it left undecided: they rank below the survivors, and no survivor suppresses them.
  std::span<int> run(std::span<int> rows, std::vector<int>& kept) {
    for (size_t batch = kFirstBatch; rows.size() > 2 * batch; batch = std::min(kGrowth * batch, kLongList / 2)) {
      const size_t before = split_off_best(rows, batch);
      if (batch_.size() > kLongList) {  // the sample gave too low a cutoff
        std::ranges::copy(batch_, rows.begin() + before);
        return rows;
      }
      suppress_batch(batch_, kept);
      rows = filter(rows.first(before));
      const bool is_worthwhile = (before - rows.size()) * kTestsPerRemoval * kLanes >= before * picks_.size();
      if (rows.size() > kLongList && !is_worthwhile) return rows;
    }
    suppress_batch(rows, kept);
    return {};
  }

 private:
  using V = simd::Vec<T>;
  static constexpr int kLanes = simd::lanes<T>;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr T kHugeArea = 0x1p50;  // between this and its inverse, no IoU overflows or underflows

  static constexpr size_t kFirstBatch = 32, kGrowth = 3;
  // Testing a vector against one box took 0.9 ns. The tournament took 250 ns or more for each box that it keeps, and
  // about 50 ns for each that it removes.
  static constexpr size_t kLongList = (kLanes == 16 ? 400 : 300) * kLanes, kTestsPerRemoval = 70;

  struct Pick {
    Box<T> box;
    T area, scaled_area;  // the second is infinite for a box with no area, which suppresses nothing
  };

  // Up to a vector of rows.
  struct Block {
    Box<V> boxes;
    V areas;
    uint32_t lanes;  // one bit for each that holds a row

    // `iou` in each lane, except that where that is 0 this may be NaN. Neither exceeds the threshold.
    FASTDET_INLINE V overlaps(const Pick& pick) const {
      using simd::broadcast;
      const Box<T>& box = pick.box;
      const V shared =
          intersection(boxes, {broadcast(box.x1), broadcast(box.y1), broadcast(box.x2), broadcast(box.y2)});
      return shared / (areas + pick.area - shared);
    }
  };

  FASTDET_INLINE Block block_at(std::span<const int> rows, size_t first) const {
    const size_t count = std::min<size_t>(kLanes, rows.size() - first);
    Box<T> packed[kLanes];
    for (size_t i = 0; i < kLanes; ++i) packed[i] = boxes_[rows[first + std::min(i, count - 1)]];
    const Box<V> boxes = simd::load_boxes(&packed[0].x1, kLanes);
    return {boxes, area(boxes), (1u << count) - 1};
  }

  Pick pick_of(int row, T area) const { return {boxes_[row], area, area > 0 ? area_factor_ * area : kInfinity}; }

  // One bit for each row that none of this round's picks suppresses. IoU > t is the same as intersection > t / (1 +
  // t) × (sum of the areas), which needs no division but rounds differently. Near equality each term is at most the
  // row's own area, which so bounds the error. Within that error, the exact IoU decides.
  FASTDET_INLINE uint32_t survivors(const Block& block) const {
    using simd::broadcast;
    const Box<V>& boxes = block.boxes;
    V most = broadcast(-kInfinity);
#pragma GCC unroll 2
    for (const auto& [box, area, scaled_area] : picks_) {
      const V width = lesser(boxes.x2, broadcast(box.x2)) - greater(boxes.x1, broadcast(box.x1));
      const V height = lesser(boxes.y2, broadcast(box.y2)) - greater(boxes.y1, broadcast(box.y1));
      most = greater(simd::fma(greater(width, V{}), height, -broadcast(scaled_area)), most);
    }
    const V areas = greater(block.areas, V{}), excess = most - area_factor_ * areas;
    const V error = 64 * std::numeric_limits<T>::epsilon() * areas + 1 / kHugeArea;
    const uint32_t below = simd::bits(excess < -error), above = simd::bits(excess > error);
    if (!has_huge_pick_ && !(block.lanes & ~below & ~above)) return block.lanes & below;
    most = V{};
    for (const Pick& pick : picks_) most = greater(block.overlaps(pick), most);
    return block.lanes & ~simd::bits(most > threshold_);
  }

  // Moves about the best `count` rows to `batch_`, and the rest to the front. Both still ascend. Returns how many stay.
  size_t split_off_best(std::span<int> rows, size_t count) {
    // The cutoff is the fourth best of an even sample.
    const size_t step = count / 4;
    Rank<S> best[4] = {};
    for (size_t i = 0; i < rows.size(); i += step) {
      Rank<S> rank = make_rank(scores_[rows[i]], rows[i]);
      for (Rank<S>& held : best) {
        const Rank<S> lower = lesser(held, rank);
        held = greater(held, rank), rank = lower;
      }
    }
    const S cutoff = score_of<S>(best[3]);
    const int last = index_of(best[3]);
    batch_.resize(rows.size());
    size_t taken = 0, left = 0;
    for (const int row : rows) {
      const bool takes = (scores_[row] > cutoff) | ((scores_[row] == cutoff) & (row <= last));
      batch_[taken] = rows[left] = row;
      taken += takes, left += !takes;
    }
    batch_.resize(taken);
    return left;
  }

  // Greedy NMS, a vector at a time: against the earlier picks, and then among the vector's own survivors.
  void suppress_batch(std::span<int> rows, std::vector<int>& kept) {
    sort_by_score(rows, scores_);
    picks_.clear();
    has_huge_pick_ = false;
    for (size_t first = 0; first < rows.size(); first += kLanes) {
      const Block block = block_at(rows, first);
      const auto pick_at = [&](int lane) { return pick_of(rows[first + lane], block.areas[lane]); };
      uint32_t alive = survivors(block);
      for (uint32_t rest = alive; rest & (rest - 1); rest &= rest - 1) {
        const int lane = std::countr_zero(rest);
        const uint32_t suppressed = simd::bits(block.overlaps(pick_at(lane)) > threshold_) & ~1u << lane;
        alive &= ~(suppressed & -(alive >> lane & 1));  // a branch here would be mispredicted
      }
      for (; alive; alive &= alive - 1) {
        picks_.push_back(pick_at(std::countr_zero(alive)));
        has_huge_pick_ |= picks_.back().area > kHugeArea;
        kept.push_back(rows[first + std::countr_zero(alive)]);
      }
    }
  }

  // Drops the rows that this round's picks suppress.
  std::span<int> filter(std::span<int> rows) const {
    size_t left = 0;
    for (size_t first = 0; first < rows.size(); first += kLanes) {
      for (uint32_t alive = survivors(block_at(rows, first)); alive; alive &= alive - 1) {
        rows[left++] = rows[first + std::countr_zero(alive)];
      }
    }
    return rows.first(left);
  }

  const Box<T>* boxes_;
  const S* scores_;
  T threshold_, area_factor_;
  std::vector<int> batch_;
  std::vector<Pick> picks_;  // of this round
  bool has_huge_pick_ = false;
};

}  // namespace fastdet::suppression

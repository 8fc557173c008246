// The steps of a dense assigner, in order. Each runs for all points, or for all boxes, before the next begins.
// A step for a box gets the device's `scan`, which goes over the points inside a region:
//   scan.each(region, visit)        calls visit(point).
//   scan.best(region, k, rank_of)   gives the k highest of rank_of(point, the k-th highest so far), best first, then 0.
//   scan.add(counter, value)        adds once, safely beside other boxes.
#pragma once

#include "dense_assignment/rules.h"

namespace fastdet::dense {

inline constexpr int kBackground = -1;

// For each point: kOneClaim + the box's index, summed over the boxes that claim it.
using Claims = unsigned long long;
inline constexpr Claims kOneClaim = Claims{1} << 32;

template <class Rule, class FocalSum>
FASTDET_HOST_DEVICE void prepare_point(const Rule& rule, Claims* claims, int point, const FocalSum& focal_sum) {
  claims[rule.at(point)] = 0;
  rule.point_terms[rule.at(point)] = rule.prepare(point, focal_sum);
}

template <class Rule, class Scan, class Best>
FASTDET_HOST_DEVICE void claim(const Rule& rule, Claims* claims, int box, const Scan& scan, const Best& best, int k) {
  for (int i = 0; i < k; ++i) {
    if (const auto rank = best[i]) scan.add(claims[rule.at(index_of(rank))], kOneClaim + box);
  }
}

template <class T, class Scan>
FASTDET_HOST_DEVICE void claim_points(const TaskAligned<T>& rule, Claims* claims, int box, const Scan& scan) {
  const Truth<T> truth = rule.truth(box);
  const T aspect = rule.aspect(truth.box);
  const auto best = scan.best(truth.region, rule.batch.top_k, [&](int point, Rank<T>) -> Rank<T> {
    const T alignment = rule.alignment(truth, point, rule.overlap(truth, aspect, point));
    return alignment <= 0 ? 0 : make_rank(alignment, point);
  });
  claim(rule, claims, box, scan, best, rule.batch.top_k);
}

template <class T, class Scan>
FASTDET_HOST_DEVICE void claim_points(const DynamicK<T>& rule, Claims* claims, int box, const Scan& scan) {
  const Truth<T> truth = rule.truth(box);
  const auto overlaps = scan.best(truth.region, rule.batch.top_k, [&](int point, Rank<T>) -> Rank<T> {
    const T overlap = rule.is_candidate(point) ? iou(truth.box, rule.predicted(point)) : 0;
    return overlap > 0 ? make_rank(overlap, point) : 0;
  });
  double total = 0;
  for (int i = 0; i < rule.batch.top_k; ++i) {
    if (const Rank<T> rank = overlaps[i]) total += score_of<T>(rank);
  }
  const int k = lesser(greater(static_cast<int>(total), 1), rule.batch.top_k);
  const auto best = scan.best(truth.region, k, [&](int point, Rank<T> floor) -> Rank<T> {
    if (!rule.is_candidate(point)) return 0;
    return make_rank(-rule.cost(truth, point, floor ? -score_of<T>(floor) : rule.kInfinity), point);
  });
  claim(rule, claims, box, scan, best, k);
}

// A contested point goes to the best of all the image's boxes, even to one that did not claim it.
// `rank_of(box, the best rank so far)` is 0 for a box that cannot have the point.
template <class T, class RankOf>
FASTDET_HOST_DEVICE int winner(const Image<T>& image, Claims claims, const RankOf& rank_of) {
  if (claims < 2 * kOneClaim) return claims ? static_cast<int>(claims - kOneClaim) : kBackground;
  Rank<T> best = 0;
  for (int box = 0, count = image.box_count(); box < count; ++box) best = greater(rank_of(box, best), best);
  return index_of(best);
}

// Leaves the pair's alignment as the point's quality, and its overlap in `point_terms`.
template <class T>
FASTDET_HOST_DEVICE void resolve_point(const TaskAligned<T>& rule, const Claims* claims, int point) {
  const T x = rule.x(point), y = rule.y(point);
  const int box = winner(rule, claims[rule.at(point)], [&](int other_box, Rank<T> best) -> Rank<T> {
    const Truth<T> truth = rule.truth(other_box);
    if (!is_inside(truth.region, x, y)) return 0;
    if (best && iou(truth.box, rule.predicted(point)) < score_of<T>(best)) return 0;  // the complete IoU is no higher
    return make_rank(rule.overlap(truth, rule.aspect(truth.box), point), other_box);
  });
  rule.match(point) = box;
  rule.quality(point) = 0;
  if (box == kBackground) return;
  const Truth<T> truth = rule.truth(box);
  const T overlap = rule.overlap(truth, rule.aspect(truth.box), point);
  rule.quality(point) = rule.alignment(truth, point, overlap);
  rule.point_terms[rule.at(point)] = overlap;
}

template <class T>
FASTDET_HOST_DEVICE void resolve_point(const DynamicK<T>& rule, const Claims* claims, int point) {
  const int box = winner(rule, claims[rule.at(point)], [&](int other_box, Rank<T> best) {
    return make_rank(-rule.cost(rule.truth(other_box), point, best ? -score_of<T>(best) : rule.kInfinity), other_box);
  });
  rule.match(point) = box;
  rule.quality(point) = box == kBackground ? 0 : iou(rule.truth(box).box, rule.predicted(point));
}

// Drops all but the box's `keep` best points, and scales the alignments so that the best equals the best overlap.
template <class T, class Scan>
FASTDET_HOST_DEVICE void normalise_box(const TaskAligned<T>& rule, int box, const Scan& scan) {
  const Box<T> region = rule.truth(box).region;
  const int keep = rule.params.keep;
  const auto rank_of = [&](int point, Rank<T> = 0) -> Rank<T> {
    return rule.match(point) == box ? make_rank(rule.quality(point), point) : 0;
  };
  const auto alignments = scan.best(region, greater(keep, 1), rank_of);
  const Rank<T> best = alignments[0], floor = greater<Rank<T>>(keep ? alignments[keep - 1] : 0, 1);
  if (!best) return;
  const Rank<T> overlap = scan.best(region, 1, [&](int point, Rank<T>) -> Rank<T> {
    return rank_of(point) >= floor ? make_rank(rule.point_terms[rule.at(point)], point) : 0;
  })[0];
  scan.each(region, [&](int point) {
    if (const Rank<T> rank = rank_of(point); rank >= floor) {
      rule.quality(point) = product(rule.quality(point), score_of<T>(overlap)) / (score_of<T>(best) + T(1e-9));
    } else if (rank) {
      rule.match(point) = kBackground, rule.quality(point) = 0;
    }
  });
}

}  // namespace fastdet::dense

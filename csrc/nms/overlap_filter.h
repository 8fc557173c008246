// A cheap, conservative test that rejects most pairs of boxes before their IoU is computed.
//
// The IoU of two boxes is at most the IoU of their intervals on one axis. So at an IoU of t or more, the intervals
// overlap by at least t / (1 + t) of the sum of their lengths. The boxes therefore still intersect after each is shrunk
// on every side by that fraction of its size. Shrunk boxes are fp32 for any input, since rounding never reverses the
// order of two edges.
#pragma once

#include <algorithm>

#include "common/cuda.h"
#include "nms/nms.h"

namespace fastdet::suppression {

using ShrunkBox = Box<float>;

struct Interval {
  float low, high;
};

inline constexpr float kFar = 1e38f;  // edges are clamped to this, so that they are finite and so are their differences

// Under the given rule, a pick cannot change a box unless their shrunk boxes intersect.
template <class T>
class OverlapFilter {
 public:
  // The shrink factor is lowered, and the offset raised, by more than rounding can move IoU.
  template <class S>
  explicit OverlapFilter(const Rule<T, S>& rule) : offset_(rule.offset), passes_all_(rule.affects_disjoint_boxes()) {
    const double iou_bound = std::clamp(rule.min_iou() - 1e-6, 0.0, 1.0);
    shrink_factor_ = static_cast<T>(0.999 * iou_bound / (1 + iou_bound));
    min_area_ratio_ = static_cast<T>(0.999 * iou_bound);
  }

  __device__ __forceinline__ ShrunkBox shrink(const Box<T>& box) const {
    if (passes_all_) return {-kFar, -kFar, kFar, kFar};
    const T width = box.x2 - box.x1 + offset_, height = box.y2 - box.y1 + offset_;
    const T factor = width * height > T(1e-30) ? shrink_factor_ : 0;  // an area that underflows makes IoU inexact
    const T x = factor * width, y = factor * height, pad = T(1.001) * offset_;
    return {edge(box.x1 + x), edge(box.y1 + y), edge(box.x2 + (pad - x)), edge(box.y2 + (pad - y))};
  }

  // IoU is also at most the ratio of the two areas, so these intervals must intersect too.
  __device__ __forceinline__ Interval area_interval(const Box<T>& box) const {
    if (passes_all_) return {-kFar, kFar};
    const T size = area(box, offset_);
    return {edge(min_area_ratio_ * size), edge(size)};
  }

 private:
  static __device__ __forceinline__ float edge(T value) { return lesser(greater(value, T{-kFar}), T{kFar}); }

  T shrink_factor_, min_area_ratio_, offset_;
  bool passes_all_;
};

// A bit for each of `Count` shrunk boxes that intersects `own`. Subtractions run at twice the rate of comparisons, so
// the test collects their signs.
template <int Count>
__device__ __forceinline__ unsigned intersection_mask(const ShrunkBox& own, const ShrunkBox* shrunk_boxes) {
  unsigned disjoint = ~0u;
#pragma unroll 8
  for (int i = Count - 1; i >= 0; --i) {
    const ShrunkBox other = shrunk_boxes[i];
    const unsigned signs = __float_as_uint(other.x2 - own.x1) | __float_as_uint(own.x2 - other.x1) |
                           __float_as_uint(other.y2 - own.y1) | __float_as_uint(own.y2 - other.y1);
    disjoint = disjoint << 1 | signs >> 31;
  }
  return ~disjoint;
}

}  // namespace fastdet::suppression

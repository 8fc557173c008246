// A cheap test that clears most pairs of boxes before their IoU is computed.
// IoU is at most the IoU of two boxes' spans on one axis. So at IoU t or more, the spans share t / (1 + t) of the sum
// of their lengths, and the boxes still meet after each has lost that share of its size from every side. What is left
// of a box is its core. Cores are fp32 for any box, since rounding never reverses the order of two edges.
#pragma once

#include <algorithm>

#include "common/cuda.h"
#include "nms/nms.h"

namespace fastdet::suppression {

using Core = Box<float>;

struct Span {
  float low, high;
};

inline constexpr float kFar = 1e38f;  // edges are clamped to this, so that they are finite and so are their differences

// Under a rule, a pick changes no box whose core its own core misses.
template <class T>
class Reach {
 public:
  // The share is lowered, and the offset raised, by more than rounding can move IoU.
  template <class S>
  explicit Reach(const Rule<T, S>& rule) : offset_(rule.offset), everywhere_(rule.reaches_all()) {
    const double least_iou = std::clamp(rule.least_iou() - 1e-6, 0.0, 1.0);
    share_ = static_cast<T>(0.999 * least_iou / (1 + least_iou));
    least_ratio_ = static_cast<T>(0.999 * least_iou);
  }

  __device__ __forceinline__ Core core(const Box<T>& box) const {
    if (everywhere_) return {-kFar, -kFar, kFar, kFar};
    const T width = box.x2 - box.x1 + offset_, height = box.y2 - box.y1 + offset_;
    const T share = width * height > T(1e-30) ? share_ : 0;  // an area that underflows makes IoU inexact
    const T x = share * width, y = share * height, pad = T(1.001) * offset_;
    return {edge(box.x1 + x), edge(box.y1 + y), edge(box.x2 + (pad - x)), edge(box.y2 + (pad - y))};
  }

  // IoU is also at most the ratio of the two areas, so these spans meet too.
  __device__ __forceinline__ Span area_span(const Box<T>& box) const {
    if (everywhere_) return {-kFar, kFar};
    const T size = area(box, offset_);
    return {edge(least_ratio_ * size), edge(size)};
  }

 private:
  static __device__ __forceinline__ float edge(T value) { return lesser(greater(value, T{-kFar}), T{kFar}); }

  T share_, least_ratio_, offset_;
  bool everywhere_;
};

// A bit for each of `Count` cores that meets `own`. Subtractions run at twice the rate of comparisons, so the test
// collects their signs.
template <int Count>
__device__ __forceinline__ unsigned cores_meeting(const Core& own, const Core* cores) {
  unsigned apart = ~0u;
#pragma unroll 8
  for (int i = Count - 1; i >= 0; --i) {
    const Core other = cores[i];
    const unsigned signs = __float_as_uint(other.x2 - own.x1) | __float_as_uint(own.x2 - other.x1) |
                           __float_as_uint(other.y2 - own.y1) | __float_as_uint(own.y2 - other.y1);
    apart = apart << 1 | signs >> 31;
  }
  return ~apart;
}

}  // namespace fastdet::suppression

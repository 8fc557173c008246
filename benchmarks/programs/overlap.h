// The four kinds of overlap in double precision, for the checks.
#pragma once

#include <array>
#include <numbers>

#include "common/overlap.h"
#include "scene.h"

namespace fastdet::bench {

class ExactOverlap {
 public:
  ExactOverlap(overlap::Kind kind, const Box<float>& a, const Box<float>& b)
      : kind_(kind), a_{a.x1, a.y1, a.x2, a.y2}, b_{b.x1, b.y1, b.x2, b.y2} {
    const Parts parts(a_, b_);
    alpha_ = kind == overlap::kComplete ? parts.aspect / (1 - parts.iou + parts.aspect) : 0;
  }

  double value() const { return value_at(a_); }

  // By a corner of the first box, by central differences, with α held constant.
  double slope(int corner) const {
    constexpr double kStep = 1e-7;
    Corners above = a_, below = a_;
    above[corner] += kStep, below[corner] -= kStep;
    return (value_at(above) - value_at(below)) / (2 * kStep);
  }

 private:
  using Corners = std::array<double, 4>;

  struct Parts {
    double iou, gap, distance, aspect;

    Parts(const Corners& a, const Corners& b) {
      const auto square = [](double x) { return x * x; };
      const auto shared = [&](int i) { return std::max(std::min(a[i + 2], b[i + 2]) - std::max(a[i], b[i]), 0.0); };
      const auto hull = [&](int i) { return std::max(a[i + 2], b[i + 2]) - std::min(a[i], b[i]); };
      const auto offset = [&](int i) { return (a[i] + a[i + 2] - b[i] - b[i + 2]) / 2; };
      const auto size = [](const Corners& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
      const auto angle = [](const Corners& box) { return std::atan2(box[2] - box[0], box[3] - box[1]); };
      const double inter = shared(0) * shared(1), united = size(a) + size(b) - inter;
      iou = inter / united;
      gap = 1 - united / (hull(0) * hull(1));
      distance = (square(offset(0)) + square(offset(1))) / (square(hull(0)) + square(hull(1)));
      aspect = square(2 / std::numbers::pi * (angle(a) - angle(b)));
    }
  };

  double value_at(const Corners& a) const {
    const Parts parts(a, b_);
    const double penalty = kind_ == overlap::kIou ? 0 : kind_ == overlap::kGeneralized ? parts.gap : parts.distance;
    return parts.iou - penalty - alpha_ * parts.aspect;
  }

  overlap::Kind kind_;
  Corners a_, b_;
  double alpha_;
};

}  // namespace fastdet::bench

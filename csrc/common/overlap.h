// IoU and its three penalised kinds, with their gradient: the maths of the pairwise ops and of the losses.
#pragma once

#include "common/box.h"

namespace fastdet::overlap {

enum Kind { kIou, kGeneralized, kDistance, kComplete };  // as fastdet/ops/reference/overlap.py numbers them

template <Kind K>
using KindTag = std::integral_constant<Kind, K>;

// Calls `body(T{}, KindTag<kind>{})`, with T float or double, for a kind from `First` on.
template <Kind First, class Body>
void dispatch(Dtype dtype, Kind kind, const Body& body) {
  if constexpr (First < kComplete) {
    if (kind != First) return dispatch<static_cast<Kind>(First + 1)>(dtype, kind, body);
  }
  dispatch_math(dtype, [&](auto number) { body(number, KindTag<First>{}); });
}

template <class T>
inline constexpr T kTiny = std::numeric_limits<T>::min();

template <class T>
inline constexpr T kPerRadian = 0.6366197723675814;  // 2 / π

// Here and below, V is T for one box or pair, or a vector of T.
// The angle of the box's diagonal in right angles, or 0 for a point.
// `atan2` is the device's own, and is not called on (0, 0).
template <class T, class V, class Atan2>
FASTDET_HOST_DEVICE V aspect(const Box<V>& box, const Atan2& atan2) {
  const V width = box.x2 - box.x1 + 0, height = box.y2 - box.y1;  // adding 0 turns -0, which atan2 tells apart, into 0
  const auto is_point = width * width + height * height < kTiny<T>;
  return kPerRadian<T> * atan2(is_point ? V{} : width, is_point ? 1 - V{} : height);
}

template <class V>
struct Pair {
  Box<V> a, b;
  V areas;         // a's plus b's
  V dx, dy, turn;  // a's centre and aspect, minus b's
};

// One way to keep denominators from 0: a floor under each.
template <class V>
struct Floors {
  V floor, alpha_floor;

  FASTDET_HOST_DEVICE V area(V value) const { return greater(value, floor); }
  FASTDET_HOST_DEVICE V diagonal(V value) const { return greater(value, floor); }
  FASTDET_HOST_DEVICE V alpha(V value) const { return greater(value, alpha_floor); }
};

// The other, which is torchvision's for its pairwise ops. `eps` is positive, and `floor` guards only the gradient.
template <class V>
struct Added {
  V floor, eps;

  FASTDET_HOST_DEVICE V area(V value) const { return value; }
  FASTDET_HOST_DEVICE V diagonal(V value) const { return value + eps; }
  FASTDET_HOST_DEVICE V alpha(V value) const { return value + eps; }
};

// IoU, GIoU and DIoU round alike on every device, since none of their products is fused into a sum.
template <Kind K, class T, class V>
class Terms {
 public:
  template <class Guard>
  FASTDET_HOST_DEVICE Terms(const Pair<V>& pair, const Guard& guard) : pair_(pair), floor_(guard.floor) {
    const Box<V>&a = pair.a, &b = pair.b;
    const V width = lesser(a.x2, b.x2) - greater(a.x1, b.x1), height = lesser(a.y2, b.y2) - greater(a.y1, b.y1);
    const V inter = product(greater(width, V{}), height);
    const auto overlap = inter > 0;
    shared_width_ = overlap ? width : V{};
    shared_height_ = overlap ? height : V{};
    union_ = overlap ? pair.areas - inter : pair.areas;
    iou_ = overlap ? inter / guard.area(pair.areas - inter) : V{};  // a GPU takes a slow path to divide 0

    hull_width_ = hull_side(a.x1, a.x2, b.x1, b.x2, width);
    hull_height_ = hull_side(a.y1, a.y2, b.y1, b.y2, height);
    if constexpr (K == kGeneralized) {
      hull_ = product(hull_width_, hull_height_);
      const V gap = (hull_ - union_) / guard.area(hull_);
      penalty_ = hull_ > 0 ? gap : V{};
    } else if constexpr (K != kIou) {
      hull_ = sum_of_squares(hull_width_, hull_height_);
      diagonal_ = guard.diagonal(hull_);
      penalty_ = sum_of_squares(pair.dx, pair.dy) / diagonal_;
    }
    if constexpr (K == kComplete) {
      v_ = pair.turn * pair.turn;
      alpha_ = v_ / guard.alpha(1 - iou_ + v_);
    }
  }

  FASTDET_HOST_DEVICE V overlap() const { return K == kComplete ? iou_ - penalty_ - alpha_ * v_ : iou_ - penalty_; }
  FASTDET_HOST_DEVICE V loss() const { return 1 - iou_ + penalty_ + alpha_ * v_; }

  // The loss's gradient, with α held constant, by boxes that were multiplied by `scale` to give the pair.
  // The loss is symmetric, so one formula serves both boxes.
  FASTDET_HOST_DEVICE Box<V> gradient1(V scale = all(1)) const { return gradient(pair_.a, pair_.b, 1, scale); }
  FASTDET_HOST_DEVICE Box<V> gradient2(V scale = all(1)) const { return gradient(pair_.b, pair_.a, -1, scale); }

 private:
  static FASTDET_HOST_DEVICE V all(T value) { return value - V{}; }

  // CIoU is free to round in its own way, and a GPU adds twice as fast as it compares.
  static FASTDET_HOST_DEVICE V hull_side(V low1, V high1, V low2, V high2, V shared) {
    return K == kComplete ? (high1 - low1) + (high2 - low2) - shared : greater(high1, high2) - lesser(low1, low2);
  }

  static FASTDET_HOST_DEVICE V sum_of_squares(V x, V y) {
    return K == kComplete ? x * x + y * y : product(x, x) + product(y, y);
  }

  // The derivative of max(a, b) by a. At a tie each gets half, as in PyTorch.
  static FASTDET_HOST_DEVICE V max_slope(V a, V b) { return a > b ? all(1) : a == b ? all(0.5) : V{}; }

  // by_x is the derivative of the loss by x. A denominator that rests on its floor has none.
  // The chain rule's `scale` multiplies the lengths, where it neither underflows nor comes too late for an overflow.
  FASTDET_HOST_DEVICE Box<V> gradient(const Box<V>& own, const Box<V>& other, T sign, V scale) const {
    const V per_union = 1 / greater(union_, floor_);
    V by_area = union_ >= floor_ ? iou_ * per_union : V{};
    V by_hull_width{}, by_hull_height{}, by_x{}, by_y{};
    if constexpr (K == kGeneralized) {
      const V inverse = 1 / greater(hull_, floor_), per_hull = hull_ > 0 ? inverse : V{};
      const V by_hull = hull_ >= floor_ ? union_ * per_hull * per_hull : per_hull;
      by_area -= per_hull;
      by_hull_width = by_hull * (hull_height_ * scale), by_hull_height = by_hull * (hull_width_ * scale);
    } else if constexpr (K != kIou) {
      const V per_hull = 1 / diagonal_, by_hull = hull_ >= floor_ ? -2 * penalty_ * per_hull : V{};
      by_hull_width = by_hull * (hull_width_ * scale), by_hull_height = by_hull * (hull_height_ * scale);
      by_x = sign * pair_.dx * scale * per_hull, by_y = sign * pair_.dy * scale * per_hull;
    }
    const V width = own.x2 - own.x1, height = own.y2 - own.y1, by_inter = -per_union - by_area;
    V by_width = product(by_area, height * scale), by_height = product(by_area, width * scale);
    if constexpr (K == kComplete) {
      const V norm = width * width + height * height, by_angle = 2 * kPerRadian<T> * sign * alpha_ * pair_.turn * scale;
      const V per_norm = norm < kTiny<T> ? V{} : 1 / greater(norm, all(kTiny<T>));
      by_width += by_angle * (height * per_norm), by_height -= by_angle * (width * per_norm);
    }

    // `inward` is 1 where this edge bounds the intersection, and 0 where it bounds the hull.
    const auto edge = [&](V by_size, V shared_across, V by_hull_size, V by_centre, V inward, T outward) {
      const V by_extent = by_size + product(by_inter * (shared_across * scale), inward);
      return K == kIou ? outward * by_extent : outward * (by_extent + by_hull_size * (1 - inward)) + by_centre;
    };
    return {edge(by_width, shared_height_, by_hull_width, by_x, max_slope(own.x1, other.x1), -1),
            edge(by_height, shared_width_, by_hull_height, by_y, max_slope(own.y1, other.y1), -1),
            edge(by_width, shared_height_, by_hull_width, by_x, max_slope(other.x2, own.x2), 1),
            edge(by_height, shared_width_, by_hull_height, by_y, max_slope(other.y2, own.y2), 1)};
  }

  Pair<V> pair_;
  V floor_;
  V shared_width_, shared_height_, union_, iou_;
  V hull_width_, hull_height_;
  V hull_{}, diagonal_{};  // the hull's area or c², and c² as a denominator
  V penalty_{};            // the fraction of the hull that is empty, or ρ²/c²
  V v_{}, alpha_{};
};

}  // namespace fastdet::overlap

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

// Here and below, V is T for one box or pair, or a vector of T.
// The angle of the box's diagonal, or 0 for a point. `atan2` is the device's own, and is not called on (0, 0).
template <class T, class V, class Atan2>
FASTDET_HOST_DEVICE V aspect(const Box<V>& box, const Atan2& atan2) {
  const V width = box.x2 - box.x1 + 0, height = box.y2 - box.y1;  // adding 0 turns -0, which atan2 tells apart, into 0
  const auto is_point = width * width + height * height < kTiny<T>;
  return atan2(is_point ? V{} : width, is_point ? 1 - V{} : height);
}

template <class V>
struct Pair {
  Box<V> a, b;
  V areas;         // a's plus b's
  V dx, dy, turn;  // a's centre and aspect, minus b's
};

// What keeps the denominators from 0.
template <class V>
struct Guards {
  V floor;        // under the union, and the hull's area and squared diagonal
  V alpha_floor;  // under α's
  V added;        // to the squared diagonal, and to α's
};

// No product is fused into a sum, so that IoU, GIoU and DIoU round alike on every device.
template <Kind K, class T, class V>
class Terms {
 public:
  FASTDET_HOST_DEVICE Terms(const Pair<V>& pair, const Guards<V>& guards) : pair_(pair), floor_(guards.floor) {
    const Box<V>&a = pair.a, &b = pair.b;
    const V width = lesser(a.x2, b.x2) - greater(a.x1, b.x1), height = lesser(a.y2, b.y2) - greater(a.y1, b.y1);
    const auto overlap = lesser(width, height) > 0;
    shared_width_ = overlap ? width : V{};
    shared_height_ = overlap ? height : V{};
    const V inter = overlap ? product(width, height) : V{};
    union_ = pair.areas - inter;
    iou_ = overlap ? inter / greater(union_, floor_) : V{};

    hull_width_ = greater(a.x2, b.x2) - lesser(a.x1, b.x1);
    hull_height_ = greater(a.y2, b.y2) - lesser(a.y1, b.y1);
    if constexpr (K == kGeneralized) {
      hull_ = product(hull_width_, hull_height_);
      const V gap = (hull_ - union_) / greater(hull_, floor_);
      penalty_ = hull_ > 0 ? gap : V{};
    } else if constexpr (K != kIou) {
      hull_ = product(hull_width_, hull_width_) + product(hull_height_, hull_height_) + guards.added;
      penalty_ = (product(pair.dx, pair.dx) + product(pair.dy, pair.dy)) / greater(hull_, floor_);
    }
    if constexpr (K == kComplete) {
      v_ = kAspectScale * pair.turn * pair.turn;
      alpha_ = v_ / greater(1 - iou_ + v_ + guards.added, guards.alpha_floor);
    }
  }

  FASTDET_HOST_DEVICE V overlap() const { return K == kComplete ? iou_ - penalty_ - alpha_ * v_ : iou_ - penalty_; }
  FASTDET_HOST_DEVICE V loss() const { return 1 - iou_ + penalty_ + alpha_ * v_; }

  // The loss's gradient, with α held constant, by boxes that were multiplied by `scale` to give the pair.
  // The loss is symmetric, so one formula serves both boxes.
  FASTDET_HOST_DEVICE Box<V> gradient1(V scale = all(1)) const { return gradient(pair_.a, pair_.b, 1, scale); }
  FASTDET_HOST_DEVICE Box<V> gradient2(V scale = all(1)) const { return gradient(pair_.b, pair_.a, -1, scale); }

 private:
  static constexpr T kAspectScale = 0.4052847345693511;  // 4 / π²

  static FASTDET_HOST_DEVICE V all(T value) { return value - V{}; }

  // The derivative of max(a, b) by a. A tie is shared, as in PyTorch.
  static FASTDET_HOST_DEVICE V share(V a, V b) { return a > b ? all(1) : a == b ? all(0.5) : V{}; }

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
      const V per_hull = 1 / greater(hull_, floor_), by_hull = hull_ >= floor_ ? -2 * penalty_ * per_hull : V{};
      by_hull_width = by_hull * (hull_width_ * scale), by_hull_height = by_hull * (hull_height_ * scale);
      by_x = sign * pair_.dx * scale * per_hull, by_y = sign * pair_.dy * scale * per_hull;
    }
    const V width = own.x2 - own.x1, height = own.y2 - own.y1, by_inter = -per_union - by_area;
    V by_width = product(by_area, height * scale), by_height = product(by_area, width * scale);
    if constexpr (K == kComplete) {
      const V norm = width * width + height * height, by_angle = 2 * kAspectScale * sign * alpha_ * pair_.turn * scale;
      const V per_norm = norm < kTiny<T> ? V{} : 1 / greater(norm, all(kTiny<T>));
      by_width += by_angle * (height * per_norm), by_height -= by_angle * (width * per_norm);
    }

    // `inward` is 1 where this edge bounds the intersection, and 0 where it bounds the hull.
    const auto edge = [&](V by_size, V shared_across, V by_hull_size, V by_centre, V inward, T outward) {
      const V by_extent = by_size + product(by_inter * (shared_across * scale), inward);
      return K == kIou ? outward * by_extent : outward * (by_extent + by_hull_size * (1 - inward)) + by_centre;
    };
    return {edge(by_width, shared_height_, by_hull_width, by_x, share(own.x1, other.x1), -1),
            edge(by_height, shared_width_, by_hull_height, by_y, share(own.y1, other.y1), -1),
            edge(by_width, shared_height_, by_hull_width, by_x, share(other.x2, own.x2), 1),
            edge(by_height, shared_width_, by_hull_height, by_y, share(other.y2, own.y2), 1)};
  }

  Pair<V> pair_;
  V floor_;
  V shared_width_, shared_height_, union_, iou_;
  V hull_width_, hull_height_;
  V hull_{}, penalty_{};  // the hull's area and the share of it that is empty, or c² and ρ²/c²
  V v_{}, alpha_{};
};

}  // namespace fastdet::overlap

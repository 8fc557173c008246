// The complete IoU loss, 1 - IoU + ρ²/c² + αv, and its gradient with α held constant.
// Backward recomputes the terms: that costs less than storing and reading them.
#pragma once

#include "common/box.h"
#include "common/context.h"

namespace fastdet::ciou {

struct Pairs {
  Dtype dtype;         // float32 or float64, of every tensor
  const void* boxes1;  // [count, 4]
  const void* boxes2;  // [count, 4]
  const void* weight;  // [count], or null
  int64_t count;
  double eps;
  double factor;  // on the reduced loss: 1, or 1 / count for the mean
};

struct ForwardParams {
  Pairs pairs;
  bool reduce;
  void* loss;  // one value if reduced, else [count]
};

struct BackwardParams {
  Pairs pairs;
  const void* grad;  // one value for all pairs, or [count]
  bool grad_per_pair;
  void* grad1;  // [count, 4], or null if not wanted
  void* grad2;
};

void run(const ForwardParams& params, Context& context);
void run(const BackwardParams& params, Context& context);

// The terms of one pair where V is T, or of a vector of pairs.
template <class T, class V>
class Terms {
 public:
  // `atan2` is the device's own, and is not called on (0, 0).
  template <class Atan2>
  FASTDET_HOST_DEVICE Terms(const Box<V>& first, const Box<V>& second, T eps, const Atan2& atan2) {
    poison_ = nan_unless_finite(first) + nan_unless_finite(second);
    scale_ = greater(largest(first), largest(second)) > kHuge ? all(kShrink) : all(1);
    a_ = {first.x1 * scale_, first.y1 * scale_, first.x2 * scale_, first.y2 * scale_};
    b_ = {second.x1 * scale_, second.y1 * scale_, second.x2 * scale_, second.y2 * scale_};
    floor_ = greater(eps * scale_ * scale_, all(kTiny));

    const V width = lesser(a_.x2, b_.x2) - greater(a_.x1, b_.x1), height = lesser(a_.y2, b_.y2) - greater(a_.y1, b_.y1);
    const auto overlap = lesser(width, height) > 0;
    shared_width_ = overlap ? width : V{};
    shared_height_ = overlap ? height : V{};
    const V inter = product(shared_width_, shared_height_);
    union_ = area(a_) + area(b_) - inter;
    iou_ = inter / greater(union_, floor_);

    hull_width_ = greater(a_.x2, b_.x2) - lesser(a_.x1, b_.x1);
    hull_height_ = greater(a_.y2, b_.y2) - lesser(a_.y1, b_.y1);
    diagonal_ = hull_width_ * hull_width_ + hull_height_ * hull_height_;
    dx_ = ((a_.x1 - b_.x1) + (a_.x2 - b_.x2)) * T(0.5);
    dy_ = ((a_.y1 - b_.y1) + (a_.y2 - b_.y2)) * T(0.5);
    distance_ = (dx_ * dx_ + dy_ * dy_) / greater(diagonal_, floor_);

    turn_ = aspect(a_, atan2) - aspect(b_, atan2);
    v_ = kAspectScale * turn_ * turn_;
    alpha_ = v_ / greater(1 - iou_ + v_, all(greater(eps, kTiny)));
  }

  FASTDET_HOST_DEVICE V loss(V weight) const { return weighted(1 - iou_ + distance_ + alpha_ * v_, weight, all(1)); }

  // The loss is symmetric, so one formula serves both boxes.
  FASTDET_HOST_DEVICE Box<V> gradient1(V weight, V grad) const { return gradient(a_, b_, 1, weight, grad); }
  FASTDET_HOST_DEVICE Box<V> gradient2(V weight, V grad) const { return gradient(b_, a_, -1, weight, grad); }

 private:
  // A pair with a coordinate past kHuge is shrunk, so that no square overflows. The loss does not depend on scale.
  static constexpr T kHuge = sizeof(T) == 4 ? 0x1p50 : 0x1p500, kShrink = sizeof(T) == 4 ? 0x1p-70 : 0x1p-520;
  static constexpr T kTiny = std::numeric_limits<T>::min();
  static constexpr T kAspectScale = 0.4052847345693511;  // 4 / π²

  static FASTDET_HOST_DEVICE V all(T value) { return value - V{}; }

  static FASTDET_HOST_DEVICE V largest(const Box<V>& box) {
    return greater(greater(greater(box.x1, box.y1), greater(box.x2, box.y2)),
                   -lesser(lesser(box.x1, box.y1), lesser(box.x2, box.y2)));
  }

  // The angle of the box's diagonal, or 0 for a point. Adding 0 turns -0, which atan2 tells apart, into 0.
  template <class Atan2>
  static FASTDET_HOST_DEVICE V aspect(const Box<V>& box, const Atan2& atan2) {
    const V width = box.x2 - box.x1 + 0, height = box.y2 - box.y1;
    const auto is_point = width * width + height * height < kTiny;
    return atan2(is_point ? V{} : width, is_point ? all(1) : height);
  }

  // The derivative of max(a, b) by a. A tie is shared, as in PyTorch.
  static FASTDET_HOST_DEVICE V share(V a, V b) { return a > b ? all(1) : a == b ? all(0.5) : V{}; }

  FASTDET_HOST_DEVICE V weighted(V value, V weight, V grad) const {
    return weight == 0 ? V{} : (value + poison_) * (weight * grad);
  }

  FASTDET_HOST_DEVICE Box<V> gradient(const Box<V>& own, const Box<V>& other, T sign, V weight, V grad) const {
    // by_x is the derivative of the loss by x. A denominator that rests on its floor has none.
    // The chain rule's `scale_` multiplies the lengths, where it neither underflows nor comes too late for an overflow.
    const V per_union = 1 / greater(union_, floor_), per_diagonal = 1 / greater(diagonal_, floor_);
    const V by_area = union_ >= floor_ ? iou_ * per_union : V{};
    const V by_inter = -per_union - by_area;
    const V by_hull = diagonal_ >= floor_ ? -2 * distance_ * per_diagonal : V{};
    const V width = own.x2 - own.x1, height = own.y2 - own.y1, norm = width * width + height * height;
    const V by_angle = 2 * kAspectScale * sign * alpha_ * turn_ * scale_;
    const V per_norm = norm < kTiny ? V{} : 1 / greater(norm, all(kTiny));

    // `inward` is 1 where this edge bounds the intersection, and 0 where it bounds the hull.
    const auto edge = [&](V by_size, V shared_across, V hull, V offset, V inward, T outward) {
      const V by_extent =
          by_size + product(by_inter * (shared_across * scale_), inward) + by_hull * (hull * scale_) * (1 - inward);
      return weighted(outward * by_extent + sign * offset * scale_ * per_diagonal, weight, grad);
    };
    const V by_width = product(by_area, height * scale_) + by_angle * (height * per_norm);
    const V by_height = product(by_area, width * scale_) - by_angle * (width * per_norm);
    return {edge(by_width, shared_height_, hull_width_, dx_, share(own.x1, other.x1), -1),
            edge(by_height, shared_width_, hull_height_, dy_, share(own.y1, other.y1), -1),
            edge(by_width, shared_height_, hull_width_, dx_, share(other.x2, own.x2), 1),
            edge(by_height, shared_width_, hull_height_, dy_, share(other.y2, own.y2), 1)};
  }

  Box<V> a_, b_;
  V poison_, scale_, floor_;
  V shared_width_, shared_height_, union_, iou_;
  V hull_width_, hull_height_, diagonal_, dx_, dy_, distance_;  // c², and ρ²/c²
  V turn_, v_, alpha_;
};

}  // namespace fastdet::ciou

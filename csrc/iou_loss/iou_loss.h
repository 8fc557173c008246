// The GIoU, DIoU and CIoU losses of pairs of boxes, and their gradient.
// Backward recomputes the terms: that costs less than storing and reading them.
#pragma once

#include "common/context.h"
#include "common/overlap.h"

namespace fastdet::iou_loss {

using overlap::Kind;

struct Pairs {
  Kind kind;           // any but kIou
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

// Calls `body(T{}, KindTag<kind>{})`.
template <class Body>
void dispatch(const Pairs& pairs, const Body& body) {
  overlap::dispatch<overlap::kGeneralized>(pairs.dtype, pairs.kind, body);
}

// The loss of one pair where V is T, or of a vector of pairs.
template <Kind K, class T, class V>
class Loss {
 public:
  template <class Atan2>
  FASTDET_HOST_DEVICE Loss(const Box<V>& first, const Box<V>& second, T eps, const Atan2& atan2)
      : poison_(nan_unless_finite(first) + nan_unless_finite(second)),
        scale_(greater(largest(first), largest(second)) > kHuge ? all(kShrink) : all(1)),
        terms_(pair_of(scaled(first), scaled(second), atan2),
               overlap::Floors<V>{greater(eps * scale_ * scale_, all(kTiny)), all(greater(eps, kTiny))}) {}

  FASTDET_HOST_DEVICE V value(V weight) const { return weighted(terms_.loss(), weight, all(1)); }
  FASTDET_HOST_DEVICE Box<V> gradient1(V weight, V grad) const {
    return weighted(terms_.gradient1(scale_), weight, grad);
  }
  FASTDET_HOST_DEVICE Box<V> gradient2(V weight, V grad) const {
    return weighted(terms_.gradient2(scale_), weight, grad);
  }

 private:
  // A pair with a coordinate past kHuge is shrunk, so that no square overflows. The loss does not depend on scale.
  static constexpr T kHuge = sizeof(T) == 4 ? 0x1p50 : 0x1p500, kShrink = sizeof(T) == 4 ? 0x1p-70 : 0x1p-520;
  static constexpr T kTiny = overlap::kTiny<T>;

  static FASTDET_HOST_DEVICE V all(T value) { return value - V{}; }

  static FASTDET_HOST_DEVICE V largest(const Box<V>& box) {
    return greater(greater(greater(box.x1, box.y1), greater(box.x2, box.y2)),
                   -lesser(lesser(box.x1, box.y1), lesser(box.x2, box.y2)));
  }

  template <class Atan2>
  static FASTDET_HOST_DEVICE overlap::Pair<V> pair_of(const Box<V>& a, const Box<V>& b, const Atan2& atan2) {
    return {a,
            b,
            area(a) + area(b),
            ((a.x1 - b.x1) + (a.x2 - b.x2)) * T(0.5),
            ((a.y1 - b.y1) + (a.y2 - b.y2)) * T(0.5),
            K == overlap::kComplete ? overlap::aspect<T>(a, atan2) - overlap::aspect<T>(b, atan2) : V{}};
  }

  FASTDET_HOST_DEVICE Box<V> scaled(const Box<V>& box) const {
    return {box.x1 * scale_, box.y1 * scale_, box.x2 * scale_, box.y2 * scale_};
  }

  FASTDET_HOST_DEVICE V weighted(V value, V weight, V grad) const {
    return weight == 0 ? V{} : (value + poison_) * (weight * grad);
  }

  FASTDET_HOST_DEVICE Box<V> weighted(const Box<V>& box, V weight, V grad) const {
    return {weighted(box.x1, weight, grad), weighted(box.y1, weight, grad), weighted(box.x2, weight, grad),
            weighted(box.y2, weight, grad)};
  }

  V poison_, scale_;
  overlap::Terms<K, T, V> terms_;
};

}  // namespace fastdet::iou_loss

// The IoU, GIoU, DIoU or CIoU of every box of one list with every box of another, and the gradient.
// What belongs to one box is worked out once, as its Shape. Nothing but the result has a value for each pair.
#pragma once

#include "common/context.h"
#include "common/overlap.h"

namespace fastdet::box_iou {

using overlap::Kind;

struct Lists {
  Kind kind;
  Dtype dtype;         // float32 or float64, of every tensor
  const void* boxes1;  // [batch, rows, 4]
  const void* boxes2;  // [batch, columns, 4]
  int64_t batch, rows, columns;
  double eps;
};

struct ForwardParams {
  Lists lists;     // none is empty
  void* overlaps;  // [batch, rows, columns]
};

struct BackwardParams {
  Lists lists;
  const void* grad;  // [batch, rows, columns]
  void* grad1;       // as boxes1, or null if not wanted or empty
  void* grad2;
};

void run(const ForwardParams& params, Context& context);
void run(const BackwardParams& params, Context& context);

// Calls `body(T{}, KindTag<kind>{})`.
template <class Body>
void dispatch(const Lists& lists, const Body& body) {
  overlap::dispatch<overlap::kIou>(lists.dtype, lists.kind, body);
}

// Here and below, V is T for one box or pair, or a vector of T.
// NaN for a bad box: one that is not finite, or so far out that a square could overflow. Otherwise 0.
template <class T, class V>
FASTDET_HOST_DEVICE V nan_if_bad(const Box<V>& box) {
  constexpr T kGrow = sizeof(T) == 4 ? 0x1p68 : 0x1p516;  // takes 2^60 or 2^508 to infinity
  return nan_unless_finite(Box<V>{product(box.x1, kGrow - V{}), product(box.y1, kGrow - V{}),
                                  product(box.x2, kGrow - V{}), product(box.y2, kGrow - V{})});
}

template <class V>
struct Shape {
  Box<V> box;
  V area, x;  // both NaN for a bad box
  V y, aspect;
};

template <Kind K, class T, class V, class Atan2>
FASTDET_HOST_DEVICE Shape<V> measured(const Box<V>& box, const Atan2& atan2) {
  const V nan = nan_if_bad<T>(box);
  return {box, area(box) + nan, (box.x1 + box.x2) * T(0.5) + nan, (box.y1 + box.y2) * T(0.5),
          K == overlap::kComplete ? overlap::aspect<T>(box, atan2) : V{}};
}

template <Kind K, class T, class V>
class Overlap {
 public:
  FASTDET_HOST_DEVICE Overlap(const Shape<V>& a, const Shape<V>& b, T eps)
      : areas_(a.area + b.area),
        terms_({a.box, b.box, areas_, a.x - b.x, a.y - b.y, a.aspect - b.aspect},
               overlap::Added<V>{overlap::kTiny<T> - V{}, greater(eps, overlap::kTiny<T>) - V{}}) {}

  // A bad box's NaN comes through the centres' distance, where there is one.
  FASTDET_HOST_DEVICE V value() const {
    return K >= overlap::kDistance ? terms_.overlap() : terms_.overlap() + areas_ * 0;
  }

  // A pair with a bad box, or whose `grad` is 0, adds nothing.
  FASTDET_HOST_DEVICE void add_gradient1(Box<V>& sum, V grad) const { subtract(sum, terms_.gradient1(), grad); }
  FASTDET_HOST_DEVICE void add_gradient2(Box<V>& sum, V grad) const { subtract(sum, terms_.gradient2(), grad); }

 private:
  FASTDET_HOST_DEVICE void subtract(Box<V>& sum, const Box<V>& by_loss, V grad) const {
    const V counted = areas_ == areas_ ? grad : V{};
    const auto update = [&](V total, V part) { return counted == 0 ? total : total - part * grad; };
    sum = {update(sum.x1, by_loss.x1), update(sum.y1, by_loss.y1), update(sum.x2, by_loss.x2),
           update(sum.y2, by_loss.y2)};
  }

  V areas_;
  overlap::Terms<K, T, V> terms_;
};

template <class T>
FASTDET_HOST_DEVICE void add(Box<T>& sum, const Box<T>& part) {
  sum.x1 += part.x1, sum.y1 += part.y1, sum.x2 += part.x2, sum.y2 += part.y2;
}

// What a box's gradient starts from, so that a bad box gets NaN.
template <class T>
FASTDET_HOST_DEVICE Box<T> first_gradient(const Box<T>& box) {
  const T start = nan_if_bad<T>(box);
  return {start, start, start, start};
}

}  // namespace fastdet::box_iou

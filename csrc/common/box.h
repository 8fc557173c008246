// Boxes and their overlap. IoU is compared with thresholds, so every device must round it alike: these are the
// operations of fastdet/ops/reference/boxes.py in the same order, and no product is fused into a sum.
#pragma once

#include <limits>

#include "common/scalar.h"

namespace fastdet {

// Continuous coordinates: the width is x2 - x1. T is float, double or, on the CPU, a vector of either.
template <class T>
struct alignas(sizeof(T) < 16 ? 16 : sizeof(T)) Box {
  T x1, y1, x2, y2;
};

// 0 for a finite box, and otherwise NaN.
template <class T>
FASTDET_HOST_DEVICE T nan_unless_finite(const Box<T>& box) {
  return (box.x1 * 0 + box.y1 * 0) + (box.x2 * 0 + box.y2 * 0);
}

template <class T>
FASTDET_HOST_DEVICE bool is_finite(const Box<T>& box) {
  return nan_unless_finite(box) == 0;
}

// `offset` is 1 where x2 and y2 are a box's last pixels. Its default is -0, which the compiler need not add.
template <class T>
FASTDET_HOST_DEVICE T area(const Box<T>& box, T offset = -T{}) {
  return product(box.x2 - box.x1 + offset, box.y2 - box.y1 + offset);
}

template <class T>
FASTDET_HOST_DEVICE T intersection(const Box<T>& a, const Box<T>& b, T offset = -T{}) {
  const T width = lesser(a.x2, b.x2) - greater(a.x1, b.x1) + offset;
  const T height = lesser(a.y2, b.y2) - greater(a.y1, b.y1) + offset;
  return product(greater(width, T{}), greater(height, T{}));
}

// In [0, 1], never NaN: it is 0 if the boxes share no area, or if either area is not finite.
template <class T>
FASTDET_HOST_DEVICE T iou(const Box<T>& a, const Box<T>& b, T offset = -T{}) {
  const T shared = intersection(a, b, offset);
  if (!(shared > 0)) return 0;
  return greater(shared / (area(a, offset) + area(b, offset) - shared), T{});
}

}  // namespace fastdet

// The `reduction` argument of a loss, and the gradient that comes back through it.
#pragma once

#include <algorithm>

#include "common/binding.h"

namespace fastdet {

// All but the last dimension.
inline Sizes rows_of(const Tensor& tensor) {
  Sizes sizes = sizes_of(tensor);
  if (!sizes.empty()) sizes.pop_back();
  return sizes;
}

struct LossGradient {
  const void* values;  // one for all the losses, or one for each
  bool per_loss;
};

class Reduction {
 public:
  Reduction(const Call& call, int64_t number) : number_(number) {
    call.require(number >= kNone && number <= kSum, "reduction must be from 0 to 2, got ", number);
  }

  bool reduces() const { return number_ != kNone; }

  // On the sum of `count` losses.
  double factor(int64_t count) const { return number_ == kMean ? 1.0 / std::max<int64_t>(count, 1) : 1.0; }

  Sizes result_shape(const Sizes& losses) const { return reduces() ? Sizes{} : losses; }

  LossGradient checked_gradient(Call& call, const Tensor& grad, const Sizes& losses, Dtype dtype) const {
    call.require_dtype("grad", grad, dtype);
    call.require_shape("grad", grad, result_shape(losses));
    const auto strides = grad.strides();  // all 0 after a reduction, whether ours or the caller's `.sum()`
    const bool per_loss = std::any_of(strides.begin(), strides.end(), [](int64_t stride) { return stride != 0; });
    return {(per_loss ? call.dense(grad, dtype) : grad).const_data_ptr(), per_loss};
  }

 private:
  enum { kNone, kMean, kSum };  // as fastdet/ops/reference/losses.py numbers them

  int64_t number_;
};

}  // namespace fastdet

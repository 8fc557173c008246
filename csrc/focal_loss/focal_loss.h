// The sigmoid focal loss, and its gradient. Everything comes from e = exp(-|logit|), which cannot overflow, and no two
// nearly equal terms are subtracted. Backward recomputes the terms: that costs less than storing and reading them.
#pragma once

#include <limits>

#include "common/box.h"
#include "common/context.h"

namespace fastdet::focal_loss {

inline constexpr int kMaxClasses = 1 << 30;

// Math is float64 if `dtype` is, and otherwise float32.
struct Inputs {
  Dtype dtype;
  const void* logits;       // [count] of dtype
  const void* targets;      // [count] of dtype, or null with labels
  const int64_t* labels;    // [count / classes]
  const void* weights;      // [count] of Math, or null
  const void* row_weights;  // [count / classes] of Math, or null
  int64_t count;
  int classes;  // 1 where nothing is given by row
  double alpha, gamma;
  double factor;  // on the reduced loss: 1, or 1 / count for the mean
};

struct ForwardParams {
  Inputs inputs;
  bool reduce;
  void* loss;  // of Math: one value if reduced, else [count]
};

struct BackwardParams {
  Inputs inputs;
  const void* grad;  // of Math: one value for all logits, or [count]
  bool grad_per_logit;
  void* grad_logits;   // [count] of dtype
  void* grad_targets;  // the same, or null if not wanted
};

void run(const ForwardParams& params, Context& context);
void run(const BackwardParams& params, Context& context);

// Calls `body(T{}, std::bool_constant<gamma is 2>{})`.
template <class Body>
void dispatch(const Inputs& inputs, const Body& body) {
  dispatch_floating(inputs.dtype, [&](auto stored) {
    inputs.gamma == 2 ? body(stored, std::true_type{}) : body(stored, std::false_type{});
  });
}

template <class T>
struct Focus {
  T positive, negative, gamma;

  explicit Focus(const Inputs& in)
      : positive(in.alpha < 0 ? 1 : in.alpha), negative(in.alpha < 0 ? 1 : 1 - in.alpha), gamma(in.gamma) {}
};

// The target of every class but a row's own. A label that is neither a class nor the background spoils its row.
template <class T>
FASTDET_HOST_DEVICE T other_targets(int64_t label, int classes) {
  return static_cast<uint64_t>(label) <= static_cast<uint64_t>(classes) ? 0 : std::numeric_limits<T>::quiet_NaN();
}

// log(1 + x) for floats from 0 to 1. The polynomial is a minimax fit, with a relative error of 5e-8.
template <class Device, class V>
FASTDET_HOST_DEVICE V log1p_series(V x) {
  constexpr float kTerms[] = {-0.0300653987f, 0.0792039037f, -0.137537494f, 0.191536307f,
                              -0.248571575f,  0.33321321f,   -0.499996483f, 1};
  V series = 0.0053647249f - V{};
#pragma unroll
  for (const float term : kTerms) series = Device::fma(series, x, term - V{});
  return series * x;
}

// The terms of one logit where V is T, or of a vector of logits. `Device` has abs, fma, exp, log and log1p.
template <class Device, bool Squared, class T, class V>
class Terms {
 public:
  FASTDET_HOST_DEVICE Terms(V logit, V target, const Focus<T>& focus) : focus_(focus), logit_(logit) {
    const V rest = 1 - target;
    against_ = logit < 0 ? target : rest;
    const V e = Device::exp(-Device::abs(logit));
    likely_ = 1 / (1 + e);
    unlikely_ = e * likely_;
    entropy_ = Device::fma(against_, Device::abs(logit), Device::log1p(e));
    miss_ = Device::fma(against_, likely_ - unlikely_, unlikely_);
    if constexpr (!Squared) miss_ = greater(miss_, kTiny - V{});
    power_ = Squared ? miss_ * miss_ : Device::exp(focus.gamma * Device::log(miss_));
    balance_ = Device::fma(target, focus.positive - V{}, rest * focus.negative);
  }

  FASTDET_HOST_DEVICE V loss(V weight) const { return weighted(power_ * entropy_, balance_, weight); }

  FASTDET_HOST_DEVICE V by_logit(V weight, V grad) const {
    const V miss_by_size = (2 * against_ - 1) * (likely_ * unlikely_);
    const V by_size = Device::fma(by_miss(), miss_by_size, power_ * (against_ - unlikely_));
    return weighted(with_sign(by_size) * grad, balance_, weight);
  }

  FASTDET_HOST_DEVICE V by_target(V weight, V grad) const {
    const V by_against = by_miss() * (likely_ - unlikely_) + power_ * Device::abs(logit_);
    const V by_balance = (focus_.positive - focus_.negative) * power_ * entropy_;
    return weighted(by_balance - with_sign(by_against) * balance_, grad, weight);
  }

 private:
  static constexpr T kTiny = std::numeric_limits<T>::min();

  static FASTDET_HOST_DEVICE V weighted(V value, V factor, V weight) {
    return weight == 0 ? V{} : value * (factor * weight);
  }

  FASTDET_HOST_DEVICE V with_sign(V value) const { return logit_ < 0 ? -value : value; }

  // The derivative of power × entropy by the miss. The entropy vanishes with the miss, so their ratio is finite.
  FASTDET_HOST_DEVICE V by_miss() const {
    return Squared ? 2 * miss_ * entropy_ : focus_.gamma * power_ * (entropy_ / miss_);
  }

  Focus<T> focus_;
  V logit_;
  V likely_, unlikely_;  // the sigmoids of |logit| and of -|logit|
  V against_;            // the fraction of the target that the logit's sign contradicts
  V entropy_, miss_;     // the cross-entropy, and 1 - p_t
  V power_, balance_;    // miss^γ, and α_t
};

}  // namespace fastdet::focal_loss

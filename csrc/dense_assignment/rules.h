// How each assigner scores a pair of a true box and a point. Overlaps round alike on every device, as in box.h.
// Powers, logarithms and angles are taken in double and rounded once, so that the devices' libraries agree too.
#pragma once

#include <cmath>

#include "common/box.h"
#include "common/rank.h"
#include "dense_assignment/dense_assignment.h"

namespace fastdet::dense {

template <class T>
FASTDET_HOST_DEVICE bool is_inside(const Box<T>& box, T x, T y) {
  return (x > box.x1) & (y > box.y1) & (x < box.x2) & (y < box.y2);
}

template <class T>
FASTDET_HOST_DEVICE T sum_of_squares(T x, T y) {
  return product(x, x) + product(y, y);
}

// What a rule knows of a true box.
template <class T>
struct Truth {
  Box<T> box;
  Box<T> region;  // it takes no point outside this
  T centre_x, centre_y;
  int64_t label;
};

// One image of a batch.
template <class T>
struct Image {
  const Batch& batch;
  int64_t number;

  FASTDET_HOST_DEVICE int64_t at(int point) const { return number * batch.point_count + point; }
  FASTDET_HOST_DEVICE T x(int point) const { return static_cast<const T*>(batch.points)[2 * int64_t{point}]; }
  FASTDET_HOST_DEVICE T y(int point) const { return static_cast<const T*>(batch.points)[2 * int64_t{point} + 1]; }
  FASTDET_HOST_DEVICE Box<T> predicted(int point) const { return static_cast<const Box<T>*>(batch.boxes)[at(point)]; }
  FASTDET_HOST_DEVICE int64_t& match(int point) const { return batch.matches[at(point)]; }
  FASTDET_HOST_DEVICE T& quality(int point) const { return static_cast<T*>(batch.quality)[at(point)]; }

  FASTDET_HOST_DEVICE int box_count() const {
    return lesser<int64_t>(greater<int64_t>(batch.gt_counts[number], 0), batch.max_boxes);
  }

  FASTDET_HOST_DEVICE Truth<T> truth(int index) const {
    const Box<T> box = static_cast<const Box<T>*>(batch.gt_boxes)[number * batch.max_boxes + index];
    return {box, box, (box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2, batch.gt_labels[number * batch.max_boxes + index]};
  }

  // NaN for a label that is no class.
  FASTDET_HOST_DEVICE T score(int point, int64_t label) const {
    if (label < 0 || label >= batch.classes) return std::numeric_limits<T>::quiet_NaN();
    const int64_t place = number * batch.image_stride + point * batch.point_stride + label * batch.class_stride;
    return static_cast<const T*>(batch.scores)[place];
  }
};

// TOOD (Feng et al., 2021), with the complete IoU. A point's entry in `point_terms` is the aspect of its predicted box.
template <class T>
struct TaskAligned : Image<T> {
  using Params = TaskAlignedParams;
  static constexpr bool kDynamic = false;

  const Params& params;
  T* point_terms;

  template <class FocalSum>
  FASTDET_HOST_DEVICE T prepare(int point, const FocalSum&) const {
    return aspect(this->predicted(point));
  }

  FASTDET_HOST_DEVICE Truth<T> truth(int index) const {
    Truth<T> truth = Image<T>::truth(index);
    const T across = greater(truth.box.x2 - truth.box.x1, T(params.min_size)) / 2;
    const T down = greater(truth.box.y2 - truth.box.y1, T(params.min_size)) / 2;
    truth.region = {truth.centre_x - across, truth.centre_y - down, truth.centre_x + across, truth.centre_y + down};
    return truth;
  }

  // The diagonal's angle in right angles, or NaN for a box that is not finite.
  static FASTDET_HOST_DEVICE T aspect(const Box<T>& box) {
    return T(0.6366197723675814 * std::atan2(double(box.x2 - box.x1), double(box.y2 - box.y1))) +
           nan_unless_finite(box);
  }

  // The complete IoU, raised to 0. NaN for a prediction that is not finite.
  FASTDET_HOST_DEVICE T overlap(const Truth<T>& truth, T truth_aspect, int point) const {
    const Box<T>&a = truth.box, b = this->predicted(point);
    const T plain = iou(a, b), own_aspect = point_terms[this->at(point)];
    if (plain == 0) return own_aspect == own_aspect ? 0 : own_aspect;
    const T hull = sum_of_squares(greater(a.x2, b.x2) - lesser(a.x1, b.x1), greater(a.y2, b.y2) - lesser(a.y1, b.y1));
    const T offset = sum_of_squares(truth.centre_x - (b.x1 + b.x2) / 2, truth.centre_y - (b.y1 + b.y2) / 2);
    const T v = product(truth_aspect - own_aspect, truth_aspect - own_aspect);
    return greater(plain - offset / hull - product(v, v) / (1 - plain + v + T(1e-7)), T{});
  }

  FASTDET_HOST_DEVICE T alignment(const Truth<T>& truth, int point, T overlap) const {
    if (overlap == 0 || overlap != overlap) return overlap;
    return T(power(this->score(point, truth.label), params.alpha) * power(overlap, params.beta));
  }

  // The exponents in common use take no call of `pow`.
  static FASTDET_HOST_DEVICE double power(double x, double exponent) {
    if (exponent == 6) return (x * x * x) * (x * x * x);
    return exponent == 1 ? x : exponent == 0.5 ? std::sqrt(x) : std::pow(x, exponent);
  }
};

// The quality focal loss of a logit whose target is 0. V is T, or on the CPU a vector of T. `exp` is the device's own.
template <class T, class V, class Exp>
FASTDET_HOST_DEVICE V focal_of_background(V logit, const Exp& exp) {
  const V small = exp(logit < 0 ? logit : -logit), z = small / (2 + small);  // log(1 + small) is 2 atanh(z)
  V series{};
#pragma unroll
  for (int n = sizeof(T) == 4 ? 7 : 16; n >= 0; --n) series = series * (z * z) + T(2) / (2 * n + 1);
  const V probability = (logit < 0 ? small : 1 - V{}) / (1 + small);
  return (greater(logit, V{}) + z * series) * probability * probability;
}

// SimOTA (Ge et al., 2021), with YOLOX's cost or RTMDet's. A candidate's entry in `point_terms` is its class cost if
// every class's target were 0, and any other point's is -1.
template <class T>
struct DynamicK : Image<T> {
  using Params = DynamicKParams;
  static constexpr bool kDynamic = true;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  const Params& params;
  T* point_terms;

  // `focal_sum(image, point)` is the device's sum of `focal_of_background` over the classes.
  template <class FocalSum>
  FASTDET_HOST_DEVICE T prepare(int point, const FocalSum& focal_sum) const {
    const bool is_yolox = params.cost == Cost::kYolox;
    for (int index = 0, count = this->box_count(); index < count; ++index) {
      const Truth<T> own = truth(index);
      if (is_inside(own.box, this->x(point), this->y(point)) || (is_yolox && is_central(own, point))) {
        return is_yolox ? cross_entropy_sum(point) : focal_sum(*this, point);
      }
    }
    return -1;
  }

  FASTDET_HOST_DEVICE bool is_candidate(int point) const { return !(point_terms[this->at(point)] < 0); }

  // One logarithm of a product, in place of one for each class. As in torch, no term is above 100.
  FASTDET_HOST_DEVICE T cross_entropy_sum(int point) const {
    constexpr double kLeast = 3.720075976020836e-44;
    double total = 0, rest = 1;
    for (int64_t label = 0; label < this->batch.classes; ++label) {
      const double miss = 1.0 - this->score(point, label);
      rest *= miss < kLeast ? kLeast : miss > 1 ? 1 : miss;
      if (rest < 1e-250) total -= std::log(rest), rest = 1;
    }
    return T(total - std::log(rest));
  }

  FASTDET_HOST_DEVICE Truth<T> truth(int index) const {
    Truth<T> truth = Image<T>::truth(index);
    truth.region = {-kInfinity, -kInfinity, kInfinity, kInfinity};
    return truth;
  }

  FASTDET_HOST_DEVICE T stride(int point) const { return static_cast<const T*>(params.strides)[point]; }

  FASTDET_HOST_DEVICE bool is_central(const Truth<T>& truth, int point) const {
    const T reach = product(T(params.radius), stride(point)), x = truth.centre_x, y = truth.centre_y;
    return is_inside(Box<T>{x - reach, y - reach, x + reach, y + reach}, this->x(point), this->y(point));
  }

  // Infinite in place of NaN, and also where the cost is certainly above `cutoff`, which spares most pairs the
  // logarithms.
  FASTDET_HOST_DEVICE T cost(const Truth<T>& truth, int point, T cutoff) const {
    const T x = this->x(point), y = this->y(point);
    double place;
    if (params.cost == Cost::kYolox) {
      place = is_inside(truth.box, x, y) && is_central(truth, point) ? 0 : 1e5;
    } else {
      const T distance = std::sqrt(sum_of_squares(x - truth.centre_x, y - truth.centre_y)) / stride(point);
      place = std::exp(2.302585092994046 * (distance - params.radius));
    }
    if (place > 2 * (cutoff + 1 + params.iou_weight + params.class_weight)) return kInfinity;
    const double overlap = iou(truth.box, this->predicted(point));
    const double classes = point_terms[this->at(point)] + own_class_cost(this->score(point, truth.label), overlap);
    const T total = T(params.class_weight * classes - params.iou_weight * std::log(overlap + 1e-7) + place);
    return lesser(total, kInfinity);
  }

  // What the cost of the box's own class changes by when its target rises from 0.
  FASTDET_HOST_DEVICE double own_class_cost(double score, double overlap) const {
    if (score != score) return score;
    if (params.cost == Cost::kYolox) {
      score = lesser(greater(score, 0.0), 1.0);
      return greater(std::log1p(-score), -100.0) - greater(std::log(score), -100.0);
    }
    const double softplus = greater(score, 0.0) + std::log1p(std::exp(-std::fabs(score)));
    const double probability = std::exp(score - softplus), gap = overlap - probability;
    return (softplus - score * overlap) * gap * gap - softplus * probability * probability;
  }
};

}  // namespace fastdet::dense

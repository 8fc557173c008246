// SSD's two losses for each prior, straight from its match: no target boxes, target classes or log-probabilities are
// stored. A row is one prior of one image.
#pragma once

#include <cmath>

#include "common/box.h"
#include "common/context.h"

namespace fastdet::multibox {

struct Inputs {
  Dtype dtype;             // float32 or float64
  const void* deltas;      // [rows, 4]
  const void* logits;      // [rows, classes], background first
  const void* priors;      // [prior_count, 4]
  const void* boxes;       // [images, max_boxes, 4]
  const int64_t* labels;   // [images, max_boxes]
  const int64_t* matches;  // [rows]
  int64_t rows, prior_count, max_boxes;
  int classes;
  double centre_std, size_std;
};

struct ForwardParams {
  Inputs inputs;
  void *class_losses, *box_losses;  // [rows]
};

struct BackwardParams {
  Inputs inputs;
  const void *class_grads, *box_grads;  // [rows]
  void *grad_deltas, *grad_logits;
};

void run(const ForwardParams& params, Context& context);
void run(const BackwardParams& params, Context& context);

template <class T>
FASTDET_HOST_DEVICE T smooth_l1(T error) {
  return std::abs(error) < 1 ? error * error / 2 : std::abs(error) - T{0.5};
}

template <class T>
FASTDET_HOST_DEVICE T smooth_l1_slope(T error) {
  return error > 1 ? 1 : error < -1 ? -1 : error;
}

template <class T>
class Row {
 public:
  FASTDET_HOST_DEVICE Row(const Inputs& inputs, int64_t index) : in_(inputs), index_(index) {
    const int64_t match = in_.matches[index];
    if (match < 0) return;
    class_ = kInvalid;
    if (match >= in_.max_boxes) return;
    box_ = index / in_.prior_count * in_.max_boxes + match;
    const int64_t label = in_.labels[box_];
    if (label >= 0 && label < in_.classes - 1) class_ = static_cast<int>(label) + 1;
  }

  FASTDET_HOST_DEVICE const T* logits() const { return static_cast<const T*>(in_.logits) + index_ * in_.classes; }

  // These two take the largest logit, and the sum of exp(logit - peak). `logits` may be a copy of the row's.
  FASTDET_HOST_DEVICE T class_loss(const T* logits, T peak, T total) const {
    return class_ == kInvalid ? T(NAN) : std::log(total) + (peak - logits[class_]);
  }

  FASTDET_HOST_DEVICE T class_slope(T logit, int column, T peak, T total) const {
    return class_ == kInvalid ? T(NAN) : std::exp(logit - peak) / total - (column == class_);
  }

  FASTDET_HOST_DEVICE T box_loss() const {
    if (class_ == 0) return 0;
    const Box<T> e = errors();
    return smooth_l1(e.x1) + smooth_l1(e.y1) + smooth_l1(e.x2) + smooth_l1(e.y2);
  }

  FASTDET_HOST_DEVICE Box<T> box_gradient(T grad) const {
    if (class_ == 0 || grad == 0) return {};
    const Box<T> e = errors();
    return {grad * smooth_l1_slope(e.x1), grad * smooth_l1_slope(e.y1), grad * smooth_l1_slope(e.x2),
            grad * smooth_l1_slope(e.y2)};
  }

 private:
  static constexpr int kInvalid = -1;

  // The four deltas, less those that would move the prior onto its box.
  FASTDET_HOST_DEVICE Box<T> errors() const {
    if (class_ == kInvalid) return {T(NAN), T(NAN), T(NAN), T(NAN)};
    const Box<T> deltas = static_cast<const Box<T>*>(in_.deltas)[index_];
    const Box<T> prior = static_cast<const Box<T>*>(in_.priors)[index_ % in_.prior_count];
    const Box<T> box = static_cast<const Box<T>*>(in_.boxes)[box_];
    const T width = prior.x2 - prior.x1, height = prior.y2 - prior.y1;
    const T centre_std = in_.centre_std, size_std = in_.size_std;
    return {deltas.x1 - ((box.x1 + box.x2) - (prior.x1 + prior.x2)) / 2 / width / centre_std,
            deltas.y1 - ((box.y1 + box.y2) - (prior.y1 + prior.y2)) / 2 / height / centre_std,
            deltas.x2 - std::log((box.x2 - box.x1) / width) / size_std,
            deltas.y2 - std::log((box.y2 - box.y1) / height) / size_std};
  }

  const Inputs& in_;
  int64_t index_, box_ = 0;
  int class_ = 0;
};

}  // namespace fastdet::multibox

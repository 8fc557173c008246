// The per-channel arithmetic of batch normalisation, shared by both devices.
#pragma once

#include <math.h>

#include "dilated_chain/dilated_chain.h"

namespace fastdet::dilated_chain {

template <class M>
FASTDET_HOST_DEVICE M* row_of(const State& state, Row row) {
  return static_cast<M*>(state.table) + int64_t{row} * state.normed;
}

template <class M>
FASTDET_HOST_DEVICE void fold(const State& state, Norm norm, int channel, double mean, double variance,
                              double unbiased) {
  const M* parameters = static_cast<const M*>(state.parameters);
  const int entry = norm.first + channel;
  const M inverse_deviation = 1 / sqrt(static_cast<M>(variance + norm.eps));
  row_of<M>(state, kMean)[entry] = mean;
  row_of<M>(state, kScale)[entry] = parameters[entry] * inverse_deviation;
  row_of<M>(state, kShift)[entry] = parameters[state.normed + entry];
  row_of<M>(state, kInverseDeviation)[entry] = inverse_deviation;
  row_of<M>(state, kVariance)[entry] = unbiased;
}

template <class M>
FASTDET_HOST_DEVICE void fold_running(const FoldRunning& p, Norm norm, int channel) {
  const M* running = static_cast<const M*>(p.running) + norm.first + channel;
  fold<M>(p.state, norm, channel, running[0], running[p.state.normed], running[p.state.normed]);
}

// A short span's sums of d and d², where d is the distance from one of its own values. Nothing large cancels in them,
// however far the mean is from zero.
template <class M>
struct SpanMoments {
  M pivot, sum, squares;
};

// The same sums over the batch, in double and about the first span's pivot.
struct Moments {
  double pivot, sum = 0, squares = 0;

  template <class M>
  FASTDET_HOST_DEVICE void add(const SpanMoments<M>& span, double count) {
    const double gap = span.pivot - pivot;
    sum += span.sum + count * gap;
    squares += span.squares + gap * (2.0 * span.sum + count * gap);
  }
};

template <class M>
FASTDET_HOST_DEVICE void fold_batch(const Stage& stage, int channel, const Moments& moments) {
  const double count = stage.input.pixels(), offset = moments.sum / count;
  const double rounded = moments.squares - offset * moments.sum, spread = rounded < 0 ? 0 : rounded;
  for (int h = 0; h < stage.heads; ++h) {
    const Norm norm = stage.head[h].norm;
    if (norm.batch) fold<M>(stage.state, norm, channel, moments.pivot + offset, spread / count, spread / (count - 1));
  }
}

// Over pixels, the sums of g and g × (x - mean), where g is the gradient at a norm's output.
struct NormSums {
  double plain, centred;
};

// Writes one channel's gradient of each head's BN weight and bias, from `sums_of(head)`. The gradient that reaches x
// through the batch's statistics has the form of a norm, (x - mean) × scale + shift: it goes to those three rows of
// `correction` [3, channels], summed over the heads.
template <class M, class SumsOf>
FASTDET_HOST_DEVICE void finish_norms(const Backward& p, int channel, M* correction, SumsOf sums_of) {
  const State& state = p.stage.state;
  M* grad = static_cast<M*>(p.grad_parameters);
  double mean = 0, scale = 0, shift = 0;
  for (int h = 0; h < p.stage.heads; ++h) {
    const NormSums sums = sums_of(h);
    const int entry = p.stage.head[h].norm.first + channel;
    const double inverse_deviation = row_of<M>(state, kInverseDeviation)[entry];
    grad[entry] = sums.centred * inverse_deviation, grad[state.normed + entry] = sums.plain;
    if (!p.stage.head[h].norm.batch) continue;
    const double scale_per_pixel = row_of<M>(state, kScale)[entry] / static_cast<double>(p.stage.input.pixels());
    mean = row_of<M>(state, kMean)[entry];
    scale -= scale_per_pixel * sums.centred * inverse_deviation * inverse_deviation;
    shift -= scale_per_pixel * sums.plain;
  }
  const int channels = p.stage.input.channels;
  correction[kMean * channels + channel] = mean;
  correction[kScale * channels + channel] = scale;
  correction[kShift * channels + channel] = shift;
}

}  // namespace fastdet::dilated_chain

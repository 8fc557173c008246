// SSD's losses on the CPU. A thread owns a range of rows. Forward gives each lane of a vector its own row, so that few
// classes vectorise as well as many. Backward is mostly zeros, since mining keeps few rows.
#include "common/cpu.h"

#include "common/simd_math.h"
#include "multibox/multibox.h"

namespace fastdet::multibox {
namespace {

constexpr int kLogitsPerThread = 1 << 15;

template <class T>
void forward_rows(const ForwardParams& params, int64_t first) {
  constexpr int kLanes = simd::lanes<T>;
  const Inputs& in = params.inputs;
  const int64_t size = in.rows * in.classes;
  simd::Vec<T> peak = simd::broadcast(std::numeric_limits<T>::lowest()), total{};
  for (int column = 0; column < in.classes; column += kLanes) {
    simd::Vec<T> block[kLanes];  // runs on into the next rows, in columns that are then not used
    for (int i = 0; i < kLanes; ++i) {
      const int64_t at = std::min((first + i) * in.classes + column, size);
      block[i] = simd::load(static_cast<const T*>(in.logits) + at, size - at);
    }
    simd::transpose(block);
    const int count = std::min(kLanes, in.classes - column);
    const simd::Vec<T> before = peak;
    for (int i = 0; i < count; ++i) peak = greater(block[i], peak);
    if (column > 0) total *= simd::exp_to_one(before - peak);
    for (int i = 0; i < count; ++i) total += simd::exp_to_one(block[i] - peak);
  }
  for (int i = 0; i < kLanes && first + i < in.rows; ++i) {
    const Row<T> row(in, first + i);
    static_cast<T*>(params.class_losses)[first + i] = row.class_loss(row.logits(), peak[i], total[i]);
    static_cast<T*>(params.box_losses)[first + i] = row.box_loss();
  }
}

template <class T>
void backward_rows(const BackwardParams& params, int64_t begin, int64_t end) {
  const int classes = params.inputs.classes;
  T* grad_logits = static_cast<T*>(params.grad_logits);
  std::fill(grad_logits + begin * classes, grad_logits + end * classes, T{0});
  for (int64_t index = begin; index < end; ++index) {
    const Row<T> row(params.inputs, index);
    static_cast<Box<T>*>(params.grad_deltas)[index] = row.box_gradient(static_cast<const T*>(params.box_grads)[index]);
    const T grad = static_cast<const T*>(params.class_grads)[index];
    if (grad == 0) continue;
    const T peak = *std::max_element(row.logits(), row.logits() + classes);
    T total = 0;
    for (int column = 0; column < classes; ++column) total += std::exp(row.logits()[column] - peak);
    for (int column = 0; column < classes; ++column) {
      grad_logits[index * classes + column] = grad * row.class_slope(row.logits()[column], column, peak, total);
    }
  }
}

}  // namespace

void run(const ForwardParams& params, Context&) {
  dispatch_math(params.inputs.dtype, [&]<class T>(T) {
    const int64_t grain = ceil_div(kLogitsPerThread / simd::lanes<T>, params.inputs.classes);
    parallel_for(ceil_div(params.inputs.rows, simd::lanes<T>), grain, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) forward_rows<T>(params, group * simd::lanes<T>);
    });
  });
}

void run(const BackwardParams& params, Context&) {
  dispatch_math(params.inputs.dtype, [&]<class T>(T) {
    parallel_for(params.inputs.rows, ceil_div(kLogitsPerThread, params.inputs.classes),
                 [&](int64_t begin, int64_t end) { backward_rows<T>(params, begin, end); });
  });
}

}  // namespace fastdet::multibox

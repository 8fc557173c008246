// The epilogue's backward on the CPU. A task owns a band of one map's rows. Bands fix the order of the channels' sums,
// whatever the number of threads.
#include "epilogue/rows.h"

namespace fastdet::epilogue {
namespace {

constexpr int kRowsPerTask = 16;

// One thread's buffers, and the steps of a task.
template <class T>
class BackwardWorker {
  using Real = Math<T>;
  using V = simd::Vec<T>;

 public:
  BackwardWorker(const Backward& params, const ScaleShiftTable<T>& scale_shifts)
      : params_(params),
        shape_(params.shape),
        scale_shifts_(scale_shifts),
        length_(int64_t{shape_.width} * shape_.depth()),
        windows_(params, scale_shifts),
        unpooled_(params.pool == Pool::kNone ? 0 : 2 * length_),
        sums_(params.grad_bias ? 2 * length_ : 0) {}

  // `partials` gets, for each channel of the map, the sums of the gradient and of the gradient × the centred input.
  void run(int64_t map, int first_row, double* partials) {
    std::fill(sums_.begin(), sums_.end(), 0);
    for (int y = first_row; y < std::min(first_row + kRowsPerTask, shape_.height); ++y) {
      const int64_t offset = (map * shape_.height + y) * length_;
      if (params_.pool != Pool::kNone && y % 2 == 0) unpool(map, y / 2);
      const T* grad = unpooled_.empty() ? static_cast<const T*>(params_.grad) + offset : &unpooled_[y % 2 * length_];
      pass_back(map, offset, grad);
    }
    const int64_t depth = shape_.depth();
    for (size_t pixel = 0; pixel < sums_.size(); pixel += depth) {
      double* target = partials + (pixel < sums_.size() / 2 ? 0 : depth);
      for (int64_t channel = 0; channel < depth; ++channel) target[channel] += sums_[pixel + channel];
    }
  }

 private:
  // Gives the gradient of each window's output to its winner, in two rows of `unpooled_`.
  void unpool(int64_t map, int y) {
    const Shape pooled = shape_.pooled(params_.pool);
    const int64_t depth = shape_.depth();
    std::fill(unpooled_.begin(), unpooled_.end(), T{});
    if (y >= pooled.height) return;
    const T* grad = static_cast<const T*>(params_.grad) + (map * pooled.height + y) * pooled.width * depth;
    windows_.read(map, y);
    windows_.along(pooled.width, [&](int64_t i, int64_t count, const auto& best) {
      V passed = simd::load(grad + i, count);
      if (params_.relu) passed = best.value <= 0 ? V{} : passed;
      if (depth == 1) {
        for (int lane = 0; lane < count; ++lane) {
          const int corner = best.corner[lane];
          unpooled_[corner / 2 * length_ + 2 * (i + lane) + corner % 2] = static_cast<T>(passed[lane]);
        }
        return;
      }
      for (int corner = 0; corner < 4; ++corner) {
        const int64_t at = i + (i / depth + corner % 2) * depth;
        if (at >= length_) continue;
        simd::store(&unpooled_[corner / 2 * length_ + at], best.corner == Real(corner) ? passed : V{}, count);
      }
    });
  }

  void pass_back(int64_t map, int64_t offset, const T* grad) {
    const auto row_of = [&]<class Void>(Void* data) {
      return data ? static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data) + offset : nullptr;
    };
    const T *output = row_of(params_.output), *input = params_.grad_weight ? row_of(params_.input) : nullptr;
    T *grad_input = row_of(params_.grad_input), *grad_sum = row_of(params_.grad_sum);
    Real* const sums = sums_.empty() ? nullptr : sums_.data();
    const int64_t length = length_;
    scale_shifts_.along(map, length, [&](int64_t i, int64_t left, const auto& scale_shift) {
      const auto add = [&](Real* to, V value) { simd::store(to + i, simd::load(to + i, left) + value, left); };
      V passed = simd::load(grad + i, left);
      if (output) passed = simd::load(output + i, left) <= 0 ? V{} : passed;
      simd::store(grad_input + i, passed * scale_shift.scale, left);
      if (grad_sum) simd::store(grad_sum + i, passed, left);
      if (sums) add(sums, passed);
      if (input) add(sums + length, passed * (simd::load(input + i, left) - scale_shift.mean));
    });
  }

  const Backward& params_;
  const Shape shape_;
  const ScaleShiftTable<T>& scale_shifts_;
  const int64_t length_;
  Windows<T> windows_;
  std::vector<T> unpooled_;
  std::vector<Real> sums_;
};

template <class T>
void backward(const Backward& params) {
  const Shape& shape = params.shape;
  const int64_t bands = ceil_div(shape.height, kRowsPerTask), tasks = shape.maps() * bands, depth = shape.depth();
  const ScaleShiftTable<T> scale_shifts(params);
  std::vector<double> partials(params.grad_bias ? tasks * 2 * depth : 0);
  parallel_for(tasks, ceil_div(kValuesPerThread * tasks, shape.size()), [&](int64_t begin, int64_t end) {
    BackwardWorker<T> worker(params, scale_shifts);
    for (int64_t task = begin; task < end; ++task) {
      worker.run(task / bands, task % bands * kRowsPerTask, partials.empty() ? nullptr : &partials[task * 2 * depth]);
    }
  });
  if (!params.grad_bias) return;
  std::vector<double> biases(shape.channels), weights(shape.channels);
  for (int64_t task = 0; task < tasks; ++task) {
    const int64_t first = task / bands * depth % shape.channels;
    for (int64_t i = 0; i < depth; ++i) {
      biases[first + i] += partials[task * 2 * depth + i], weights[first + i] += partials[(task * 2 + 1) * depth + i];
    }
  }
  for (int channel = 0; channel < shape.channels; ++channel) {
    static_cast<Math<T>*>(params.grad_bias)[channel] = biases[channel];
    if (!params.grad_weight) continue;
    const Math<T> inverse_deviation = params.affine.scale_shift<T>(channel).inverse_deviation;
    static_cast<Math<T>*>(params.grad_weight)[channel] = weights[channel] * inverse_deviation;
  }
}

}  // namespace

void run(const Backward& params, Context&) {
  dispatch_floating(params.dtype, [&]<class T>(T) { backward<T>(params); });
}

}  // namespace fastdet::epilogue

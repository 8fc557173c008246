// Each input pixel gathers the gradients of the output pixels that read it, in a fixed order.
#include "common/cpu.h"
#include "common/resample.h"
#include "upsample_concat/upsample_concat.h"

namespace fastdet::upsample {
namespace {

constexpr int64_t kGrain = 1 << 13;  // elements written, each the sum of 16 or more when upsampling
constexpr int kStack = 32;           // rows of planes that are narrowed together

// For each input pixel of one axis, the output pixels that read it.
template <class Real>
class Readers {
 public:
  explicit Readers(const Resize<Real>& axis) : starts_{0} {
    for (int input = 0; input < axis.inputs; ++input) {
      for (int output = axis.first_output(input - 1), end = axis.first_output(input + 1); output < end; ++output) {
        if (const Real weight = axis.weight(output, input); weight != 0) taps_.push_back({output, weight});
      }
      starts_.push_back(taps_.size());
    }
  }

  Taps<Real> operator[](int64_t input) const {
    return {taps_.data() + starts_[input], taps_.data() + starts_[input + 1]};
  }

 private:
  std::vector<size_t> starts_;
  std::vector<Tap<Real>> taps_;
};

template <class T>
void gather_channels_last(const Pair<T>& pair) {
  const FeatureMap &part = pair.part, &grad = pair.joined;
  const Readers rows(pair.y), columns(pair.x);
  const int64_t grain = ceil_div(kGrain, int64_t{part.width} * part.channels);
  parallel_for(part.batch * part.height, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t image = row / part.height, y = row % part.height;
      for (int x = 0; x < part.width; ++x) {
        weighted_sum(grad.at<T>(image), grad.channel_stride, {rows[y], grad.row_stride, columns[x], grad.column_stride},
                     part.at<T>(image, 0, y, x), part.channels);
      }
    }
  });
}

// Sums down the columns with vectors along x. The sums along x then run on a transposed stack of such rows.
template <class T>
void gather_planes(const Pair<T>& pair) {
  using Real = Math<T>;
  static constexpr Tap<Real> kOnce[] = {{0, 1}};
  const FeatureMap &part = pair.part, &grad = pair.joined;
  const Readers rows(pair.y), columns(pair.x);
  parallel_for(part.batch * part.channels * part.height, ceil_div(kGrain, part.width), [&](int64_t begin, int64_t end) {
    const int64_t most = std::min<int64_t>(kStack, end - begin);
    std::vector<Real> stack(most * grad.width), turned(stack.size()), narrowed(most * part.width);
    for (int64_t first = begin; first < end; first += most) {
      const int count = static_cast<int>(std::min(most, end - first));
      for (int i = 0; i < count; ++i) {
        const int64_t plane = (first + i) / part.height, y = (first + i) % part.height;
        weighted_sum(grad.at<T>(plane / part.channels, plane % part.channels), grad.column_stride,
                     {rows[y], grad.row_stride, kOnce, 0}, stack.data() + i * grad.width, grad.width);
      }
      copy_transposed(stack.data(), grad.width, 1, count, grad.width, turned.data(), count);
      for (int x = 0; x < part.width; ++x) {
        weighted_sum(turned.data(), 1, {columns[x], count, kOnce, 0}, narrowed.data() + x * count, count);
      }
      copy_transposed(narrowed.data(), count, 1, part.width, count, part.at<T>(0) + first * part.width, part.width);
    }
  });
}

}  // namespace

void run(const Backward& params, Context&) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    for (const Part& part : params.parts) {
      const Pair<T> pair(params, part);
      params.channels_last ? gather_channels_last(pair) : gather_planes(pair);
    }
  });
}

}  // namespace fastdet::upsample

// SSD300's deltas to unclipped boxes, against a copy of as many bytes.
#include "decode/decode.h"

#include "scene.h"

namespace fastdet::bench {
namespace {

void decode(Bench& bench) {
  constexpr int kPriors = 8732;
  constexpr double kCentreStd = 0.1, kSizeStd = 0.2;
  const int images = bench.small ? 1 : 32;
  const std::vector<Box<float>> boxes = random_boxes(kPriors, 0);
  const std::vector<float> values = random_values(images * kPriors * 4, 1);
  std::vector<double> expected(values.size());
  for (size_t row = 0; row < values.size() / 4; ++row) {
    const Box<float>& prior = boxes[row % kPriors];
    for (int axis = 0; axis < 2; ++axis) {
      const double low = axis ? prior.y1 : prior.x1, size = (axis ? prior.y2 : prior.x2) - low;
      const size_t i = 4 * row + axis;
      const double centre = low + size * (0.5 + kCentreStd * values[i]);
      const double half = size / 2 * std::exp(kSizeStd * values[i + 2]);
      expected[i] = centre - half, expected[i + 2] = centre + half;
    }
  }
  const Array priors(boxes);
  const Array<float> deltas(values), output(values.size());
  const decoding::Params params{.dtype = Dtype::Float,
                                .deltas = deltas.data(),
                                .image_stride = 4 * kPriors,
                                .row_stride = 4,
                                .column_stride = 1,
                                .priors = priors.data(),
                                .images = images,
                                .count = kPriors,
                                .centre_std = kCentreStd,
                                .size_std = kSizeStd,
                                .min_log_scale = -4,
                                .max_log_scale = 4,
                                .result = output.data()};
  // A corner near zero is a difference of floats in the hundreds, each rounded to about 3e-5.
  bench.ours([&] { run(params, bench); }, [&] { expect_close("boxes", output.read(), expected, 1e-4); });
  bench.against_copy(deltas.bytes() + priors.bytes() + output.bytes());
}

}  // namespace

FASTDET_CASE("decode", kQuarterGpu, decode(bench));

}  // namespace fastdet::bench

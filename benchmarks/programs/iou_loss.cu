// The complete IoU loss of each pair, and its gradient for the first box, against a copy of as many bytes.
#include "iou_loss/iou_loss.h"

#include <array>
#include <numbers>

#include "scene.h"

namespace fastdet::bench {
namespace {

using Corners = std::array<double, 4>;

Corners corners(const Box<float>& box) { return {box.x1, box.y1, box.x2, box.y2}; }

struct Parts {
  double iou, distance, aspect;

  Parts(const Corners& a, const Corners& b) {
    const auto square = [](double x) { return x * x; };
    const auto shared = [&](int i) { return std::max(std::min(a[i + 2], b[i + 2]) - std::max(a[i], b[i]), 0.0); };
    const auto hull = [&](int i) { return std::max(a[i + 2], b[i + 2]) - std::min(a[i], b[i]); };
    const auto gap = [&](int i) { return (a[i] + a[i + 2] - b[i] - b[i + 2]) / 2; };
    const auto size = [](const Corners& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
    const auto angle = [](const Corners& box) { return std::atan2(box[2] - box[0], box[3] - box[1]); };
    iou = shared(0) * shared(1) / (size(a) + size(b) - shared(0) * shared(1));
    distance = (square(gap(0)) + square(gap(1))) / (square(hull(0)) + square(hull(1)));
    aspect = square(2 / std::numbers::pi * (angle(a) - angle(b)));
  }

  double alpha() const { return aspect / (1 - iou + aspect); }
  double loss(double alpha) const { return 1 - iou + distance + alpha * aspect; }
};

// By central differences, with α held constant.
double slope(Corners a, const Corners& b, int corner) {
  constexpr double kStep = 1e-7;
  const double alpha = Parts(a, b).alpha();
  a[corner] += kStep;
  const double above = Parts(a, b).loss(alpha);
  a[corner] -= 2 * kStep;
  return (above - Parts(a, b).loss(alpha)) / (2 * kStep);
}

void pairs(Bench& bench, bool backward) {
  const int count = bench.small ? 4096 : 1 << 20;
  const std::vector<Box<float>> first = random_boxes(count, 0), second = random_boxes(count, 1);
  std::vector<double> expected;
  for (int i = 0; i < count; ++i) {
    const Corners a = corners(first[i]), b = corners(second[i]);
    if (!backward) expected.push_back(Parts(a, b).loss(Parts(a, b).alpha()));
    for (int corner = 0; backward && corner < 4; ++corner) expected.push_back(slope(a, b, corner));
  }
  const Array boxes1(first), boxes2(second);
  const Array<float> one(std::vector{1.f}), output(expected.size());
  const iou_loss::Pairs inputs{overlap::kComplete, Dtype::Float, boxes1.data(), boxes2.data(), nullptr, count, 1e-7, 1};
  bench.ours(
      [&] {
        backward ? run(iou_loss::BackwardParams{inputs, one.data(), false, output.data(), nullptr}, bench)
                 : run(iou_loss::ForwardParams{inputs, false, output.data()}, bench);
      },
      [&] { expect_close(backward ? "gradient" : "loss", output.read(), expected, 1e-5); });
  bench.against_copy(boxes1.bytes() + boxes2.bytes() + output.bytes());
}

}  // namespace

FASTDET_CASE("ciou-forward", kQuarterGpu, pairs(bench, false));
FASTDET_CASE("ciou-backward", kQuarterGpu, pairs(bench, true));

}  // namespace fastdet::bench

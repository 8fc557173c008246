// An IoU loss of each pair, and its gradient for the first box, against a copy of as many bytes.
#include "iou_loss/iou_loss.h"

#include "overlap.h"

namespace fastdet::bench {
namespace {

void pairs(Bench& bench, overlap::Kind kind, bool backward) {
  const int count = bench.small ? 4096 : 1 << 20;
  const std::vector<Box<float>> first = random_boxes(count, 0), second = random_boxes(count, 1);
  std::vector<double> expected;
  for (int i = 0; i < count; ++i) {
    const ExactOverlap exact(kind, first[i], second[i]);
    if (!backward) expected.push_back(1 - exact.value());
    for (int corner = 0; backward && corner < 4; ++corner) expected.push_back(-exact.slope(corner));
  }
  const Array boxes1(first), boxes2(second);
  const Array<float> one(std::vector{1.f}), output(expected.size());
  const iou_loss::Pairs inputs{kind, Dtype::Float, boxes1.data(), boxes2.data(), nullptr, count, 1e-7, 1};
  bench.ours(
      [&] {
        backward ? run(iou_loss::BackwardParams{inputs, one.data(), false, output.data(), nullptr}, bench)
                 : run(iou_loss::ForwardParams{inputs, false, output.data()}, bench);
      },
      [&] { expect_close(backward ? "gradient" : "loss", output.read(), expected, 1e-5); });
  bench.against_copy(boxes1.bytes() + boxes2.bytes() + output.bytes());
}

}  // namespace

FASTDET_CASE("giou-forward", kQuarterGpu, pairs(bench, overlap::kGeneralized, false));
FASTDET_CASE("giou-backward", kQuarterGpu, pairs(bench, overlap::kGeneralized, true));
FASTDET_CASE("diou-forward", kQuarterGpu, pairs(bench, overlap::kDistance, false));
FASTDET_CASE("diou-backward", kQuarterGpu, pairs(bench, overlap::kDistance, true));
FASTDET_CASE("ciou-forward", kQuarterGpu, pairs(bench, overlap::kComplete, false));
FASTDET_CASE("ciou-backward", kQuarterGpu, pairs(bench, overlap::kComplete, true));

}  // namespace fastdet::bench

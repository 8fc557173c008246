// The pairwise overlaps and their gradient, against a copy that moves as many bytes in all.
#include "box_iou/box_iou.h"

#include "overlap.h"

namespace fastdet::bench {
namespace {

struct Scene {
  const std::vector<Box<float>> first, second;
  const Array<Box<float>> boxes1{first}, boxes2{second};

  Scene(int rows, int columns) : first(random_boxes(rows, 0)), second(random_boxes(columns, 1)) {}

  size_t pairs() const { return first.size() * second.size(); }

  box_iou::Lists lists(overlap::Kind kind) const {
    return {kind, Dtype::Float, boxes1.data(), boxes2.data(), 1, std::ssize(first), std::ssize(second), 1e-7};
  }
};

void forward(Bench& bench, overlap::Kind kind, int rows, int columns) {
  const Scene scene(rows, columns);
  std::vector<double> expected;
  for (const Box<float>& a : scene.first) {
    for (const Box<float>& b : scene.second) expected.push_back(ExactOverlap(kind, a, b).value());
  }
  const Array<float> overlaps(scene.pairs());
  bench.ours([&] { run(box_iou::ForwardParams{scene.lists(kind), overlaps.data()}, bench); },
             [&] { expect_close("overlaps", overlaps.read(), expected, 1e-5); });
  bench.against_copy(scene.boxes1.bytes() + scene.boxes2.bytes() + overlaps.bytes());
}

// DETR's matcher at batch 16.
void matcher(Bench& bench, overlap::Kind kind) { forward(bench, kind, bench.small ? 1800 : 14400, 300); }

int anchors(const Bench& bench) { return bench.small ? 25'001 : 200'001; }

void backward(Bench& bench, overlap::Kind kind) {
  const Scene scene(bench.small ? 450 : 3600, 300);
  const std::vector<float> weights = random_values(scene.pairs(), 2);
  std::vector<double> expected1(4 * scene.first.size()), expected2(4 * scene.second.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const size_t row = i / scene.second.size(), column = i % scene.second.size();
    const ExactOverlap by_first(kind, scene.first[row], scene.second[column]),
        by_second(kind, scene.second[column], scene.first[row]);
    for (int corner = 0; corner < 4; ++corner) {
      expected1[4 * row + corner] += weights[i] * by_first.slope(corner);
      expected2[4 * column + corner] += weights[i] * by_second.slope(corner);
    }
  }
  const Array<float> grad(weights), grad1(expected1.size()), grad2(expected2.size());
  bench.ours([&] { run(box_iou::BackwardParams{scene.lists(kind), grad.data(), grad1.data(), grad2.data()}, bench); },
             [&] {
               expect_close("grad1", grad1.read(), expected1, 1e-5);
               expect_close("grad2", grad2.read(), expected2, 1e-5);
             });
  bench.against_copy(grad.bytes() + 2 * (grad1.bytes() + grad2.bytes()));
}

}  // namespace

FASTDET_CASE("pairwise-iou", kQuarterGpu, matcher(bench, overlap::kIou));
FASTDET_CASE("pairwise-giou", kQuarterGpu, matcher(bench, overlap::kGeneralized));
FASTDET_CASE("pairwise-diou", kQuarterGpu, matcher(bench, overlap::kDistance));
FASTDET_CASE("pairwise-ciou", kQuarterGpu, matcher(bench, overlap::kComplete));
FASTDET_CASE("pairwise-iou-wide", kQuarterGpu, forward(bench, overlap::kIou, 11, anchors(bench)));
FASTDET_CASE("pairwise-iou-tall", kQuarterGpu, forward(bench, overlap::kIou, anchors(bench), 11));
FASTDET_CASE("pairwise-giou-backward", kQuarterGpu, backward(bench, overlap::kGeneralized));

}  // namespace fastdet::bench

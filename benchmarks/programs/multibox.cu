// SSD300's losses for the classes of VOC or COCO, against a copy of the fewest bytes that they must move. In backward,
// only the positives and the mined negatives have a gradient.
#include "multibox/multibox.h"

#include <array>

#include "scene.h"

namespace fastdet::bench {
namespace {

struct Problem {
  int images, classes;
  std::vector<Box<float>> priors = ssd_priors(), boxes = random_boxes(images * kObjects, 0);
  std::vector<int64_t> matches = ssd_matches(priors, boxes), labels;
  std::vector<float> deltas = random_values(4 * matches.size(), 1, -2, 2);
  std::vector<float> logits = random_values(classes * matches.size(), 2, -5, 5);
  std::vector<float> class_losses, box_losses, class_slopes, box_slopes;

  Problem(int images, int classes) : images(images), classes(classes) {
    for (size_t i = 0; i < boxes.size(); ++i) labels.push_back(7 * i % (classes - 1));
    for (size_t row = 0; row < matches.size(); ++row) {
      const size_t box = row / priors.size() * kObjects + matches[row];
      add_class_loss(&logits[row * classes], matches[row] < 0 ? 0 : labels[box] + 1);
      add_box_loss(&deltas[row * 4], priors[row % priors.size()], matches[row] < 0 ? nullptr : &boxes[box]);
    }
  }

  void add_class_loss(const float* row, int label) {
    double total = 0;
    for (int i = 0; i < classes; ++i) total += std::exp(row[i]);
    class_losses.push_back(std::log(total) - row[label]);
    for (int i = 0; i < classes; ++i) class_slopes.push_back(std::exp(row[i]) / total - (i == label));
  }

  static std::array<float, 4> centre_and_size(const Box<float>& box) {
    return {(box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2, box.x2 - box.x1, box.y2 - box.y1};
  }

  void add_box_loss(const float* row, const Box<float>& prior, const Box<float>* box) {
    const auto from = centre_and_size(prior), to = centre_and_size(box ? *box : prior);
    box_losses.push_back(0);
    for (int i = 0; i < 4; ++i) {
      const float target = i < 2 ? (to[i] - from[i]) / from[i + 2] / 0.1f : std::log(to[i] / from[i]) / 0.2f;
      const float error = box ? row[i] - target : 0, slope = std::clamp(error, -1.f, 1.f);
      box_losses.back() += slope * (error - slope / 2);
      box_slopes.push_back(slope);
    }
  }
};

void forward(Bench& bench, const Problem& host, const multibox::Inputs& inputs) {
  const Array<float> class_losses(inputs.rows), box_losses(inputs.rows);
  bench.ours([&] { run(multibox::ForwardParams{inputs, class_losses.data(), box_losses.data()}, bench); },
             [&] {
               expect_close("class_losses", class_losses.read(), host.class_losses);
               expect_close("box_losses", box_losses.read(), host.box_losses);
             });
  bench.against_copy(inputs.rows * ((inputs.classes + 2) * sizeof(float) + sizeof(int64_t)));
}

void backward(Bench& bench, const Problem& host, const multibox::Inputs& inputs) {
  const std::vector<char> mined = hard_negatives(host.class_losses, host.matches, host.priors.size());
  std::vector<float> counted, expected = host.class_slopes;
  for (size_t row = 0; row < mined.size(); ++row) counted.push_back(mined[row] || host.matches[row] >= 0);
  for (size_t i = 0; i < expected.size(); ++i) expected[i] *= counted[i / inputs.classes];
  const Array<float> class_grads(counted), box_grads(std::vector<float>(inputs.rows, 1));
  const Array<float> grad_deltas(host.deltas.size()), grad_logits(host.logits.size());
  const multibox::BackwardParams params{inputs, class_grads.data(), box_grads.data(), grad_deltas.data(),
                                        grad_logits.data()};
  bench.ours([&] { run(params, bench); },
             [&] {
               expect_close("grad_logits", grad_logits.read(), expected);
               expect_close("grad_deltas", grad_deltas.read(), host.box_slopes);
             });
  const int64_t logits_read = std::ranges::count(counted, 1) * inputs.classes * sizeof(float);
  bench.against_copy(inputs.rows * ((inputs.classes + 6) * sizeof(float) + sizeof(int64_t)) + logits_read);
}

void losses(Bench& bench, decltype(forward) direction, int classes) {
  const Problem host(!bench.small ? 32 : classes > 32 ? 1 : 2, classes);
  const Array priors(host.priors), boxes(host.boxes);
  const Array deltas(host.deltas), logits(host.logits);
  const Array labels(host.labels), matches(host.matches);
  direction(bench, host,
            {.dtype = Dtype::Float,
             .deltas = deltas.data(),
             .logits = logits.data(),
             .priors = priors.data(),
             .boxes = boxes.data(),
             .labels = labels.data(),
             .matches = matches.data(),
             .rows = static_cast<int64_t>(matches.size()),
             .prior_count = static_cast<int64_t>(priors.size()),
             .max_boxes = kObjects,
             .classes = classes,
             .centre_std = 0.1,
             .size_std = 0.2});
}

}  // namespace

FASTDET_CASE("multibox-forward", kQuarterGpu, losses(bench, forward, 21));
FASTDET_CASE("multibox-forward-coco", kQuarterGpu, losses(bench, forward, 81));
FASTDET_CASE("multibox-backward", kQuarterGpu, losses(bench, backward, 21));
FASTDET_CASE("multibox-backward-coco", kQuarterGpu, losses(bench, backward, 81));

}  // namespace fastdet::bench

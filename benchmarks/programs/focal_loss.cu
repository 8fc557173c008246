// The sigmoid focal loss and its gradient, against a copy of as many bytes.
#include "focal_loss/focal_loss.h"

#include <algorithm>
#include <numeric>

#include "bench.h"

namespace fastdet::bench {
namespace {

constexpr double kAlpha = 0.25, kGamma = 2;

enum Pass { kEach, kSum, kBackward };

double loss_of(double logit, bool positive) {
  const double p = 1 / (1 + std::exp(positive ? -logit : logit));
  return -(positive ? kAlpha : 1 - kAlpha) * std::pow(1 - p, kGamma) * std::log(p);
}

double slope_of(double logit, bool positive) {
  constexpr double kStep = 1e-5;
  return (loss_of(logit + kStep, positive) - loss_of(logit - kStep, positive)) / (2 * kStep);
}

// As MMDetection calls it, with a label and a weight for each row; or as torchvision does, with one-hot targets.
// One row in a hundred is an object.
void focal(Bench& bench, Pass pass, int classes, bool one_hot = false) {
  const int arrays = 1 + one_hot + (pass != kSum);  // with a value for each logit
  const int64_t rows = bench.small ? 8000 / arrays : 200'000, count = rows * classes;
  const std::vector<float> values = random_values(count, 0, -10, 3);
  const std::vector<float> row_weights = one_hot ? std::vector<float>(rows, 1) : random_values(rows, 1, 0, 1);
  std::vector<int64_t> row_labels;
  for (const float draw : random_values(rows, 2, 0, 100 * classes)) row_labels.push_back(std::min<int>(draw, classes));
  std::vector<float> hot;
  std::vector<double> expected;
  for (int64_t i = 0; i < count; ++i) {
    const bool positive = row_labels[i / classes] == i % classes;
    if (one_hot) hot.push_back(positive);
    expected.push_back(row_weights[i / classes] * (pass == kBackward ? slope_of : loss_of)(values[i], positive));
  }
  if (pass == kSum) expected = {std::accumulate(expected.begin(), expected.end(), 0.0)};

  const Array<float> logits(values), targets(hot), weights(row_weights), one(std::vector{1.f}), output(expected.size());
  const Array labels(row_labels);
  focal_loss::Inputs in{.dtype = Dtype::Float,
                        .logits = logits.data(),
                        .count = count,
                        .classes = 1,
                        .alpha = kAlpha,
                        .gamma = kGamma,
                        .factor = 1};
  if (one_hot) {
    in.targets = targets.data();
  } else {
    in.labels = labels.data(), in.row_weights = weights.data(), in.classes = classes;
  }
  bench.ours(
      [&] {
        pass == kBackward ? run(focal_loss::BackwardParams{in, one.data(), false, output.data(), nullptr}, bench)
                          : run(focal_loss::ForwardParams{in, pass == kSum, output.data()}, bench);
      },
      [&] { expect_close(pass == kBackward ? "gradient" : "loss", output.read(), expected, 1e-5); });
  bench.against_copy(logits.bytes() + (one_hot ? targets.bytes() : labels.bytes() + weights.bytes()) + output.bytes());
}

}  // namespace

FASTDET_CASE("focal-forward", kQuarterGpu, focal(bench, kEach, 80));
FASTDET_CASE("focal-sum", kQuarterGpu, focal(bench, kSum, 80));
FASTDET_CASE("focal-backward", kQuarterGpu, focal(bench, kBackward, 80));
FASTDET_CASE("focal-backward-91", kQuarterGpu, focal(bench, kBackward, 91));
FASTDET_CASE("focal-sum-one-hot", kQuarterGpu, focal(bench, kSum, 80, true));
FASTDET_CASE("focal-backward-one-hot", kQuarterGpu, focal(bench, kBackward, 80, true));

}  // namespace fastdet::bench

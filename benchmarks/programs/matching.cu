// SSD300's matching and hard negative mining. They have no peer.
#include "matching/matching.h"

#include "scene.h"

namespace fastdet::bench {
namespace {

int images_for(const Bench& bench) { return bench.small ? 2 : 32; }

void match(Bench& bench) {
  const int images = images_for(bench);
  const std::vector<Box<float>> host_priors = ssd_priors(), host_boxes = random_boxes(images * kObjects, 0);
  const Array priors(host_priors), boxes(host_boxes);
  const Array counts(std::vector<int64_t>(images, kObjects));
  const Array<int64_t> matches(images * priors.size());
  const matching::MatchParams params{.dtype = Dtype::Float,
                                     .priors = priors.data(),
                                     .boxes = boxes.data(),
                                     .counts = counts.data(),
                                     .images = images,
                                     .prior_count = static_cast<int>(priors.size()),
                                     .max_boxes = kObjects,
                                     .positive_iou = 0.5,
                                     .negative_iou = 0.5,
                                     .force = matching::Force::kBipartite,
                                     .matches = matches.data()};
  bench.ours([&] { run(params, bench); },
             [&] { expect_equal("matches", matches.read(), ssd_matches(host_priors, host_boxes)); });
}

void mine(Bench& bench) {
  const int images = images_for(bench), prior_count = ssd_priors().size();
  const std::vector<int64_t> host_matches = ssd_matches(ssd_priors(), random_boxes(images * kObjects, 0));
  std::vector<float> host_losses = random_values(host_matches.size(), 1, -8, 1);
  for (float& loss : host_losses) loss = std::exp(loss);  // most are small, as in training
  const Array losses(host_losses);
  const Array matches(host_matches);
  const Array<char> mask(losses.size());
  const matching::MiningParams params{.dtype = Dtype::Float,
                                      .losses = losses.data(),
                                      .matches = matches.data(),
                                      .images = images,
                                      .prior_count = prior_count,
                                      .ratio = 3,
                                      .mask = reinterpret_cast<bool*>(mask.data())};
  bench.ours([&] { run(params, bench); },
             [&] { expect_equal("mask", mask.read(), hard_negatives(host_losses, host_matches, prior_count)); });
}

}  // namespace

FASTDET_CASE("matching", kQuarterGpu, match(bench));
FASTDET_CASE("mining", kQuarterGpu, mine(bench));

}  // namespace fastdet::bench

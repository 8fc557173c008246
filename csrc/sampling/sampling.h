// The R-CNNs' balanced sample. Each prior has a random key, and the sample is the positives and the background priors
// with the highest keys, so nothing is shuffled or sorted.
#pragma once

#include "matching/matching.h"

namespace fastdet::sampling {

using matching::kBackground;

struct Params {
  const int64_t* matches;  // [images, prior_count]
  const float* keys;       // [images, prior_count]
  int64_t images;
  int prior_count, count, max_positives;
  int64_t* rows;  // [images, count]: ascending, then -1
};

void run(const Params& params, Context& context);

}  // namespace fastdet::sampling

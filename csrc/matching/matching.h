// Which ground-truth box each prior learns from, and which background priors count in the loss.
#pragma once

#include "common/box.h"
#include "common/context.h"
#include "common/rank.h"

namespace fastdet::matching {

inline constexpr int kBackground = -1, kIgnored = -2;

enum class Force { kNone, kBipartite, kBest };  // as fastdet/ops/matching.py numbers them

struct MatchParams {
  Dtype dtype;            // float32 or float64
  const void* priors;     // [prior_count, 4], or [images, prior_count, 4]
  const void* boxes;      // [images, max_boxes, 4]
  const int64_t* counts;  // [images]
  bool priors_per_image;
  int64_t images;
  int prior_count, max_boxes;
  double positive_iou, negative_iou, min_iou;
  Force force;
  int64_t* matches;  // [images, prior_count]
};

struct MiningParams {
  Dtype dtype;             // float32 or float64
  const void* losses;      // [images, prior_count]
  const int64_t* matches;  // [images, prior_count]
  int64_t images;
  int prior_count;
  double ratio;
  int64_t min_negatives;
  bool* mask;  // [images, prior_count]
};

// Neither is called with no images or no priors.
void run(const MatchParams& params, Context& context);
void run(const MiningParams& params, Context& context);

template <class T>
struct Image {
  const Box<T>* priors;
  const Box<T>* boxes;
  int64_t* matches;
  int box_count;
  T positive_iou, negative_iou, min_iou;

  FASTDET_HOST_DEVICE Image(const MatchParams& params, int64_t number)
      : priors(static_cast<const Box<T>*>(params.priors) + (params.priors_per_image ? number * params.prior_count : 0)),
        boxes(static_cast<const Box<T>*>(params.boxes) + number * params.max_boxes),
        matches(params.matches + number * params.prior_count),
        box_count(lesser<int64_t>(greater<int64_t>(params.counts[number], 0), params.max_boxes)),
        positive_iou(params.positive_iou),
        negative_iou(params.negative_iou),
        min_iou(params.min_iou) {}

  // The match of a prior whose best box is `box`, before any forcing.
  FASTDET_HOST_DEVICE int classify(T overlap, int box) const {
    if (box_count == 0 || overlap < negative_iou) return kBackground;
    return overlap >= positive_iou ? box : kIgnored;
  }
};

// Mining counts losses by their leading bits, and then ranks only those in the bin where the selection ends.
inline constexpr int kBinBits = 12, kBins = 1 << kBinBits;

template <class S>
FASTDET_HOST_DEVICE int bin_of(S loss) {
  return ordered_bits(loss) >> (8 * sizeof(S) - kBinBits);
}

FASTDET_HOST_DEVICE int negatives_wanted(const MiningParams& params, int positives, int backgrounds) {
  return static_cast<int>(lesser<double>(greater<double>(params.ratio * positives, params.min_negatives), backgrounds));
}

}  // namespace fastdet::matching

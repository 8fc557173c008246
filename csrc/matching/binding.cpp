#include "common/binding.h"

#include <cmath>

#include "matching/matching.h"

namespace fastdet::matching {
namespace {

constexpr int64_t kMaxRows = 1 << 30;

Tensor match_priors(Tensor priors, Tensor gt_boxes, Tensor gt_counts, double positive_iou, double negative_iou,
                    int64_t force, double min_iou) {
  Call call("match_priors", priors);
  call.require_floating("priors", priors);
  call.require_floating("gt_boxes", gt_boxes);
  call.require_integer("gt_counts", gt_counts);
  call.require_shape("gt_boxes", gt_boxes, {kAny, kAny, 4});
  const int64_t images = gt_boxes.size(0), max_boxes = gt_boxes.size(1);
  call.require_shape("priors", priors, priors.dim() == 3 ? Sizes{images, kAny, 4} : Sizes{kAny, 4});
  call.require_shape("gt_counts", gt_counts, {images});
  const int64_t prior_count = priors.size(priors.dim() - 2);
  call.require(prior_count <= kMaxRows, "priors may have at most ", kMaxRows, " rows, got ", prior_count);
  call.require(max_boxes <= kMaxRows, "gt_boxes may have at most ", kMaxRows, " rows, got ", max_boxes);
  call.require(negative_iou <= positive_iou, "negative_iou must be at most positive_iou, got ", negative_iou, " and ",
               positive_iou);
  call.require(force >= 0 && force <= 2, "force must be from 0 to 2, got ", force);
  call.require(!std::isnan(min_iou), "min_iou must not be NaN");

  const Tensor matches = call.empty({images, prior_count}, Dtype::Long);
  if (matches.numel() == 0) return matches;
  if (priors.dim() == 3 && priors.stride(0) == 0) priors = torch::stable::select(priors, 0, 0);
  const Dtype dtype = priors.scalar_type() == Dtype::Double ? Dtype::Double : math_dtype(gt_boxes.scalar_type());
  run(MatchParams{.dtype = dtype,
                  .priors = call.dense(priors, dtype).const_data_ptr(),
                  .boxes = call.dense(gt_boxes, dtype).const_data_ptr(),
                  .counts = static_cast<const int64_t*>(call.dense(gt_counts, Dtype::Long).const_data_ptr()),
                  .priors_per_image = priors.dim() == 3,
                  .images = images,
                  .prior_count = static_cast<int>(prior_count),
                  .max_boxes = static_cast<int>(max_boxes),
                  .positive_iou = positive_iou,
                  .negative_iou = negative_iou,
                  .min_iou = min_iou,
                  .force = Force(force),
                  .matches = static_cast<int64_t*>(matches.data_ptr())},
      call);
  return matches;
}

Tensor hard_negative_mask(Tensor losses, Tensor matches, double ratio, int64_t min_negatives) {
  Call call("hard_negative_mask", losses);
  call.require_floating("losses", losses);
  call.require_integer("matches", matches);
  call.require_shape("losses", losses, {kAny, kAny});
  call.require_shape("matches", matches, sizes_of(losses));
  call.require(losses.size(1) <= kMaxRows, "losses may have at most ", kMaxRows, " columns, got ", losses.size(1));
  call.require(std::isfinite(ratio) && ratio >= 0, "ratio must be finite and not negative, got ", ratio);
  call.require(min_negatives >= 0, "min_negatives must not be negative, got ", min_negatives);

  const Tensor mask = call.empty(sizes_of(losses), Dtype::Bool);
  if (mask.numel() == 0) return mask;
  const Dtype dtype = math_dtype(losses.scalar_type());
  run(MiningParams{.dtype = dtype,
                   .losses = call.dense(losses, dtype).const_data_ptr(),
                   .matches = static_cast<const int64_t*>(call.dense(matches, Dtype::Long).const_data_ptr()),
                   .images = losses.size(0),
                   .prior_count = static_cast<int>(losses.size(1)),
                   .ratio = ratio,
                   .min_negatives = min_negatives,
                   .mask = static_cast<bool*>(mask.data_ptr())},
      call);
  return mask;
}

FASTDET_OP(match_priors);
FASTDET_OP(hard_negative_mask);

}  // namespace
}  // namespace fastdet::matching

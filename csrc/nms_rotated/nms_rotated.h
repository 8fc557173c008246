// Suppression of rotated boxes, by either overlap of common/rotated_box.h. A candidate goes if a better one of its
// class overlaps it by more than the threshold. Under the greedy rule only a kept one counts, and under the fast rule
// any.
#pragma once

#include "common/context.h"
#include "common/rotated_box.h"

namespace fastdet::rotated {

enum class Rule { kGreedy, kFast };  // as fastdet/ops/reference/nms_rotated.py numbers them

struct SuppressParams {
  Settings settings;
  Rule rule;
  double iou_threshold;
  const void* boxes;      // [images, count / per_box, 5]
  const float* scores;    // [images, count]: NaN for what is no candidate
  const int64_t* labels;  // [count], the same for every image, or null for one class
  int images, count;      // none of these numbers is 0
  int per_box;            // neighbouring candidates that share a box
  int best, limit;        // how many of an image's best candidates take part, and how many it may keep
  int64_t* keep;          // [images, limit], padded with -1
  int64_t* counts;        // [images]
};

void run(const SuppressParams& params, Context& context);

// Waits for the device, if it must.
int64_t read_count(const int64_t* count, Context& context);

}  // namespace fastdet::rotated

// From boxes to the deltas that `decode_boxes` would turn back into them.
#pragma once

#include "common/box.h"
#include "common/context.h"

namespace fastdet::encoding {

struct Params {
  Dtype dtype;         // float32 or float64
  const void* boxes;   // [images, count, 4]
  const void* priors;  // [count, 4], shared by the images
  int64_t images, count;
  double centre_std, size_std;
  void* deltas;  // [images, count, 4]
};

void run(const Params& params, Context& context);

// V is T for one box, or on the CPU a vector of T. `log` is the device's own.
template <class T, class V, class Log>
FASTDET_HOST_DEVICE Box<V> encode_box(const Params& params, const Box<V>& box, const Box<V>& prior, const Log& log) {
  const T centre_std = params.centre_std, size_std = params.size_std;
  const V width = prior.x2 - prior.x1, height = prior.y2 - prior.y1;
  return {((box.x1 - prior.x1) + (box.x2 - prior.x2)) / (2 * centre_std * width),
          ((box.y1 - prior.y1) + (box.y2 - prior.y2)) / (2 * centre_std * height),
          log((box.x2 - box.x1) / width) / size_std, log((box.y2 - box.y1) / height) / size_std};
}

}  // namespace fastdet::encoding

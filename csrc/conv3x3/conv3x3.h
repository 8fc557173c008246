// A stride-1, padding-1 3×3 convolution on the CPU, in fp32 and channels_last. On a GPU that is cuDNN's job.
#pragma once

#include "common/context.h"
#include "common/scalar.h"

namespace fastdet::conv3x3 {

// Packed weights are [ceil(outputs / kPanel), inputs, 9, kPanel], padded with zeros.
inline constexpr int kPanel = 16;

struct Shape {
  int64_t batch, height, width, inputs, outputs;
};

struct Forward {
  Shape shape;
  const float *input, *packed, *bias;  // bias may be null
  bool relu;
  float* output;
};

struct WeightGradient {
  Shape shape;
  const float *input, *grad_output;
  float* grad_weight;  // [outputs, 9, inputs]
};

void run(const Forward& params, Context& context);
void run(const WeightGradient& params, Context& context);

}  // namespace fastdet::conv3x3

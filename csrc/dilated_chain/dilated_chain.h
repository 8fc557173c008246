// The layers of the dilated chain are all one step, a stage: BN, ReLU and a 1×1 convolution, with nothing stored in
// between. A stage can have several heads, each with a norm and weights of its own, that share one read of the input.
//
//   - The wide input is one stage with a head per layer, which gives its contribution to every bottleneck.
//   - The channels grown so far are a narrow stage, which adds the rest of one bottleneck.
//   - A dilated 3×3 is a stage with 9 × growth outputs, one set per tap, followed by a sum of shifted taps.
//
// Every norm's channels are numbered in one row of `normed` entries: layer 0's first norm, its second, layer 1's first,
// and so on. `parameters` holds that row of BN weights, that row of BN biases, and then for each layer its 1×1 weight
// [bottleneck, inputs] and its 3×3 weight [9 × growth, bottleneck]. Whatever has no dtype of its own is Math<input>.
#pragma once

#include "common/context.h"
#include "common/scalar.h"

namespace fastdet::dilated_chain {

inline constexpr int kMaxLayers = 16;
inline constexpr int kTaps = 9;

// The rows of the table of folded norms. A norm maps x to (x - mean) × scale + shift: folding the mean into the shift
// would lose the digits of an input that is far from zero. The variance is the unbiased one, for the running average.
enum Row { kMean, kScale, kShift, kInverseDeviation, kVariance, kRows };

struct Norm {
  int first, channels;  // in the row of all norms
  double eps;
  bool batch;  // uses the batch's statistics
};

struct State {
  Dtype math;
  int normed;
  const void* parameters;
  void* table;  // [kRows, normed]
};

// Up to `size` neighbouring pixels of one run.
struct Span {
  int first, count;  // among all the batch's pixels
  int64_t offset;    // of the first one's channel 0
};

// Pixels by channels, as `runs` dense runs of `plane` evenly spaced pixels. Only NCHW needs more than one run.
struct Map {
  void* data;
  Dtype dtype;
  int runs, plane, channels;
  int64_t pixel_stride, channel_stride;

  FASTDET_HOST_DEVICE int pixels() const { return runs * plane; }
  FASTDET_HOST_DEVICE int spans(int size) const { return runs * ceil_div(plane, size); }
  FASTDET_HOST_DEVICE Span span(int index, int size) const {
    const int per_run = ceil_div(plane, size), run = index / per_run, start = index % per_run * size;
    const int64_t offset = int64_t{run} * plane * channels + start * pixel_stride;
    return {run * plane + start, plane - start < size ? plane - start : size, offset};
  }
};

struct Head {
  Norm norm;
  int64_t weight, weight_stride;  // in `parameters`: where the [outputs, input channels] matrix starts, and its rows
};

struct Stage {
  State state;
  Map input;
  int outputs, heads;
  Head head[kMaxLayers];

  bool uses_batch() const {
    bool any = false;
    for (int h = 0; h < heads; ++h) any |= head[h].norm.batch;
    return any;
  }
};

// Fills the whole table from the running statistics [2, normed].
struct FoldRunning {
  State state;
  const void* running;
  int norms;
  Norm norm[2 * kMaxLayers];
};

// Measures the stage's input once, and refills the table for every head that uses the batch's statistics.
struct FoldBatch {
  Stage stage;
};

struct Forward {
  Stage stage;
  void* output;  // [heads, pixels, outputs]
  bool add;      // to what the output holds
};

// Also writes the gradients of the heads' norms and weights, and follows the path through the batch's statistics.
struct Backward {
  Stage stage;
  const void* grad_output;
  void* grad_input;  // laid out like the input
  bool add;
  void* grad_parameters;
};

struct Taps {
  Dtype math;
  int pixels, height, width, dilation, growth;
  void* taps;   // [pixels, kTaps, growth]
  void* grown;  // [pixels, growth], with rows `grown_stride` apart
  int64_t grown_stride;

  // The pixel whose values reach `pixel` through `tap`, or -1 in the padding. Tap kTaps - 1 - tap leads back.
  FASTDET_HOST_DEVICE int neighbour(int pixel, int y, int x, int tap) const {
    const int down = (tap / 3 - 1) * dilation, right = (tap % 3 - 1) * dilation;
    const bool inside = y + down >= 0 && y + down < height && x + right >= 0 && x + right < width;
    return inside ? pixel + down * width + right : -1;
  }
};

// A layer's dilated 3×3, whose norm is in the table already, and then the steps that need no other pixel. The CPU goes
// through `taps.taps`; CUDA needs no such memory.
struct Grow {
  Stage dilated;
  Taps taps;
  Forward next;  // the next layer's narrow stage, unless its output is null
  Map grown;     // every layer's new channels
  Map padded;    // unless its data is null, gets those channels in its own dtype, and then ones
};

struct TapsBackward : Taps {};  // the backward of the sum of taps

void run(const FoldRunning&, Context&);
void run(const FoldBatch&, Context&);
void run(const Forward&, Context&);
void run(const Grow&, Context&);
void run(const Backward&, Context&);
void run(const TapsBackward&, Context&);

}  // namespace fastdet::dilated_chain

// Bilinear resizing of several maps into neighbouring channels of one, with F.interpolate's coordinates.
#pragma once

#include <vector>

#include "common/context.h"
#include "common/feature_map.h"

namespace fastdet::upsample {

// A map, and where its resized channels lie in the joined one. No part is empty.
struct Part {
  FeatureMap map;
  int first_channel;
};

struct Params {
  Dtype dtype;
  std::vector<Part> parts;
  FeatureMap joined;
  bool align_corners;
  bool channels_last;  // the layout of whatever is written, which is dense
};

struct Forward : Params {};   // reads the parts and writes `joined`
struct Backward : Params {};  // reads the gradient of `joined` and writes the gradients of the parts

void run(const Forward& params, Context& context);
void run(const Backward& params, Context& context);

// An output pixel is (1 - fraction) × input[low] + fraction × input[high].
template <class Real>
struct Blend {
  int low, high;
  Real fraction;
};

// The resizing of one axis from `inputs` to `outputs` pixels.
template <class Real>
struct Resize {
  int inputs, outputs;
  Real scale, centre;  // pixel i lies at i + centre

  Resize() = default;

  Resize(int inputs, int outputs, bool align_corners)
      : inputs(inputs), outputs(outputs), centre(align_corners ? 0 : 0.5) {
    const int from = inputs - align_corners, to = outputs - align_corners;
    scale = to > 0 ? static_cast<Real>(from) / static_cast<Real>(to) : 0;
  }

  FASTDET_HOST_DEVICE Blend<Real> blend(int output) const {
    const Real unclamped = product(scale, output + centre) - centre;
    const Real position = unclamped > 0 ? unclamped : 0;
    const int low = position < inputs - 1 ? static_cast<int>(position) : inputs - 1;
    return {low, low < inputs - 1 ? low + 1 : low, position - low};
  }

  // The first output whose `low` is at least `input`. So [first_output(i - 1), first_output(i + 1)) read pixel i.
  FASTDET_HOST_DEVICE int first_output(int input) const {
    if (input <= 0) return 0;
    if (input >= inputs || scale == 0) return outputs;
    const Real estimate = (input + centre) / scale - centre;
    int output = estimate < outputs ? static_cast<int>(estimate) : outputs;
    while (output > 0 && blend(output - 1).low >= input) --output;
    while (output < outputs && blend(output).low < input) ++output;
    return output;
  }

  FASTDET_HOST_DEVICE Real weight(int output, int input) const {
    const Blend<Real> mix = blend(output);
    return (mix.low == input ? 1 - mix.fraction : 0) + (mix.high == input ? mix.fraction : 0);
  }
};

// A part beside its slice of the joined map.
template <class T>
struct Pair {
  FeatureMap part, joined;
  Resize<Math<T>> y, x;

  Pair() = default;

  Pair(const Params& params, const Part& source)
      : part(source.map),
        joined(params.joined.slice<T>(source.first_channel, part.channels)),
        y(part.height, joined.height, params.align_corners),
        x(part.width, joined.width, params.align_corners) {}

  FASTDET_HOST_DEVICE bool is_copy() const { return y.inputs == y.outputs && x.inputs == x.outputs; }
};

}  // namespace fastdet::upsample

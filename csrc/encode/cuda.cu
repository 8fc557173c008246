// Box encoding on the GPU, in one launch. A thread owns one box, and no sum crosses threads, so the result is
// deterministic. Bound by bandwidth: two boxes in, and one out.
#include "common/cuda.h"

#include <cmath>

#include "encode/encode.h"

namespace fastdet::encoding {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) encode_kernel(const Params params) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at >= params.images * params.count) return;
  const Box<T> box = static_cast<const Box<T>*>(params.boxes)[at];
  const Box<T> prior = static_cast<const Box<T>*>(params.priors)[at % params.count];
  static_cast<Box<T>*>(params.deltas)[at] = encode_box<T>(params, box, prior, [](T x) { return std::log(x); });
}

}  // namespace

void run(const Params& params, Context& context) {
  dispatch_math(params.dtype, [&]<class T>(T) {
    launch(context, encode_kernel<T>, blocks_for(params.images * params.count, kThreads), kThreads, 0, params);
  });
}

}  // namespace fastdet::encoding

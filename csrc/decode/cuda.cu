// Box decoding and its gradient on the GPU, in one launch. A thread owns one box, and no sum crosses threads, so the
// result is deterministic. A detector's few thousand boxes cost little more than the launch.
#include "common/cuda.h"

#include "decode/decode.h"

namespace fastdet::decoding {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) decode_kernel(const Params params, unsigned blocks_per_image) {
  const unsigned image = blockIdx.x / blocks_per_image;
  const int64_t row = int64_t{blockIdx.x - image * blocks_per_image} * kThreads + threadIdx.x;
  if (row < params.count) decode_row<T>(params, image, row);
}

}  // namespace

void run(const Params& params, Context& context) {
  const unsigned blocks_per_image = blocks_for(params.count, kThreads);
  dispatch_floating(params.dtype, [&]<class T>(T) {
    launch(context, decode_kernel<T>, blocks_for(params.images * blocks_per_image, 1), kThreads, 0, params,
           blocks_per_image);
  });
}

}  // namespace fastdet::decoding

// Box encoding on the CPU. A thread owns a range of boxes, and each lane of a vector one box. Only the logarithms are
// taken lane by lane.
#include "common/cpu.h"

#include <cmath>

#include "common/box_vectors.h"
#include "encode/encode.h"

namespace fastdet::encoding {

void run(const Params& params, Context&) {
  constexpr int kVectorsPerThread = 512;
  dispatch_math(params.dtype, [&]<class T>(T) {
    const auto log = [](simd::Vec<T> x) {
      for (int i = 0; i < simd::lanes<T>; ++i) x[i] = std::log(x[i]);
      return x;
    };
    const int64_t vectors = ceil_div(params.count, simd::lanes<T>);
    parallel_for(params.images * vectors, kVectorsPerThread, [&](int64_t begin, int64_t end) {
      for (int64_t vector = begin; vector < end; ++vector) {
        const int64_t row = vector % vectors * simd::lanes<T>, at = vector / vectors * params.count + row;
        const int64_t left = params.count - row;
        const auto boxes = simd::load_boxes(static_cast<const T*>(params.boxes) + 4 * at, left);
        const auto priors = simd::load_boxes(static_cast<const T*>(params.priors) + 4 * row, left);
        simd::store_boxes(static_cast<T*>(params.deltas) + 4 * at, encode_box<T>(params, boxes, priors, log), left);
      }
    });
  });
}

}  // namespace fastdet::encoding

// Box decoding and its gradient on the CPU. A thread owns a range of boxes, and each lane of a vector one box. Deltas
// that are dense, or whose columns are, load straight into vectors. Any others, such as four columns among a
// predictor's logits, are first packed into a small buffer.
#include "common/cpu.h"

#include "common/box_vectors.h"
#include "common/simd_math.h"
#include "decode/decode.h"

namespace fastdet::decoding {
namespace {

constexpr int kRowsPerThread = 8192;
constexpr int kPackedRows = 64;
constexpr int kMinRows = 8;  // in an image, for vectors: a partly filled one took 60 ns, and a single box 11 ns

template <class T>
void pack(const Params& params, const T* source, int64_t count, T* target) {
  for (int64_t row = 0; row < count; ++row, source += params.row_stride, target += 4) {
    if (params.column_stride == 1) {
      std::memcpy(target, source, 4 * sizeof(T));
    } else {
      for (int i = 0; i < 4; ++i) target[i] = source[i * params.column_stride];
    }
  }
}

// Rows [begin, end) of one image.
template <class T>
__attribute__((flatten)) void decode_rows(const Params params, int64_t image, int64_t begin, int64_t end) {
  using Real = Math<T>;
  using V = simd::Vec<T>;
  const Box<Real> bounds = bounds_of<Real>(params, image);
  const int64_t step = params.column_stride;
  const bool dense_columns = params.row_stride == 1, dense_rows = params.row_stride == 4 && step == 1;
  alignas(64) T packed[4 * kPackedRows];
  for (int64_t first = begin; first < end; first += kPackedRows) {
    const int64_t count = std::min<int64_t>(kPackedRows, end - first);
    const T* source = static_cast<const T*>(params.deltas) + image * params.image_stride + first * params.row_stride;
    if (!dense_columns && !dense_rows) pack(params, source, count, packed), source = packed;
    for (int64_t i = 0; i < count; i += simd::lanes<T>) {
      const int64_t row = first + i, index = image * params.count + row, left = count - i;
      const auto column = [&](int j) { return simd::load(source + j * step + i, left); };
      const auto boxes_at = [&](const void* boxes, int64_t at) {
        return simd::load_boxes(static_cast<const Real*>(boxes) + 4 * at, left);
      };
      const Box<V> deltas =
          dense_columns ? Box<V>{column(0), column(1), column(2), column(3)} : simd::load_boxes(source + 4 * i, left);
      const Box<V> result = decode_box(
          params, deltas, boxes_at(params.priors, params.prior_per_image ? index : row), bounds,
          [&] { return boxes_at(params.grad, index); }, [](V x) { return simd::exp(x); });
      simd::store_boxes(static_cast<Real*>(params.result) + 4 * index, result, left);
    }
  }
}

}  // namespace

void run(const Params& params, Context&) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    parallel_for(params.images * params.count, kRowsPerThread, [&](int64_t begin, int64_t end) {
      const Params own = params;  // which no store can change, so it stays in registers
      int64_t image = begin / own.count, row = begin % own.count;
      if (own.count < kMinRows) {
        for (int64_t left = end - begin; left > 0; --left) {
          decode_row<T>(own, image, row);
          if (++row == own.count) row = 0, ++image;
        }
        return;
      }
      for (; image * own.count < end; ++image, row = 0) {
        decode_rows<T>(params, image, row, std::min(end - image * own.count, own.count));
      }
    });
  });
}

}  // namespace fastdet::decoding

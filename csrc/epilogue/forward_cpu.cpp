// The epilogue's forward on the CPU. A thread owns a range of the output's rows, and no sum crosses threads.
#include "epilogue/rows.h"

namespace fastdet::epilogue {
namespace {

// Writes each pixel of a row 2^halvings times.
template <class T>
void stretch(const T* source, const Shape& shape, int halvings, T* target) {
  const int depth = shape.depth();
  for (int64_t x = 0; x < shape.width; ++x) {
    if (depth == 1) {
      target[x] = source[x >> halvings];
    } else {
      std::copy_n(source + (x >> halvings) * depth, depth, target + x * depth);
    }
  }
}

template <class T>
void forward(const Forward& params) {
  const Shape& shape = params.shape;
  const int64_t length = int64_t{shape.width} * shape.depth();
  const ScaleShiftTable<T> scale_shifts(params);
  parallel_for(shape.maps() * shape.height, ceil_div(kValuesPerThread, length), [&](int64_t begin, int64_t end) {
    std::vector<T> stretched[kMaxResiduals];
    const T* terms[kMaxResiduals];
    const int count = params.residual_count;
    const bool relu = params.relu;
    for (int64_t row = begin; row < end; ++row) {
      for (int k = 0; k < count; ++k) {
        const auto [data, halvings] = params.residuals[k];
        terms[k] = static_cast<const T*>(data) + (row >> halvings) * (length >> halvings);
        if (halvings == 0) continue;
        stretched[k].resize(length);
        if (row == begin || row % (1 << halvings) == 0) stretch(terms[k], shape, halvings, stretched[k].data());
        terms[k] = stretched[k].data();
      }
      const T* input = static_cast<const T*>(params.input) + row * length;
      T* output = static_cast<T*>(params.output) + row * length;
      scale_shifts.along(row / shape.height, length, [&](int64_t i, int64_t left, const auto& scale_shift) {
        auto value = simd::fma(simd::load(input + i, left), scale_shift.scale, scale_shift.shift);
        for (int k = 0; k < count; ++k) value += simd::load(terms[k] + i, left);
        simd::store(output + i, relu ? rectified(value) : value, left);
      });
    }
  });
}

template <class T>
void pool(const Forward& params) {
  const Shape pooled = params.shape.pooled(params.pool);
  const int64_t length = int64_t{pooled.width} * pooled.depth();
  const ScaleShiftTable<T> scale_shifts(params);
  parallel_for(pooled.maps() * pooled.height, ceil_div(kValuesPerThread, 4 * length), [&](int64_t begin, int64_t end) {
    Windows<T> windows(params, scale_shifts);
    for (int64_t row = begin; row < end; ++row) {
      windows.read(row / pooled.height, row % pooled.height);
      T* output = static_cast<T*>(params.output) + row * length;
      windows.along(pooled.width, [&](int64_t i, int64_t count, const auto& best) {
        simd::store(output + i, params.relu ? rectified(best.value) : best.value, count);
      });
    }
  });
}

}  // namespace

void run(const Forward& params, Context&) {
  dispatch_floating(params.dtype,
                    [&]<class T>(T) { params.pool == Pool::kNone ? forward<T>(params) : pool<T>(params); });
}

}  // namespace fastdet::epilogue

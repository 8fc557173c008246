// Image preparation on the GPU. A block owns up to 128 pixels of one output row, and a thread owns one pixel. The
// thread sums its filter's window for the three colours in a fixed order, so the result is deterministic. It then
// applies the colour jitter, normalises and stores.
//
// Neighbouring threads read overlapping windows, so each source byte leaves device memory once and is then found in L1.
// The images' addresses and sizes travel as kernel parameters, so nothing is uploaded and the CPU never waits.
#include <algorithm>

#include "common/cuda.h"

#include "prepare_images/prepare_images.h"

namespace fastdet::preparation {
namespace {

constexpr int kThreads = 128;
constexpr int kImagesPerLaunch = 80;  // as many as fit in a kernel's 4 KB of parameters

struct Images {
  Image items[kImagesPerLaunch];
};

template <class Real>
__device__ __forceinline__ void resample(const Image& image, int y, int x, Real (&colours)[kColours]) {
  const Filter<Real> rows(y, image.height, image.resized_height), columns(x, image.width, image.resized_width);
  for (int row = rows.first; row < rows.end; ++row) {
    const uint8_t* source = image.data + row * image.row_stride + columns.first * image.column_stride;
    const Real row_weight = rows.weight(row);
    for (int column = columns.first; column < columns.end; ++column, source += image.column_stride) {
      const Real weight = row_weight * columns.weight(column);
#pragma unroll
      for (int c = 0; c < kColours; ++c) colours[c] += weight * __ldg(source + c * image.channel_stride);
    }
  }
  const Real inverse_total = 1 / (rows.total() * columns.total());
#pragma unroll
  for (int c = 0; c < kColours; ++c) colours[c] *= inverse_total;
}

// `Packed` is for channels_last outputs whose pixels are whole 16-byte packs, as those padded for tensor cores are.
template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const Images images, const Normalization<Math<T>> normalization, const Jitter jitters,
                   const FeatureMap output, unsigned blocks_per_row) {
  const int y = blockIdx.x / blocks_per_row, x = (blockIdx.x - y * blocks_per_row) * kThreads + threadIdx.x;
  if (x >= output.width) return;
  const Image image = images.items[blockIdx.y];
  Math<T> colours[kColours] = {};
  if (y < image.resized_height && x < image.resized_width) {
    resample(image, y, x, colours);
    const Jitter jitter = jitters.from(blockIdx.y);
    if (jitter.covers(0, x) && jitter.covers(1, y)) jitter.apply<Math<T>>(colours);
#pragma unroll
    for (int c = 0; c < kColours; ++c) colours[c] = colours[c] * normalization.scale[c] + normalization.shift[c];
  }
  constexpr int kPack = Packed ? 16 / sizeof(T) : 1;
  T* target = output.at<T>(blockIdx.y, 0, y, x);
  for (int first = 0; first < output.channels; first += kPack) {
    Pack<T, kPack> pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int c = first + i;
      pack[i] = static_cast<T>(c == 0 ? colours[0] : c == 1 ? colours[1] : c == 2 ? colours[2] : 0);
    }
    store_pack(target + first * output.channel_stride, pack);
  }
}

}  // namespace

void run(const Params& params, Context& context) {
  const unsigned blocks_per_row = blocks_for(params.output.width, kThreads);
  const unsigned blocks = blocks_for(int64_t{params.output.height} * blocks_per_row, 1);
  dispatch_floating(params.dtype, [&]<class T>(T) {
    const auto kernel = params.output.has_channel_packs<T>() ? prepare_kernel<T, true> : prepare_kernel<T, false>;
    for (size_t first = 0; first < params.images.size(); first += kImagesPerLaunch) {
      const unsigned count = std::min<size_t>(kImagesPerLaunch, params.images.size() - first);
      Images images{};
      std::copy_n(&params.images[first], count, images.items);
      FeatureMap output = params.output;
      output.data = output.at<T>(first);
      launch(context, kernel, dim3(blocks, count), kThreads, 0, images, params.normalization.as<Math<T>>(),
             params.jitter.from(first), output, blocks_per_row);
    }
  });
}

}  // namespace fastdet::preparation

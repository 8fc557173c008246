// The CPU kernels work on tiles that stay in cache, with channels innermost whatever the map's dtype and layout.
#pragma once

#include "common/cpu.h"
#include "common/gemm.h"
#include "dilated_chain/norms.h"

namespace fastdet::dilated_chain {

using simd::lanes;
using simd::Vec;

// The registers of one product. Both shapes divide the default bottleneck of 48.
inline constexpr int kStrip = simd::kRegisters == 32 ? 8 : 6;
inline constexpr int kVectors = simd::kRegisters == 32 ? 3 : 2;
template <class M>
inline constexpr int kPanel = kVectors * lanes<M>;

// Multiples of every strip, panel and lane count.
inline constexpr int kTilePixels = 96;
inline constexpr int kTileChannels = 96;

template <class M>
struct alignas(64) Tile {
  M at[kTilePixels][kTileChannels];
};

// The pixels and channels of a map that one tile holds.
struct Window {
  Span span;
  int first, channels;
};

inline Window window_of(const Map& map, int span, int block) {
  const int first = block * kTileChannels;
  return {map.span(span, kTilePixels), first, std::min(kTileChannels, map.channels - first)};
}

inline int blocks_of(const Map& map) { return ceil_div(map.channels, kTileChannels); }

// Calls `body(pointer)` with the window's first element in `data`, which is laid out like `map`.
template <class M, class Body>
void with_elements(const Map& map, void* data, const Window& window, const Body& body) {
  dispatch_floating(map.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Math<T>, M>) {
      body(static_cast<T*>(data) + window.span.offset + window.first * map.channel_stride);
    }
  });
}

// Fills the tile with zeros up to the next whole strip and panel.
template <class M>
void load_tile(const Map& map, void* data, const Window& window, Tile<M>& tile) {
  constexpr int kLanes = lanes<M>;
  const int pixels = window.span.count, channels = window.channels, width = round_up(channels, kPanel<M>);
  const int64_t pixel_stride = map.pixel_stride, channel_stride = map.channel_stride;
  with_elements<M>(map, data, window, [&](const auto* source) {
    if (channel_stride == 1) {
      for (int p = 0; p < pixels; ++p) {
        for (int c = 0; c < width; c += kLanes) {
          simd::store(&tile.at[p][c],
                      c < channels ? simd::load(source + p * pixel_stride + c, channels - c) : Vec<M>{});
        }
      }
      return;
    }
    for (int c = 0; c < width; c += kLanes) {
      for (int p = 0; p < pixels; p += kLanes) {
        Vec<M> square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = c + i < channels ? simd::load(source + (c + i) * channel_stride + p, pixels - p) : Vec<M>{};
        }
        simd::transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) simd::store(&tile.at[p + i][c], square[i]);
      }
    }
  });
  for (int p = pixels; p < round_up(pixels, kStrip); ++p) std::fill_n(tile.at[p], width, M{0});
}

template <class M>
void store_tile(const Map& map, void* data, const Window& window, const Tile<M>& tile) {
  constexpr int kLanes = lanes<M>;
  const int pixels = window.span.count, channels = window.channels;
  const int64_t pixel_stride = map.pixel_stride, channel_stride = map.channel_stride;
  with_elements<M>(map, data, window, [&](auto* target) {
    if (channel_stride == 1) {
      for (int p = 0; p < pixels; ++p) {
        for (int c = 0; c < channels; c += kLanes) {
          simd::store(target + p * pixel_stride + c, simd::load(&tile.at[p][c]), channels - c);
        }
      }
      return;
    }
    for (int c = 0; c < channels; c += kLanes) {
      for (int p = 0; p < pixels; p += kLanes) {
        Vec<M> square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = simd::load(&tile.at[p + i][c]);
        simd::transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (c + i < channels) simd::store(target + (c + i) * channel_stride + p, square[i], pixels - p);
        }
      }
    }
  });
}

// Asks for one of `parts` slices of a window. A window's rows are too short for the hardware to notice and fetch, so
// kernels ask for the next one between their products.
template <class M>
void prefetch_tile(const Map& map, void* data, const Window& window, int part, int parts) {
  const bool by_pixel = map.channel_stride == 1;
  const int rows = by_pixel ? window.span.count : window.channels,
            length = by_pixel ? window.channels : window.span.count;
  const int64_t stride = by_pixel ? map.pixel_stride : map.channel_stride;
  with_elements<M>(map, data, window, [&](const auto* source) {
    for (int row = part; row < rows; row += parts) {
      for (int i = 0; i < length; i += 64 / sizeof(*source)) __builtin_prefetch(source + row * stride + i, 0, 2);
    }
    asm volatile("");  // or GCC finds that this function has no effect, and drops its calls
  });
}

// One vector of channels of a folded norm, zero past the last channel.
template <class M>
struct Affine {
  Vec<M> mean, scale, shift;

  Affine(const M* table, int64_t stride, int channel, int channels) : mean{}, scale{}, shift{} {
    if (channel >= channels) return;
    mean = simd::load(table + kMean * stride + channel, channels - channel);
    scale = simd::load(table + kScale * stride + channel, channels - channel);
    shift = simd::load(table + kShift * stride + channel, channels - channel);
  }

  Affine(const Stage& stage, int head, int channel)
      : Affine(row_of<M>(stage.state, kMean) + stage.head[head].norm.first, stage.state.normed, channel,
               stage.input.channels) {}

  FASTDET_INLINE Vec<M> operator()(Vec<M> x) const { return simd::fma(x - mean, scale, shift); }
};

// Keeps a NaN, as torch's does.
template <class V>
FASTDET_INLINE V relu(V x) {
  return greater(V{}, x);
}

// totals [kStrip, kPanel] += a × b, with the operands of `simd::multiply_tile`.
template <class M>
FASTDET_INLINE void add_product(const M* a, int64_t a_row, int64_t a_step, const M* b, int64_t b_step, int depth,
                                M* totals) {
  Vec<M> sums[kStrip][kVectors] = {};
  simd::multiply_tile(a, a_row, a_step, b, b_step, depth, sums);
#pragma GCC unroll 24
  for (int i = 0; i < kStrip * kVectors; ++i, totals += lanes<M>) {
    simd::store(totals, simd::load(totals) + sums[i / kVectors][i % kVectors]);
  }
}

// Every head's weights as zero-padded panels [heads, panels, depth, kPanel], whose lanes are outputs or else channels.
template <class M>
const M* pack_weights(const Stage& stage, bool lanes_are_outputs, Context& context) {
  const int width = lanes_are_outputs ? stage.outputs : stage.input.channels;
  const int64_t depth = lanes_are_outputs ? stage.input.channels : stage.outputs, panels = ceil_div(width, kPanel<M>);
  M* packed = context.scratch<M>(stage.heads * panels * depth * kPanel<M>);
  parallel_for(stage.heads * panels, ceil_div(1024, depth), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const Head& head = stage.head[panel / panels];
      const int64_t across = lanes_are_outputs ? head.weight_stride : 1,
                    down = lanes_are_outputs ? 1 : head.weight_stride;
      const int first = panel % panels * kPanel<M>, count = std::min(kPanel<M>, width - first);
      const M* source = static_cast<const M*>(stage.state.parameters) + head.weight + first * across;
      M* target = packed + panel * depth * kPanel<M>;
      for (int64_t d = 0; d < depth; ++d) {
        for (int i = 0; i < kPanel<M>; ++i) *target++ = i < count ? source[d * down + i * across] : 0;
      }
    }
  });
  return packed;
}

}  // namespace fastdet::dilated_chain

// The blocks of the kernels that visit each value of a map once. A thread has one quad of channels in a few pixels, and
// accesses are coalesced: 12 quads of a pixel in channels_last, and 32 pixels of a channel in NCHW.
#pragma once

#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {

inline constexpr int kPassThreads = 192;

template <class T, bool ChannelsLast>
struct Pass {
  static constexpr int kApart = ChannelsLast ? 16 : kWarpSize;  // a thread's pixels
  static constexpr int kLines = 32 / sizeof(Math<T>), kPixels = kLines * kApart, kChannels = 4 * kPassThreads / kApart;

  static unsigned blocks(const Map& map, int span_pixels = kPixels) {
    return blocks_for(int64_t{map.spans(span_pixels)} * ceil_div(map.channels, kChannels), 1);
  }

  int index, first;  // the block's span, and its first channel
  Span span;
  Slot slot;
  int lines, channels;  // from the thread's corner on
  int64_t offset;       // of that corner

  __device__ __forceinline__ explicit Pass(const Map& map, int span_pixels = kPixels) {
    // Neighbouring blocks follow the memory too.
    const unsigned inner = ChannelsLast ? ceil_div(map.channels, kChannels) : map.spans(span_pixels);
    const int slow = blockIdx.x / inner, fast = blockIdx.x - slow * inner;
    const int thread = threadIdx.x;
    index = ChannelsLast ? slow : fast, first = (ChannelsLast ? fast : slow) * kChannels;
    span = map.span(index, span_pixels);
    slot = ChannelsLast ? Slot{thread / kQuads, thread % kQuads} : Slot{thread % kApart, thread / kApart};
    const int channel = first + 4 * slot.quad;
    lines = ceil_div(span.count - slot.row, kApart), channels = map.channels - channel;
    offset = span.offset + offset_in<ChannelsLast>(map, slot.row, channel);
  }
};

}  // namespace fastdet::dilated_chain

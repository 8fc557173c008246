// The shifts that turn a stage's nine sets of outputs into a dilated 3×3 convolution. Each pixel gathers its own row.
#include "common/cpu.h"
#include "dilated_chain/dilated_chain.h"

namespace fastdet::dilated_chain {
namespace {

constexpr int kGrain = 512;

// Calls `body(pixel, neighbours)` for every pixel.
template <class Body>
void for_each_pixel(const Taps& p, const Body& body) {
  parallel_for(p.pixels, kGrain, [&](int64_t begin, int64_t end) {
    for (int pixel = begin; pixel < end; ++pixel) {
      const int y = pixel / p.width % p.height, x = pixel % p.width;
      int64_t neighbours[kTaps];
#pragma GCC unroll 9
      for (int tap = 0; tap < kTaps; ++tap) neighbours[tap] = p.neighbour(pixel, y, x, tap);
      body(int64_t{pixel}, neighbours);
    }
  });
}

void sum_taps(const Taps& p) {
  dispatch_math(p.math, [&]<class M>(M) {
    for_each_pixel(p, [&, growth = p.growth](int64_t pixel, const int64_t* neighbours) {
      const int64_t size = int64_t{p.pixels} * kTaps * growth;
      for (int g = 0; g < growth; g += simd::lanes<M>) {
        simd::Vec<M> sum{};
        for (int tap = 0; tap < kTaps; ++tap) {
          if (neighbours[tap] < 0) continue;
          // A whole vector even past the tap's end: the store leaves those lanes out.
          const int64_t at = (neighbours[tap] * kTaps + tap) * growth + g;
          sum += simd::load(static_cast<const M*>(p.taps) + at, size - at);
        }
        simd::store(static_cast<M*>(p.grown) + pixel * p.grown_stride + g, sum, growth - g);
      }
    });
  });
}

template <class T>
void pad(const Map& grown, const Map& padded) {
  parallel_for(grown.pixels(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const auto* source = static_cast<const Math<T>*>(grown.data) + pixel * grown.channels;
      T* target = static_cast<T*>(padded.data) + pixel * padded.channels;
      std::fill(std::copy_n(source, grown.channels, target), target + padded.channels, static_cast<T>(1));
    }
  });
}

}  // namespace

void run(const Grow& p, Context& context) {
  run(Forward{p.dilated, p.taps.taps, false}, context);
  sum_taps(p.taps);
  if (p.next.output) run(p.next, context);
  if (p.padded.data) dispatch_floating(p.padded.dtype, [&]<class T>(T) { pad<T>(p.grown, p.padded); });
}

void run(const TapsBackward& p, Context&) {
  dispatch_math(p.math, [&]<class M>(M) {
    for_each_pixel(p, [&, growth = p.growth](int64_t pixel, const int64_t* neighbours) {
      M* target = static_cast<M*>(p.taps) + pixel * kTaps * growth;
      for (int tap = 0; tap < kTaps; ++tap, target += growth) {
        const int64_t reader = neighbours[kTaps - 1 - tap];
        if (reader < 0) {
          std::fill_n(target, growth, M{0});
        } else {
          std::copy_n(static_cast<const M*>(p.grown) + reader * p.grown_stride, growth, target);
        }
      }
    });
  });
}

}  // namespace fastdet::dilated_chain

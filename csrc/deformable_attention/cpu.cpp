// Deformable attention on the CPU, with vectors along a head's channels. In forward, a thread owns a range of rows. In
// backward, it owns a range of maps, where a map is one level of one head of one image. So only one thread adds to a
// pixel's gradient, and it does so in the order of the queries.
#include "common/cpu.h"

#include <vector>

#include "common/resample.h"
#include "deformable_attention/deformable_attention.h"

namespace fastdet::attention {
namespace {

constexpr int64_t kGrain = 1 << 16;  // samples × channels that are worth a thread

// A sample, with where its corners are among one image's values.
template <class Real>
struct Sample {
  Cell<Real> cell;
  int offsets[4];  // negative for a corner off the map
  Real weights[4];
};

template <class Real>
FASTDET_INLINE Sample<Real> read_sample(const Params& p, int64_t index, int head, const Level& level) {
  const Real* location = static_cast<const Real*>(p.locations) + 2 * index;
  const Real weight = static_cast<const Real*>(p.weights)[index];
  Sample<Real> sample{locate(location[0], location[1], level)};
  const int64_t pixel = level.first + sample.cell.y * level.width + sample.cell.x;
#pragma GCC unroll 4
  for (int corner = 0; corner < 4; ++corner) {
    const int64_t offset = (pixel + corner / 2 * level.width + corner % 2) * p.pixel_stride() + head * p.channels;
    sample.offsets[corner] = sample.cell.has(corner, level) ? offset : -1;
    sample.weights[corner] = weight * sample.cell.corner_weight(corner);
  }
  return sample;
}

// Calls `visit(channel, count)` for each vector of a head. `count` is a constant wherever the vector is whole.
template <class T, class Visit>
FASTDET_INLINE void for_each_vector(int channels, const Visit& visit) {
  constexpr int kLanes = simd::lanes<T>;
  int channel = 0;
  for (; channel + kLanes <= channels; channel += kLanes) visit(channel, std::integral_constant<int, kLanes>{});
  if (channel < channels) visit(channel, channels - channel);
}

// The sum of a vector's lanes, by halves.
template <class Real, int Bytes = simd::kBytes>
FASTDET_INLINE Real total(typename simd::VectorOf<Real, Bytes>::type vector) {
  if constexpr (Bytes == 2 * sizeof(Real)) {
    return vector[0] + vector[1];
  } else {
    typename simd::VectorOf<Real, Bytes / 2>::type halves[2];
    std::memcpy(halves, &vector, Bytes);
    return total<Real, Bytes / 2>(halves[0] + halves[1]);
  }
}

template <class T>
void attend(const Forward& p, int64_t first_row, int64_t end_row) {
  using Real = Math<T>;
  const std::vector<T> zeros(p.channels, T(0));  // every pixel off the map
  struct Corners {
    const T* pixels[4];
    Real weights[4];
  };
  std::vector<Corners> samples(p.row_samples());
  for (int64_t row = first_row; row < end_row; ++row) {
    const T* image = static_cast<const T*>(p.value) + row / (p.queries * p.heads) * p.image_stride();
    const int head = row % p.heads;
    for (int level = 0, i = 0; level < p.level_count; ++level) {
      for (int point = 0; point < p.points; ++point, ++i) {
        const auto sample = read_sample<Real>(p, row * p.row_samples() + i, head, p.levels[level]);
#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          samples[i].pixels[corner] = sample.offsets[corner] < 0 ? zeros.data() : image + sample.offsets[corner];
          samples[i].weights[corner] = sample.weights[corner];
          __builtin_prefetch(samples[i].pixels[corner]);
        }
      }
    }
    for_each_vector<T>(p.channels, [&](int channel, auto count) {
      simd::Vec<T> sums[4] = {};
      for (const Corners& sample : samples) {
#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          const auto pixel = simd::load(sample.pixels[corner] + channel, count);
          sums[corner] = simd::fma(simd::broadcast(sample.weights[corner]), pixel, sums[corner]);
        }
      }
      T* output = static_cast<T*>(p.output) + row * p.channels;
      simd::store(output + channel, (sums[0] + sums[1]) + (sums[2] + sums[3]), count);
    });
  }
}

// Adds a sample's weighted `grad` to an image's `sums`, if there are any, and writes the sample's own gradients.
template <class T, class Real = Math<T>>
FASTDET_INLINE void differentiate(const Backward& p, int64_t index, int head, const Level& level, const T* grad,
                                  const T* image, Real* sums) {
  const auto sample = read_sample<Real>(p, index, head, level);
  simd::Vec<T> products[4] = {};
  for_each_vector<T>(p.channels, [&](int channel, auto count) __attribute__((always_inline)) {
    const auto incoming = simd::load(grad + channel, count);
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      if (sample.offsets[corner] < 0) continue;
      const int at = sample.offsets[corner] + channel;
      products[corner] = simd::fma(incoming, simd::load(image + at, count), products[corner]);
      if (!sums) continue;
      const auto weight = simd::broadcast(sample.weights[corner]);
      simd::store(sums + at, simd::fma(weight, incoming, simd::load(sums + at, count)), count);
    }
  });
  const Real dots[] = {total<Real>(products[0]), total<Real>(products[1]), total<Real>(products[2]),
                       total<Real>(products[3])};
  const auto gradient = sample_gradient(dots, sample.cell, static_cast<const Real*>(p.weights)[index], level);
  static_cast<Real*>(p.grad_locations)[2 * index] = gradient.x;
  static_cast<Real*>(p.grad_locations)[2 * index + 1] = gradient.y;
  static_cast<Real*>(p.grad_weights)[index] = gradient.weight;
}

// One image's maps from `first_map` to `end_map`, which count levels within heads, as a query's samples do.
template <class T>
void differentiate_maps(const Backward& p, int64_t image, int first_map, int end_map, Math<T>* all_sums) {
  const T* value = static_cast<const T*>(p.value) + image * p.image_stride();
  Math<T>* sums = all_sums ? all_sums + image * p.image_stride() : nullptr;
  for (int64_t query = image * p.queries; query < (image + 1) * p.queries; ++query) {
    for (int map = first_map; map < end_map; ++map) {
      const int head = map / p.level_count;
      const T* grad = static_cast<const T*>(p.grad) + (query * p.heads + head) * p.channels;
      const int64_t first = query * p.heads * p.row_samples() + map * p.points;
      for (int point = 0; point < p.points; ++point) {
        differentiate(p, first + point, head, p.levels[map % p.level_count], grad, value, sums);
      }
    }
  }
}

template <class T>
void backward(const Backward& p, Context& context) {
  using Real = Math<T>;
  constexpr bool kInPlace = std::is_same_v<T, Real>;
  const int64_t values = p.grad_value ? p.batch * p.image_stride() : 0;
  Real* sums = kInPlace || values == 0 ? static_cast<Real*>(p.grad_value) : context.scratch<Real>(values);
  parallel_for(values, kGrain, [&](int64_t begin, int64_t end) { std::fill(sums + begin, sums + end, 0); });

  const int maps = p.heads * p.level_count;
  parallel_for(p.batch * maps, kGrain / p.queries / p.points / p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / maps; image * maps < end; ++image) {
      const int64_t first = image * maps;
      differentiate_maps<T>(p, image, std::max(begin, first) - first, std::min(end, first + maps) - first, sums);
    }
  });

  if constexpr (!kInPlace) {
    parallel_for(values, kGrain, [&](int64_t begin, int64_t end) {
      copy_values(sums + begin, 1, static_cast<T*>(p.grad_value) + begin, end - begin);
    });
  }
}

}  // namespace

void run(const Forward& p, Context&) {
  dispatch_floating(p.dtype, [&]<class T>(T) {
    parallel_for(p.batch * p.queries * p.heads, kGrain / p.row_samples() / p.channels,
                 [&](int64_t begin, int64_t end) { attend<T>(p, begin, end); });
  });
}

void run(const Backward& p, Context& context) {
  dispatch_floating(p.dtype, [&]<class T>(T) { backward<T>(p, context); });
}

}  // namespace fastdet::attention

// What a program of benchmarks/kernels.py is written with. Each other .cu file here holds one op's cases, and is linked
// with the CUDA kernels of every folder of csrc/ that it includes a header from.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "common/cuda.h"

namespace fastdet::bench {

// Device memory that is put back before a checked run: an input gets its values again, and an output gets all bits set.
class Memory {
 public:
  Memory(size_t bytes, const void* values);
  Memory(Memory&& other);
  ~Memory();

  static void restore_all();
  size_t bytes() const { return bytes_; }

 protected:
  void* device_;
  size_t bytes_;
};

template <class T>
class Array : public Memory {
 public:
  explicit Array(size_t count) : Memory(count * sizeof(T), nullptr) {}                                // an output
  explicit Array(const std::vector<T>& values) : Memory(values.size() * sizeof(T), values.data()) {}  // an input

  T* data() const { return static_cast<T*>(device_); }
  size_t size() const { return bytes_ / sizeof(T); }

  std::vector<T> read() const {
    std::vector<T> values(size());
    check_cuda(cudaMemcpy(values.data(), device_, bytes_, cudaMemcpyDeviceToHost));
    return values;
  }
};

// Runs one case, and is the `Context` of its kernels. A `check` reads the results back and throws if they are wrong.
class Bench final : public Context {
 public:
  using Step = std::function<void()>;

  Bench(bool small, bool simulated);

  const bool small;  // whether to use sizes that a simulator can finish

  void ours(const Step& run, const Step& check) { measure("ours", run, check); }
  void peer(const Step& run, const Step& check);  // gives `speedup`
  void against_copy(int64_t bytes);               // gives `share`, of a copy that reads and writes `bytes` in all
  void against_peak(double flops);                // gives `share`, of the fp32 peak. A multiply-add counts two

 private:
  void measure(const char* name, const Step& run, const Step& check);
  float median_microseconds(const Step& run);
  void evict_cache();
  void* allocate(int64_t bytes) override;

  const bool simulated_;
  void* filler_;  // larger than the L2 cache
  size_t filler_bytes_;
  std::vector<Array<char>> scratch_;  // every run asks for the same blocks, so only the first one allocates
  size_t next_scratch_ = 0;
};

// Uniform in [low, high), and the same on every machine.
std::vector<float> random_values(size_t count, unsigned seed, float low = -1, float high = 1);

// The same, rounded to T. `stored_as` then loses nothing, so the CPU and the kernel start from equal values.
template <class T>
std::vector<float> random_values_of(size_t count, unsigned seed) {
  std::vector<float> values = random_values(count, seed);
  for (float& value : values) value = static_cast<T>(value);
  return values;
}

template <class T>
Array<T> stored_as(const std::vector<float>& values) {
  return Array<T>(std::vector<T>(values.begin(), values.end()));
}

// A case stores its maps as float or BFloat16.
template <class T>
constexpr Dtype kDtype = std::is_same_v<T, float> ? Dtype::Float : Dtype::BFloat16;

// The most by which rounding a result to T moves it, as a share of its size.
template <class T>
constexpr double kRounding = std::is_same_v<T, float> ? 0 : 0x1p-8;

// Requires |found - expected| <= tolerance × (1 + |expected|). A NaN fails.
template <class T, class Expected>
void expect_close(const std::string& what, const std::vector<T>& found, const std::vector<Expected>& expected,
                  double tolerance = 1e-4) {
  FASTDET_CHECK(found.size() == expected.size(), what, " has ", found.size(), " values, not ", expected.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const double value = found[i], wanted = expected[i];
    FASTDET_CHECK(value == wanted || std::abs(value - wanted) / (1 + std::abs(wanted)) <= tolerance, what, "[", i,
                  "] is ", value, ", and the CPU has ", wanted);
  }
}

template <class T, class Expected>
void expect_equal(const std::string& what, const std::vector<T>& found, const std::vector<Expected>& expected) {
  expect_close(what, found, expected, 0);
}

// How much of a GTX 1080 a case is simulated on. Less is quicker, and a small input still fills it.
enum Gpu { kWholeGpu, kQuarterGpu, kOneSm };

bool add_case(const char* name, Gpu gpu, std::function<void(Bench&)> body);

}  // namespace fastdet::bench

#define FASTDET_CASE_VARIABLE(line) FASTDET_CASE_VARIABLE_AT(line)
#define FASTDET_CASE_VARIABLE_AT(line) case_at_line_##line

// `FASTDET_CASE("name", kQuarterGpu, function(bench, ...));` at the start of a line, where kernels.py looks for it.
#define FASTDET_CASE(name, gpu, ...)                  \
  static const bool FASTDET_CASE_VARIABLE(__LINE__) = \
      ::fastdet::bench::add_case(name, ::fastdet::bench::gpu, [](::fastdet::bench::Bench& bench) { __VA_ARGS__; })

// The entry point of every program: `PROGRAM CASE [--small] [--simulated] [--no-peers]`.
// It reports in lines that start with "@", which output.py picks out from what a simulator prints around them.
#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>
#include <random>
#include <set>

#include "bench.h"

namespace fastdet {

void check_cuda(cudaError_t error) { FASTDET_CHECK(error == cudaSuccess, "CUDA error: ", cudaGetErrorString(error)); }

namespace bench {
namespace {

constexpr int kTimedRuns = 25;
constexpr int kCopyThreads = 256;

std::set<std::string> flags;

auto& cases() {
  static std::map<std::string, std::function<void(Bench&)>> registry;
  return registry;
}

struct Original {
  void* device;
  size_t bytes;
  std::optional<std::string> values;
};

std::vector<Original> originals;

template <class... Parts>
void report(const Parts&... parts) {
  std::ostringstream line;
  ((line << parts << ' '), ...);
  std::printf("\n@%s\n", line.str().c_str());
  std::fflush(stdout);
}

void restore(const Original& memory) {
  check_cuda(memory.values ? cudaMemcpy(memory.device, memory.values->data(), memory.bytes, cudaMemcpyHostToDevice)
                           : cudaMemset(memory.device, 0xff, memory.bytes));
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, 0));
  return value;
}

int fp32_lanes_per_multiprocessor() {
  const int code = 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  return code == 60 || (code >= 70 && code <= 80) ? 64 : 128;
}

__global__ void __launch_bounds__(kCopyThreads) copy_kernel(const float4* source, float4* target, unsigned count) {
  const unsigned i = blockIdx.x * kCopyThreads + threadIdx.x;
  if (i < count) target[i] = source[i];
}

}  // namespace

Memory::Memory(size_t bytes, const void* values) : bytes_(bytes) {
  check_cuda(cudaMalloc(&device_, std::max<size_t>(bytes, 1)));
  originals.push_back({device_, bytes});
  if (values) originals.back().values.emplace(static_cast<const char*>(values), bytes);
  restore(originals.back());
}

Memory::Memory(Memory&& other) : device_(other.device_), bytes_(other.bytes_) { other.device_ = nullptr; }

Memory::~Memory() {
  std::erase_if(originals, [&](const Original& memory) { return memory.device == device_; });
  cudaFree(device_);
}

void Memory::restore_all() { std::ranges::for_each(originals, restore); }

Bench::Bench(bool small, bool simulated)
    : small(small), simulated_(simulated), filler_bytes_(simulated ? 8 << 20 : 512 << 20) {
  multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  check_cuda(cudaMalloc(&filler_, filler_bytes_));
}

void Bench::peer(const Step& run, const Step& check) {
  if (!flags.contains("--no-peers")) measure("peer", run, check);
}

void Bench::against_copy(int64_t bytes) {
  if (flags.contains("--no-peers")) return;
  const unsigned packs = ceil_div(bytes, 2 * sizeof(float4));
  const std::vector<float> values = random_values(size_t{packs} * 4, 0);
  const Array<float> source(values), target(values.size());
  const auto run = [&] {
    launch(*this, copy_kernel, blocks_for(packs, kCopyThreads), kCopyThreads, 0,
           reinterpret_cast<const float4*>(source.data()), reinterpret_cast<float4*>(target.data()), packs);
  };
  measure("copy", run, [&] { expect_equal("the copy", target.read(), values); });
}

void Bench::against_peak(double flops) {
  const double cycles = flops / (2.0 * multiprocessors * fp32_lanes_per_multiprocessor());
  report("time", "peak", simulated_ ? cycles : cycles * 1e3 / attribute(cudaDevAttrClockRate));  // the rate is in kHz
}

// A simulator times the run that is checked. Its L2 then holds what fits of the inputs, whatever ran before.
void Bench::measure(const char* name, const Step& run, const Step& check) {
  scratch_.clear();
  next_scratch_ = 0;
  evict_cache();
  Memory::restore_all();
  check_cuda(cudaDeviceSynchronize());
  report("begin", name);
  run();
  check_cuda(cudaDeviceSynchronize());
  report("end", name);
  try {
    check();
  } catch (const std::runtime_error& error) {
    return report("wrong", name, error.what());
  }
  report("right", name);
  if (!simulated_) report("time", name, median_microseconds(run));
}

// Evicting the cache also keeps the GPU busy while the launches are queued, so the host's time does not count.
float Bench::median_microseconds(const Step& run) {
  cudaEvent_t start, stop;
  check_cuda(cudaEventCreate(&start));
  check_cuda(cudaEventCreate(&stop));
  std::vector<float> milliseconds(kTimedRuns);
  for (float& time : milliseconds) {
    next_scratch_ = 0;
    evict_cache();
    check_cuda(cudaEventRecord(start));
    run();
    check_cuda(cudaEventRecord(stop));
    check_cuda(cudaEventSynchronize(stop));
    check_cuda(cudaEventElapsedTime(&time, start, stop));
  }
  std::ranges::sort(milliseconds);
  return 1e3f * milliseconds[kTimedRuns / 2];
}

void Bench::evict_cache() {
  if (!simulated_) return check_cuda(cudaMemsetAsync(filler_, 0, filler_bytes_));
  const std::vector<char> zeros(filler_bytes_);  // a simulated memset passes the cache by
  check_cuda(cudaMemcpy(filler_, zeros.data(), zeros.size(), cudaMemcpyHostToDevice));
}

void* Bench::allocate(int64_t bytes) {
  if (next_scratch_ == scratch_.size()) scratch_.emplace_back(bytes);
  const Array<char>& block = scratch_[next_scratch_++];
  FASTDET_CHECK(block.size() >= static_cast<size_t>(bytes), "a later run asks for more scratch memory than the first");
  return block.data();
}

std::vector<float> random_values(size_t count, unsigned seed, float low, float high) {
  std::mt19937 generator(seed);
  std::vector<float> values(count);
  for (float& value : values) value = low + (high - low) * ((generator() >> 8) * 0x1p-24f);
  return values;
}

bool add_case(const char* name, Gpu, std::function<void(Bench&)> body) { return cases().emplace(name, body).second; }

}  // namespace bench
}  // namespace fastdet

int main(int count, char** arguments) {
  using namespace fastdet::bench;
  try {
    FASTDET_CHECK(count > 1 && cases().contains(arguments[1]),
                  "the first argument must name one of this program's cases");
    flags = {arguments + 2, arguments + count};
    Bench bench(flags.contains("--small"), flags.contains("--simulated"));
    cases()[arguments[1]](bench);
  } catch (const std::exception& error) {
    report("error", error.what());
    return 1;
  }
  report("done");
}

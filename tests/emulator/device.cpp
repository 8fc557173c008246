// The emulator as a device: it takes CPU tensors, and poisons what an op allocates and a margin on either side.
#include "common/device.h"

#include <algorithm>

#include "common/binding.h"
#include "emulator.h"

namespace {

using fastdet::Tensor;

// Under AddressSanitizer, whose own margins catch stray loads too, ours would only hide them.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kMarginBytes = 0;
#else
constexpr int64_t kMarginBytes = 4096;
#endif

thread_local std::vector<Tensor> buffers;
std::atomic<int> multiprocessors = 4;

int64_t bytes_of(const Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

}  // namespace

bool emulator::margins_are_intact() {
  return kMarginBytes == 0 || std::all_of(buffers.begin(), buffers.end(), [](const Tensor& buffer) {
           const auto* begin = static_cast<const char*>(buffer.const_data_ptr());
           return is_poisoned(begin, kMarginBytes) &&
                  is_poisoned(begin + bytes_of(buffer) - kMarginBytes, kMarginBytes);
         });
}

namespace fastdet::device {

const char* dispatch_key() { return "CPU"; }

std::map<std::string, std::string> build_info() { return {{"architectures", "emulated"}}; }

void begin_call(Context& context, int) { context.multiprocessors = multiprocessors; }

void end_call() { buffers.clear(); }

AtenTensorOpaque* prepare(AtenTensorOpaque* handle) {
  const Tensor plain(handle);
  const int64_t margin = kMarginBytes / plain.element_size();
  const Sizes length{plain.numel() + 2 * margin};
  const Tensor& buffer = buffers.emplace_back(torch::stable::new_empty(plain, {length.data(), 1}));
  emulator::poison(buffer.data_ptr(), bytes_of(buffer));
  AtenTensorHandle inner = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(buffer.get(), plain.dim(), plain.sizes().data(),
                                                        plain.strides().data(), margin, &inner));
  return inner;
}

}  // namespace fastdet::device

#pragma GCC visibility push(default)
extern "C" {
int64_t emulator_launches() { return emulator::counters.launches; }
int64_t emulator_reads() { return emulator::counters.reads; }
int emulator_swap_multiprocessors(int count) { return multiprocessors.exchange(count); }
void emulator_divert(emulator::Diversion* diversion) { emulator::diversion = diversion; }
void emulator_reset(int seed) {
  emulator::counters.launches = emulator::counters.reads = 0;
  emulator::seed = seed;
}
}
#pragma GCC visibility pop

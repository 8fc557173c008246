#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "common/device.h"
#include "common/simd.h"

namespace fastdet::device {

const char* dispatch_key() { return "CPU"; }

std::map<std::string, std::string> build_info() {
  return {{"vector_bits", std::to_string(8 * simd::kBytes)}, {"compiler", __VERSION__}};
}

void begin_call(Context&, int) {}

void end_call() {}

// A large block comes fresh from the system, and faulting it in by 4 KB pages takes several times longer than
// writing it. So ask for huge pages. It is only advice: a refusal changes nothing.
AtenTensorOpaque* prepare(AtenTensorOpaque* tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  int64_t bytes = 0;
  aoti_torch_get_storage_size(tensor, &bytes);
  if (static_cast<uintptr_t>(bytes) >= 2 * kHugePage) {
    void* data = nullptr;
    aoti_torch_get_data_ptr(tensor, &data);
    const auto address = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace fastdet::device

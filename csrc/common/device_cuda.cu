#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "common/cuda.h"
#include "common/device.h"

namespace fastdet {
namespace {

// nvcc lists them as 610, 750, ...
std::string architectures() {
  std::string text;
  for (const int code : {__CUDA_ARCH_LIST__}) text += (text.empty() ? "sm_" : " sm_") + std::to_string(code / 10);
  return text;
}

std::string toolkit() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

std::string capability() {
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace

void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error again
  FASTDET_CHECK(error != cudaErrorNoKernelImageForDevice && error != cudaErrorUnsupportedPtxVersion,
                "fastdet has no code for this GPU: it was built for ", architectures(), ". Reinstall it with ",
                "TORCH_CUDA_ARCH_LIST=", capability(), " set; GPUs before 7.5 need nvcc 12. See docs/install.md.");
  FASTDET_CHECK(error != cudaErrorInsufficientDriver, "fastdet was built with CUDA ", toolkit(),
                ", which the NVIDIA driver is too old for. Update the driver, or reinstall fastdet with CUDA_HOME set ",
                "to an older toolkit. See docs/install.md.");
  fail("CUDA error in a fastdet op: ", cudaGetErrorString(error));
}

namespace device {

const char* dispatch_key() { return "CUDA"; }

std::map<std::string, std::string> build_info() { return {{"architectures", architectures()}, {"cuda", toolkit()}}; }

void begin_call(Context& context, int device_index) {
  // This module has a CUDA runtime of its own, and torch's guard may not have given this thread a context yet.
  check_cuda(cudaSetDevice(device_index));
  check_cuda(cudaDeviceGetAttribute(&context.multiprocessors, cudaDevAttrMultiProcessorCount, device_index));
  FASTDET_CHECK(aoti_torch_get_current_cuda_stream(device_index, &context.stream) == AOTI_TORCH_SUCCESS,
                "torch has no current stream for cuda:", device_index);
}

void end_call() {}

AtenTensorOpaque* prepare(AtenTensorOpaque* tensor) { return tensor; }

}  // namespace device
}  // namespace fastdet

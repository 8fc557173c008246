// The steps that plain C++ cannot express. tests/emulator has a header of this name that stands in for it.
#pragma once

#include <cuda_runtime.h>

#include "common/context.h"

namespace fastdet {

void check_cuda(cudaError_t error);

// Stands for `kernel<<<grid, block, shared_bytes, stream>>>(args...)`. The grid must not be empty.
template <class... Params, class... Args>
void launch(Context& context, void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
            const Args&... args) {
  kernel<<<grid, block, shared_bytes, static_cast<cudaStream_t>(context.stream)>>>(args...);
  check_cuda(cudaGetLastError());
}

// Sets every byte of device memory to `value`, in stream order. It counts as a launch.
inline void fill_bytes(Context& context, void* memory, int value, size_t bytes) {
  check_cuda(cudaMemsetAsync(memory, value, bytes, static_cast<cudaStream_t>(context.stream)));
}

// Waits for the stream and reads one value, so static ops must not call it.
template <class T>
T read_back(Context& context, const T* memory) {
  T value;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  check_cuda(cudaMemcpyAsync(&value, memory, sizeof(T), cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
  return value;
}

// The block's `shared_bytes` of shared memory, uninitialised and 16-byte aligned, seen as a `Shared`.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(16) unsigned char block_memory[];
  return *reinterpret_cast<Shared*>(block_memory);
}

}  // namespace fastdet

// All that a kernel's launching code sees of torch: scratch memory and the stream.
#pragma once

#include <cstdint>

namespace fastdet {

class Context {
 public:
  // Uninitialised memory on the op's device, 64-byte aligned, that lives until the op returns.
  // Call it from the op's own thread, not inside `parallel_for`.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  void* stream = nullptr;   // CUDA only: torch's current stream
  int multiprocessors = 0;  // CUDA only

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

}  // namespace fastdet

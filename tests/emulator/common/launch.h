// Stands in for csrc/common/launch.h, so that the host compiler builds the real cuda.cu files.
#pragma once

#include <tuple>

#include "common/context.h"
#include "emulator.h"
#include "intrinsics.h"

namespace fastdet {

template <class... Params, class... Args>
void launch(Context&, void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, const Args&... args) {
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel's parameters are limited to 4 KB");
  static_assert((std::is_trivially_copyable_v<Params> && ...), "a kernel's parameters are copied to the device");
  if (emulator::Diversion* divert = emulator::diversion) {
    return divert(reinterpret_cast<const void*>(kernel), int64_t{grid.x} * grid.y * grid.z,
                  block.x * block.y * block.z);
  }
  const std::tuple<Params...> params(args...);
  emulator::run_grid(grid, block, shared_bytes, [&] { std::apply(kernel, params); });
}

inline void fill_bytes(Context&, void* memory, int value, size_t bytes) {
  emulator::run_grid(1, 1, 0, [&] { std::memset(memory, value, bytes); });
}

template <class T>
T read_back(Context&, const T* memory) {
  ++emulator::counters.reads;
  return emulator::diversion ? T{} : *memory;
}

template <class Shared>
Shared& shared_memory() {
  return *static_cast<Shared*>(emulator::shared_memory());
}

}  // namespace fastdet

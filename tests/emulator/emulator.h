// Runs a CUDA grid on the CPU. Each CUDA thread is a fiber that runs until it must wait for others. Blocks, and the
// threads that are ready, are picked in a seeded random order, so a missing barrier shows as a wrong result.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// One grid runs at a time, and these describe its running thread.
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Counters {
  std::atomic<int64_t> launches, reads;
};
inline Counters counters;
inline std::atomic<uint64_t> seed;

// While there is one, it is told of each kernel's launch, and the kernel does not run.
using Diversion = void(const void* kernel, int64_t blocks, int threads);
inline std::atomic<Diversion*> diversion;

// Throws if the launch or the kernel does what a GPU would refuse or get wrong.
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// For the running thread:
void* shared_memory();
int lane();
int block_barrier(int line, bool vote);                                 // returns how many threads voted true
const uint64_t* warp_exchange(int line, unsigned mask, uint64_t word);  // returns every lane's word
[[noreturn]] void fault(const char* what);

// Fills memory with a pattern that is NaN in every float type, and huge in every integer type.
void poison(void* memory, size_t bytes);
bool is_poisoned(const void* memory, size_t bytes);

// Whether the margins round this call's outputs and scratch memory are untouched.
bool margins_are_intact();

}  // namespace emulator

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "common/check.h"
#include "emulator.h"
#include "fiber.h"

namespace emulator {
namespace {

// The limits that hold on every supported GPU.
constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;

// Threads that wait for each other at one line of the source.
struct Meeting {
  int waiting = 0;
  int line = 0;
};

struct Warp {
  Meeting meeting;
  uint64_t offered[32], exchanged[32];
};

struct Block {
  const std::function<void()>* kernel;
  int size, finished, running;
  std::vector<int> ready;
  Meeting barrier;
  int votes, counted_votes;
  Warp warps[kMaxThreads / 32];
  const char* fault;
};

std::mutex one_grid_at_a_time;
std::minstd_rand generator;
Block block;
Fiber host, fibers[kMaxThreads];
dim3 thread_indices[kMaxThreads];
alignas(16) char shared[2 * kMaxSharedBytes];  // all that lies past the requested size is a margin

// Hands over to a random ready thread, or to the host when there is none.
void yield(Fiber& from) {
  if (block.ready.empty()) return from.switch_to(host);
  std::swap(block.ready[uint64_t{generator()} * block.ready.size() >> 31], block.ready.back());
  block.running = block.ready.back();
  block.ready.pop_back();
  threadIdx = thread_indices[block.running];
  if (&fibers[block.running] != &from) from.switch_to(fibers[block.running]);
}

void thread_main() {
  Fiber::arrived();
  (*block.kernel)();
  ++block.finished;
  yield(fibers[block.running]);
}

// Returns true to the last of threads [first, first + count) to arrive, having made them all ready.
bool join(Meeting& meeting, int line, int first, int count, const char* divergence) {
  if (meeting.waiting > 0 && meeting.line != line) fault(divergence);
  meeting.line = line;
  if (++meeting.waiting < count) return false;
  meeting.waiting = 0;
  for (int thread = first; thread < first + count; ++thread) block.ready.push_back(thread);
  return true;
}

void run_block(size_t shared_bytes) {
  constexpr size_t kMargin = 4096;
  poison(shared, shared_bytes + kMargin);
  block.finished = block.votes = 0;
  block.fault = nullptr;
  block.barrier = {};
  for (Warp& warp : block.warps) warp.meeting = {};
  block.ready.resize(block.size);
  std::iota(block.ready.begin(), block.ready.end(), 0);
  for (int thread = 0; thread < block.size; ++thread) fibers[thread].start(thread_main);
  yield(host);

  FASTDET_CHECK(!block.fault, "emulator: ", block.fault, " in block ", blockIdx.x, ", thread ", block.running);
  for (const Warp& warp : block.warps) {
    FASTDET_CHECK(!warp.meeting.waiting, "emulator: incomplete warp at line ", warp.meeting.line);
  }
  FASTDET_CHECK(block.finished == block.size, "emulator: divergent barrier at line ", block.barrier.line);
  FASTDET_CHECK(is_poisoned(shared + shared_bytes, kMargin), "emulator: out-of-bounds store to shared memory");
}

char poison_byte(const char* address) { return reinterpret_cast<uintptr_t>(address) % 2 ? '\x7f' : '\xfa'; }

}  // namespace

void run_grid(dim3 grid, dim3 threads, size_t shared_bytes, const std::function<void()>& kernel) {
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z, size = uint64_t{threads.x} * threads.y * threads.z;
  FASTDET_CHECK(blocks > 0 && size > 0, "emulator: empty grid or block");
  FASTDET_CHECK(grid.x <= 0x7fffffff && grid.y <= 65535 && grid.z <= 65535, "emulator: grid over the limit");
  FASTDET_CHECK(size <= kMaxThreads && threads.z <= 64, "emulator: block over the limit");
  FASTDET_CHECK(shared_bytes <= kMaxSharedBytes, "emulator: shared memory over the limit");

  const std::lock_guard lock(one_grid_at_a_time);
  ++counters.launches;
  generator.seed(std::mt19937(seed++)());
  gridDim = grid;
  blockDim = threads;
  block.kernel = &kernel;
  block.size = size;
  for (unsigned i = 0; i < size; ++i) {
    thread_indices[i] = dim3(i % threads.x, i / threads.x % threads.y, i / threads.x / threads.y);
  }
  std::vector<uint64_t> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (const uint64_t i : order) {
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    run_block(shared_bytes);
  }
  FASTDET_CHECK(margins_are_intact(), "emulator: out-of-bounds store to global memory");
}

void* shared_memory() { return shared; }

int lane() { return block.running % 32; }

int block_barrier(int line, bool vote) {
  block.votes += vote;
  if (join(block.barrier, line, 0, block.size, "divergent barrier"))
    block.counted_votes = std::exchange(block.votes, 0);
  yield(fibers[block.running]);
  return block.counted_votes;
}

const uint64_t* warp_exchange(int line, unsigned mask, uint64_t word) {
  if (mask != 0xffffffffu) fault("incomplete warp mask");
  Warp& warp = block.warps[block.running / 32];
  warp.offered[lane()] = word;
  if (join(warp.meeting, line, block.running - lane(), 32, "divergent warp")) {
    std::memcpy(warp.exchanged, warp.offered, sizeof(warp.offered));
  }
  yield(fibers[block.running]);
  return warp.exchanged;
}

void fault(const char* what) {
  block.fault = what;
  fibers[block.running].switch_to(host);
  __builtin_unreachable();
}

void poison(void* memory, size_t bytes) {
  char* const begin = static_cast<char*>(memory);
  for (char* byte = begin; byte != begin + bytes; ++byte) *byte = poison_byte(byte);
}

bool is_poisoned(const void* memory, size_t bytes) {
  const char* const begin = static_cast<const char*>(memory);
  return begin[0] == poison_byte(begin) && begin[1] == poison_byte(begin + 1) &&
         std::memcmp(begin, begin + 2, bytes - 2) == 0;
}

}  // namespace emulator

#ifndef __SANITIZE_ADDRESS__
// Kernels are compiled with -fsanitize=alignment, which calls this. No sanitizer library is linked.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { emulator::fault("misaligned access"); }
#endif

// What an op's cpu.cpp is written with: torch's thread pool, and vectors.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "common/context.h"
#include "common/simd.h"

namespace fastdet {

inline int thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return static_cast<int>(count);
}

// Calls `body(begin, end)` on equal ranges of [0, count), one for each thread. A count up to `grain` runs on one
// thread.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  if (count <= grain) return body(int64_t{0}, count);
  // torch's C interface would drop an exception's message, so it is carried round it.
  struct Job {
    const Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } job{body};
  const auto run_range = [](int64_t begin, int64_t end, void* opaque) {
    Job& job = *static_cast<Job*>(opaque);
    try {
      job.body(begin, end);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  };
  FASTDET_CHECK(torch_parallel_for(0, count, grain, run_range, &job) == AOTI_TORCH_SUCCESS,
                "torch's thread pool failed");
  if (job.error) std::rethrow_exception(job.error);
}

// Calls `body(task, worker)` for each task in [0, count), handing tasks to whichever thread is free. No two threads
// share a `worker`, which is below `workers`, so it can index scratch memory.
template <class Body>
void parallel_tasks(int64_t count, int workers, const Body& body) {
  std::atomic<int64_t> next{0};
  parallel_for(std::min<int64_t>(count, workers), 1, [&](int64_t worker, int64_t) {
    for (int64_t task = next++; task < count; task = next++) body(task, static_cast<int>(worker));
  });
}

}  // namespace fastdet

// Non-temporal stores for the CPU. They write whole cache lines straight to memory, so a large output is not read
// first, and does not push a kernel's inputs out of the cache.
#pragma once

#include <algorithm>

#include "common/simd.h"

namespace fastdet {

// As `std::memcpy`. Call `finish_streaming` before another thread may read the target.
inline void copy_streaming(void* target, const void* source, size_t bytes) {
  auto* to = static_cast<char*>(target);
  const auto* from = static_cast<const char*>(source);
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (const size_t end = done + (bytes - done) / kLine * kLine; done < end;) {
#if defined(__AVX512F__)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + done), _mm512_loadu_si512(from + done));
    done += 64;
#else
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from + done)));
    done += 16;
#endif
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace fastdet

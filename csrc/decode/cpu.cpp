// A box at a time: the deltas of neighbouring boxes lie a row of logits apart, which leaves vectors nothing to load.
#include "common/cpu.h"

#include "decode/decode.h"

namespace fastdet::decoding {

void run(const Params& params, Context&) {
  constexpr int kRowsPerThread = 4096;
  dispatch_floating(params.dtype, [&]<class T>(T) {
    parallel_for(params.images * params.count, kRowsPerThread, [&](int64_t begin, int64_t end) {
      const Params own = params;  // which no store can change, so it stays in registers
      int64_t image = begin / own.count, row = begin % own.count;
      for (int64_t left = end - begin; left > 0; --left) {
        decode_row<T>(own, image, row);
        if (++row == own.count) row = 0, ++image;
      }
    });
  });
}

}  // namespace fastdet::decoding

// A stage's forward on the GPU. A block owns a tile of pixels and three jobs (product_cuda.h), and a thread keeps a
// small tile of the product in registers. Each step loads 16 channels, applies the BN-ReLUs on the way to shared
// memory, and multiplies. Where the blocks are too few to fill the GPU, as for one image, they divide the channels
// (split-K), and a second kernel adds the splits in order. There are no atomics, so the result repeats exactly on a
// given GPU.
#include <algorithm>

#include "dilated_chain/product_cuda.h"

namespace fastdet::dilated_chain {
namespace {

constexpr int kSumThreads = 256;

// Turing's shared memory holds one block, so there is no need to leave registers for a second.
#if __CUDA_ARCH__ == 750
constexpr int kMaxBlocks = 1;
#else
constexpr int kMaxBlocks = 2;
#endif

// The first split goes to the output, and the others here.
template <class M>
struct Splits {
  int count, channels;  // the number of splits, and the channels of each
  int64_t size, stride;
  M* later;
};

// Where a step keeps channel `i` of a quad. A warp that transposes quads so stores to every bank once.
__device__ __forceinline__ int line_of(int quad, int i) { return 2 * quad + i % 2 + i / 2 * 8; }

template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kProductThreads, std::min(kProductBlocks<T>, kMaxBlocks))
    forward_kernel(const Forward p, const Splits<M> splits) {
  // A reader has a quad of channels of a few pixels, which it stores side by side. In NCHW they are a warp apart.
  constexpr int kPixels = kProductRows<M> / kWarpSize, kApart = ChannelsLast ? 1 : kWarpSize;
  auto& shared = shared_memory<JobOperands<M, kProductDepth>[kJobs]>();
  const Stage& stage = p.stage;
  const Map& map = stage.input;
  const Job job(stage);
  const Span span = map.span(blockIdx.x, kProductRows<M>);
  const int first = blockIdx.z * splits.channels, channels = min(splits.channels, map.channels - first);

  const unsigned thread = threadIdx.x;
  const int group = ChannelsLast ? thread / 4 : thread % kWarpSize,
            quad = ChannelsLast ? thread % 4 : thread / kWarpSize;
  const int pixel = ChannelsLast ? kPixels * group : group, lines = ceil_div(span.count - pixel, kApart);
  const int output = job.thread / 4 * 3, weight_quad = thread % 4;
  const Rows rows = weight_rows(stage, job.head);
  const T* input =
      static_cast<const T*>(map.data) + span.offset + offset_in<ChannelsLast>(map, pixel, first + 4 * quad);
  const M* weights = weights_of<M>(stage, job.head) + ((job.first + output) * rows.stride + first + 4 * weight_quad);
  const int norm_row = min(job.thread / kProductDepth, static_cast<int>(kShift)),
            norm_channel = job.thread % kProductDepth;
  const M* norm = norm_of<M>(stage, job.head) + (norm_row * stage.state.normed + first + norm_channel);
  auto& own = shared[job.index];

  // The input is on its way during the product. The weights, which L2 has, only during the BN-ReLUs: that saves
  // registers.
  Product<M> product;
  Patch<T, kPixels> x{};
  for (int left = channels;; left -= kProductDepth) {
    const M entry = norm_channel < left ? *norm : 0;
    if (left > 0 && thread < kInputReaders)
      x.fetch(input, pixels_of<ChannelsLast>(map, kApart), lines, left - 4 * quad);
    if (left < channels && job.outputs > 0) product.add(own);
    if (left <= 0) break;

    own.norm.keep(norm_row * kProductDepth + norm_channel, entry);  // spare threads repeat the last row
    Patch<M, 3> w;
    w.fetch(weights, rows, job.outputs - output, left - 4 * weight_quad);
    input += offset_in<ChannelsLast>(map, 0, kProductDepth), weights += kProductDepth, norm += kProductDepth;
    __syncthreads();
    if (thread < kInputReaders) {
      for_each<kJobs, 1>([&](int j, int) {
        const Patch<M, kPixels> active = shared[j].norm[quad].activate(x);
        for_each<4, 1>([&](int i, int) {
          Pack<M, kPixels> column;
          for_each<kPixels, 1>([&](int r, int) { column[r] = active(r, i); });
          store_pack(reinterpret_cast<M*>(shared[j].left[line_of(quad, i)]) + kPixels * group, column);
        });
      });
    }
    for_each<3, 4>([&](int line, int i) {
      reinterpret_cast<M*>(own.right[line_of(weight_quad, i)])[output + line] = w.at[line][i];
    });
    __syncthreads();
  }

  M* target = blockIdx.z == 0 ? static_cast<M*>(p.output) : splits.later + (blockIdx.z - 1) * splits.stride;
  target += (int64_t{job.head} * map.pixels() + span.first) * stage.outputs + job.first;
  for_each<2, 3>([&](int n, int q) {
    const int row = ChannelsLast ? product.row(n * kPixels) : product.row(n * kPixels) / kPixels;
    const int rows = ceil_div(span.count - row, kApart), count = job.outputs - product.column(q);
    M* at = target + (row * stage.outputs + product.column(q));
    Patch<M, kPixels> total{};
    if (p.add && blockIdx.z == 0) total.fetch(at, output_rows(stage, kApart), rows, count);
    for_each<kPixels, 4>([&](int r, int i) { total.at[r][i] += product.sums[n * kPixels + r][q][i]; });
    total.put(at, output_rows(stage, kApart), rows, count);
  });
}

template <class M>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(M* output, const Splits<M> splits, bool aligned) {
  const int64_t index = (int64_t{blockIdx.x} * kSumThreads + threadIdx.x) * 4;
  if (index >= splits.size) return;
  const int count = min(splits.size - index, int64_t{4});
  Patch<M, 1> total;
  total.fetch(output + index, Rows{0, aligned}, 1, count);
  const M* part = splits.later + index;
#pragma unroll 4
  for (int split = 1; split < splits.count; ++split, part += splits.stride) {
    const Quad<M> values = load_pack<4>(part);
    for_each<4, 1>([&](int i, int) { total.at[0][i] += values[i]; });
  }
  total.put(output + index, Rows{0, aligned}, 1, count);
}

template <class T, bool ChannelsLast>
void forward(const Forward& p, Context& context) {
  using M = Math<T>;
  const Stage& stage = p.stage;
  const int spans = stage.input.spans(kProductRows<M>), jobs = ceil_div(jobs_of(stage), kJobs);
  const int steps = ceil_div(stage.input.channels, kProductDepth);
  // One wave of blocks, of at least 4 steps each. With 16 steps, the sum takes 11% of the simulated cycles.
  const int fitting = kProductBlocks<T> * context.multiprocessors / (int64_t{spans} * jobs);
  const int each = ceil_div(steps, std::max(1, std::min(fitting, steps / 4)));
  const int64_t size = int64_t{stage.heads} * stage.input.pixels() * stage.outputs;
  Splits<M> splits{ceil_div(steps, each), each * kProductDepth, size, round_up(size, 4), nullptr};
  if (splits.count > 1) splits.later = context.scratch<M>((splits.count - 1) * splits.stride);
  launch(context, forward_kernel<T, ChannelsLast>, dim3(spans, jobs, splits.count), kProductThreads,
         sizeof(JobOperands<M, kProductDepth>[kJobs]), p, splits);
  if (splits.count == 1) return;
  launch(context, sum_kernel<M>, blocks_for(size, 4 * kSumThreads), kSumThreads, 0, static_cast<M*>(p.output), splits,
         is_aligned(p.output));
}

}  // namespace

void run(const Forward& p, Context& context) {
  dispatch_map(p.stage.input, [&](auto zero, auto channels_last) {
    forward<decltype(zero), decltype(channels_last)::value>(p, context);
  });
}

}  // namespace fastdet::dilated_chain

// NMS of one list of boxes on the GPU. Hard NMS uses the whole GPU, through strips.h. Soft-NMS is one launch of one
// block, whose threads rank the boxes and then run soft.h. Those files describe the phases, and why each is
// deterministic. The CPU waits once, to read how many boxes were kept.
#include "nms/soft.h"
#include "nms/strips.h"

namespace fastdet::suppression {
namespace {

constexpr int kListStrip = strips::kMaxChunks * strips::kChunk;  // its pairs take 2 MB

template <class T, class S>
struct List {
  const Box<T>* boxes;
  const S* scores;
  const int64_t* labels;
  Rule<T, S> rule;

  __device__ Rows<T, S> rows(int = 0) const { return {boxes, scores, labels, 1, 1}; }
  __device__ bool admits(const Box<T>& box, S score) const { return rule.admits(box, score); }
};

struct KeptIndices {
  int64_t* indices;

  __device__ void start(int) const {}
  template <class R>
  __device__ void keep(int, int number, R rank) const {
    indices[number] = index_of(rank);
  }
  __device__ void finish(int, int, int&) const {}
};

// `ranks` must hold the count rounded up to a multiple of the block size.
template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads, 1)
    soft_list_kernel(ListParams params, List<T, S> list, OverlapFilter<T> filter, Rank<S>* ranks, int* kept_count) {
  const int places = round_up(params.count, kSelectThreads);
  for (int place = threadIdx.x; place < places; place += kSelectThreads) {
    const int row = soft::spread_row(place);
    const bool takes_part = row < params.count && list.admits(Box<T>(list.boxes[row]), list.scores[row]);
    ranks[place] = takes_part ? make_rank(list.scores[row], row) : 0;
  }
  const auto emit = [&](int number, Rank<S> rank) {
    params.keep[number] = index_of(rank);
    static_cast<S*>(params.kept_scores)[number] = score_of<S>(rank);
  };
  soft::RemainingBoxes<T, S, 2> remaining(list.rows(), ranks, places, 1);
  const int kept =
      soft::suppress(remaining, params.limit, list.rule, filter, emit, shared_memory<soft::Shared<T, S>>());
  if (threadIdx.x == 0) *kept_count = kept;
}

template <class T, class S>
const int* suppress_list(const ListParams& params, const Rule<T, S>& rule, Context& context) {
  const List<T, S> list{static_cast<const Box<T>*>(params.boxes), static_cast<const S*>(params.scores), params.labels,
                        rule};
  if (rule.method == Method::kHard) {
    const strips::Shape shape{.lists = 1,
                              .rows = params.count,
                              .best = params.count,
                              .strip = kListStrip,
                              .has_labels = params.labels != nullptr};
    return strips::suppress(list, KeptIndices{params.keep}, shape, rule, context);
  }
  int* kept = context.scratch<int>(1);
  launch(context, soft_list_kernel<T, S>, 1, kSelectThreads, sizeof(soft::Shared<T, S>), params, list,
         OverlapFilter<T>(rule), context.scratch<Rank<S>>(round_up(params.count, kSelectThreads)), kept);
  return kept;
}

}  // namespace

const int* enqueue(const ListParams& params, Context& context) {
  const int* kept = nullptr;
  dispatch_rule(params.settings, [&](const auto& rule) { kept = suppress_list(params, rule, context); });
  return kept;
}

int64_t run(const ListParams& params, Context& context) { return read_back(context, enqueue(params, context)); }

}  // namespace fastdet::suppression

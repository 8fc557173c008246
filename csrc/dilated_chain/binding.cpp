// The order of the chain's stages. fastdet/ops/dilated_chain/op.py calls these steps and adds the last, plain GEMM.
#include "common/binding.h"

#include <algorithm>
#include <cmath>

#include "dilated_chain/dilated_chain.h"

namespace fastdet::dilated_chain {
namespace {

// Within these, an index among the parameters fits 32 bits, as the Triton kernel needs.
constexpr int64_t kMaxChannels = 1 << 16;
constexpr int64_t kMaxWidth = 1 << 10;   // of growth and bottleneck
constexpr int64_t kMaxPixels = 1 << 30;  // in a batch, so that a pixel's index plus a dilation fits an int

// A checked call, and the stages that it consists of.
class Chain {
 public:
  Chain(const Tensor& input, const Tensor& parameters, int64_t growth, int64_t bottleneck, Sizes dilations,
        const Sizes& training, const std::vector<double>& eps)
      : call("dilated_conv_chain", input),
        growth(growth),
        bottleneck(bottleneck),
        layers(dilations.size()),
        dilations_(std::move(dilations)) {
    read_input(input);
    call.require(layers >= 1 && layers <= kMaxLayers, "there must be 1 to ", kMaxLayers, " layers, got ", layers);
    call.require(growth >= 1 && growth <= kMaxWidth && bottleneck >= 1 && bottleneck <= kMaxWidth,
                 "growth and bottleneck must be 1 to ", kMaxWidth, ", got ", growth, " and ", bottleneck);
    for (const int64_t dilation : dilations_) call.require(dilation >= 1, "dilation must be positive, got ", dilation);
    number_norms(training, eps);
    parameter_count = 2 * state.normed;
    for (int64_t layer = 0; layer < layers; ++layer) {
      weights_[layer] = parameter_count;
      parameter_count += (norms[2 * layer].channels + kTaps * growth) * bottleneck;
    }
    state.parameters = read("parameters", parameters, {parameter_count});
  }

  void* read(const char* name, const Tensor& tensor, const Sizes& shape) {
    call.require_shape(name, tensor, shape);
    call.require_dtype(name, tensor, state.math);
    return call.dense(tensor, state.math).data_ptr();
  }

  void* update(const char* name, const Tensor& tensor, const Sizes& shape) {
    return update(name, tensor, shape, state.math, Layout::kContiguous);
  }

  void* update(const char* name, const Tensor& tensor, const Sizes& shape, Dtype dtype, Layout order) {
    call.require_shape(name, tensor, shape);
    call.require_dtype(name, tensor, dtype);
    call.require(is_dense(tensor, order) && is_aligned(tensor.data_ptr()), name, " must be dense and aligned");
    return tensor.data_ptr();
  }

  Sizes table_shape() const { return {kRows, state.normed}; }
  Sizes hidden_shape() const { return {layers, pixels, bottleneck}; }
  Sizes grown_shape() const { return {pixels, layers * growth}; }

  void* scratch(int64_t count) { return call.scratch<char>(count * element_bytes()); }
  void* hidden_of(int layer, void* hidden) const { return advance(hidden, layer * pixels * bottleneck); }

  Stage wide_stage() const {
    Stage stage{state, input_, static_cast<int>(bottleneck), static_cast<int>(layers), {}};
    for (int layer = 0; layer < layers; ++layer) stage.head[layer] = bottleneck_head(layer, 0, input_.channels);
    return stage;
  }

  Stage narrow_stage(int layer, void* grown) const {
    const Map map = rows(grown, layer * growth, layers * growth);
    return {state, map, static_cast<int>(bottleneck), 1, {bottleneck_head(layer, input_.channels, map.channels)}};
  }

  Stage dilated_stage(int layer, void* hidden) const {
    const Head head{norms[2 * layer + 1], weights_[layer] + norms[2 * layer].channels * bottleneck, bottleneck};
    return {state, rows(hidden_of(layer, hidden), bottleneck, bottleneck), static_cast<int>(kTaps * growth), 1, {head}};
  }

  Taps taps_of(int layer, void* taps, void* grown) const {
    // Any dilation past the map's size reaches only padding.
    const int dilation = std::min<int64_t>(dilations_[layer], std::max(height_, width_));
    return {state.math,     input_.pixels(),          height_, width_,
            dilation,       static_cast<int>(growth), taps,    advance(grown, layer * growth),
            layers * growth};
  }

  Map rows(void* data, int64_t channels, int64_t stride) const {
    return {data, state.math, 1, static_cast<int>(pixels), static_cast<int>(channels), stride, 1};
  }

  // At least one column of ones, and rows of whole 16-byte packs in any dtype.
  Map padded_map(const Tensor& padded) {
    const int64_t columns = round_up(layers * growth + 1, 8);
    call.require_floating("padded", padded);
    const Dtype dtype = padded.scalar_type();
    call.require(math_dtype(dtype) == state.math, "padded must be float64 exactly when input is");
    Map map = rows(update("padded", padded, {pixels, columns}, dtype, Layout::kContiguous), columns, columns);
    map.dtype = dtype;
    return map;
  }

  void measure(const Stage& stage) {
    if (stage.uses_batch()) run(FoldBatch{stage}, call);
  }

  Call call;
  const int64_t growth, bottleneck, layers;
  int64_t pixels, parameter_count;
  State state{};
  Norm norms[2 * kMaxLayers]{};

 private:
  void read_input(const Tensor& input) {
    call.require_shape("input", input, {kAny, kAny, kAny, kAny});
    call.require_floating("input", input);
    call.require(input.numel() > 0, "input must not be empty in this step, got ", shape_of(input));
    const int64_t images = input.size(0), channels = input.size(1), plane = input.size(2) * input.size(3);
    pixels = images * plane;
    call.require(channels <= kMaxChannels && pixels <= kMaxPixels, "input may have up to ", kMaxChannels,
                 " channels and ", kMaxPixels, " pixels in a batch, got ", shape_of(input));
    height_ = input.size(2), width_ = input.size(3);
    state.math = math_dtype(input.scalar_type());
    const Tensor dense = call.dense(input, input.scalar_type(), layout_of(input));
    input_ = rows(dense.data_ptr(), channels, channels);
    input_.dtype = input.scalar_type();
    if (is_dense(dense, Layout::kChannelsLast)) return;
    input_.runs = images, input_.plane = plane, input_.pixel_stride = 1, input_.channel_stride = plane;
  }

  void number_norms(const Sizes& training, const std::vector<double>& eps) {
    const size_t count = 2 * layers;
    call.require(training.size() == count && eps.size() == count, "training and eps must have two entries per layer");
    for (size_t n = 0; n < count; ++n) {
      call.require(std::isfinite(eps[n]) && eps[n] >= 0, "eps must be finite and not negative, got ", eps[n]);
      call.require(!training[n] || pixels > 1, "batch statistics need more than one value per channel of input");
      const int channels = n % 2 ? bottleneck : input_.channels + n / 2 * growth;
      norms[n] = {state.normed, channels, eps[n], training[n] != 0};
      state.normed += channels;
    }
  }

  // The part of a layer's first norm and 1×1 weight that meets `count` of its input channels.
  Head bottleneck_head(int layer, int first, int count) const {
    const Norm& whole = norms[2 * layer];
    return {{whole.first + first, count, whole.eps, whole.batch}, weights_[layer] + first, whole.channels};
  }

  int64_t element_bytes() const { return state.math == Dtype::Double ? sizeof(double) : sizeof(float); }
  void* advance(void* data, int64_t count) const { return static_cast<char*>(data) + count * element_bytes(); }

  Sizes dilations_;
  Map input_;
  int height_, width_;
  int64_t weights_[kMaxLayers];
};

// The table, complete except for batch statistics of the channels that are yet to be computed.
Tensor _chain_fold(Tensor input, Tensor parameters, Tensor running, int64_t growth, int64_t bottleneck, Sizes dilations,
                   Sizes training, std::vector<double> eps) {
  Chain chain(input, parameters, growth, bottleneck, dilations, training, eps);
  const void* statistics = chain.read("running", running, {2 * chain.state.normed});
  Tensor table = chain.call.empty(chain.table_shape(), chain.state.math);
  chain.state.table = table.data_ptr();
  FoldRunning fold{chain.state, statistics, static_cast<int>(2 * chain.layers), {}};
  std::copy_n(chain.norms, fold.norms, fold.norm);
  run(fold, chain.call);
  chain.measure(chain.wide_stage());
  return table;
}

// The input's contribution to every bottleneck, which the op's name calls its shares. The Triton kernel can take this
// step's place.
Tensor _chain_shares(Tensor input, Tensor parameters, Tensor table, int64_t growth, int64_t bottleneck, Sizes dilations,
                     Sizes training, std::vector<double> eps) {
  Chain chain(input, parameters, growth, bottleneck, dilations, training, eps);
  chain.state.table = chain.read("table", table, chain.table_shape());
  Tensor hidden = chain.call.empty(chain.hidden_shape(), chain.state.math);
  run(Forward{chain.wide_stage(), hidden.data_ptr(), false}, chain.call);
  return hidden;
}

// Completes `hidden` and `table` layer by layer, and returns the new channels. `padded` gets them too, followed by
// ones, for the last convolution's GEMM to add its bias with.
Tensor _chain_grow(Tensor input, Tensor parameters, Tensor table, Tensor hidden, Tensor padded, int64_t growth,
                   int64_t bottleneck, Sizes dilations, Sizes training, std::vector<double> eps) {
  Chain chain(input, parameters, growth, bottleneck, dilations, training, eps);
  chain.state.table = chain.update("table", table, chain.table_shape());
  void* bottlenecks = chain.update("hidden", hidden, chain.hidden_shape());
  const Map copy = chain.padded_map(padded);
  Tensor grown = chain.call.empty(chain.grown_shape(), chain.state.math);
  void* taps = chain.scratch(chain.pixels * kTaps * growth);
  for (int layer = 0; layer < chain.layers; ++layer) {
    Grow grow{chain.dilated_stage(layer, bottlenecks), chain.taps_of(layer, taps, grown.data_ptr()), {}, {}, {}};
    chain.measure(grow.dilated);
    if (layer + 1 == chain.layers) {
      grow.grown = chain.rows(grown.data_ptr(), chain.layers * growth, chain.layers * growth), grow.padded = copy;
      run(grow, chain.call);
      break;
    }
    const Forward next{chain.narrow_stage(layer + 1, grown.data_ptr()), chain.hidden_of(layer + 1, bottlenecks), true};
    const bool waits = next.stage.uses_batch();  // for every pixel's new channels
    if (!waits) grow.next = next;
    run(grow, chain.call);
    chain.measure(next.stage);
    if (waits) run(next, chain.call);
  }
  return grown;
}

// `grad_grown` arrives with the last convolution's part, and the layers' part is added to it. Returns the gradient of
// `hidden`, and writes all of `grad_parameters` that does not meet the input's channels.
Tensor _chain_grow_backward(Tensor input, Tensor parameters, Tensor table, Tensor hidden, Tensor grown,
                            Tensor grad_grown, Tensor grad_parameters, int64_t growth, int64_t bottleneck,
                            Sizes dilations, Sizes training, std::vector<double> eps) {
  Chain chain(input, parameters, growth, bottleneck, dilations, training, eps);
  chain.state.table = chain.read("table", table, chain.table_shape());
  void* bottlenecks = chain.read("hidden", hidden, chain.hidden_shape());
  void* channels = chain.read("grown", grown, chain.grown_shape());
  void* to_grown = chain.update("grad_grown", grad_grown, chain.grown_shape());
  void* to_parameters = chain.update("grad_parameters", grad_parameters, {chain.parameter_count});
  void* to_taps = chain.scratch(chain.pixels * kTaps * growth);
  Tensor grad_hidden = chain.call.empty(chain.hidden_shape(), chain.state.math);
  for (int layer = chain.layers - 1; layer >= 0; --layer) {
    void* to_layer = chain.hidden_of(layer, grad_hidden.data_ptr());
    run(TapsBackward{chain.taps_of(layer, to_taps, to_grown)}, chain.call);
    run(Backward{chain.dilated_stage(layer, bottlenecks), to_taps, to_layer, false, to_parameters}, chain.call);
    if (layer > 0)
      run(Backward{chain.narrow_stage(layer, channels), to_layer, to_grown, true, to_parameters}, chain.call);
  }
  return grad_hidden;
}

// Adds the layers' part to `grad_input`, and writes the rest of `grad_parameters`. The Triton kernels can take this
// step's place.
void _chain_shares_backward(Tensor input, Tensor parameters, Tensor table, Tensor grad_hidden, Tensor grad_input,
                            Tensor grad_parameters, int64_t growth, int64_t bottleneck, Sizes dilations, Sizes training,
                            std::vector<double> eps) {
  Chain chain(input, parameters, growth, bottleneck, dilations, training, eps);
  chain.state.table = chain.read("table", table, chain.table_shape());
  void* to_hidden = chain.read("grad_hidden", grad_hidden, chain.hidden_shape());
  void* to_input = chain.update("grad_input", grad_input, sizes_of(input), input.scalar_type(), layout_of(input));
  void* to_parameters = chain.update("grad_parameters", grad_parameters, {chain.parameter_count});
  run(Backward{chain.wide_stage(), to_hidden, to_input, true, to_parameters}, chain.call);
}

FASTDET_OP(_chain_fold);
FASTDET_OP(_chain_shares);
FASTDET_OP(_chain_grow);
FASTDET_OP(_chain_grow_backward);
FASTDET_OP(_chain_shares_backward);

}  // namespace
}  // namespace fastdet::dilated_chain

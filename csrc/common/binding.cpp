#include "common/binding.h"

#include <algorithm>

#include "common/device.h"

namespace fastdet {
namespace {

std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
  return "[" + text + "]";
}

std::string describe(const torch::stable::Device& device) {
  if (device.is_cuda()) return "cuda:" + std::to_string(device.index());
  return device.is_cpu() ? "cpu" : "another device";
}

Sizes dense_strides(const Sizes& sizes, Layout layout) {
  const bool channels_last = layout == Layout::kChannelsLast && sizes.size() == 4;
  constexpr int kChannelsLastOrder[] = {0, 2, 3, 1};
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    const size_t dim = channels_last ? kChannelsLastOrder[i] : i;
    strides[dim] = stride;
    FASTDET_CHECK(!__builtin_mul_overflow(stride, std::max<int64_t>(sizes[dim], 1), &stride), "a tensor of shape ",
                  describe(sizes), " is too large");
  }
  return strides;
}

}  // namespace

Sizes sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Sizes(sizes.begin(), sizes.end());
}

std::string shape_of(const Tensor& tensor) { return describe(sizes_of(tensor)); }

const char* dtype_name(Dtype dtype) {
  static constexpr std::pair<Dtype, const char*> kNames[] = {
      {Dtype::Float, "float32"}, {Dtype::Double, "float64"}, {Dtype::Half, "float16"}, {Dtype::BFloat16, "bfloat16"},
      {Dtype::Long, "int64"},    {Dtype::Int, "int32"},      {Dtype::Short, "int16"},  {Dtype::Char, "int8"},
      {Dtype::Byte, "uint8"},    {Dtype::Bool, "bool"}};
  for (const auto& [known, name] : kNames) {
    if (known == dtype) return name;
  }
  return torch::headeronly::toString(dtype);
}

bool is_dense(const Tensor& tensor, Layout layout) {
  if (layout == Layout::kContiguous || tensor.dim() != 4) return tensor.is_contiguous();
  const Sizes sizes = sizes_of(tensor), strides = dense_strides(sizes, layout);
  for (int dim = 0; dim < 4; ++dim) {
    if (sizes[dim] > 1 && tensor.stride(dim) != strides[dim]) return tensor.numel() == 0;
  }
  return true;
}

Layout layout_of(const Tensor& tensor) {
  const bool channels_inside = tensor.dim() == 4 && !tensor.is_contiguous() && tensor.stride(1) == 1;
  return channels_inside ? Layout::kChannelsLast : Layout::kContiguous;
}

Call::Call(const char* op, const Tensor& first) : op_(op), device_(first.device()) {
  const bool for_cuda = std::string_view(device::dispatch_key()) == "CUDA";
  require(for_cuda ? device_.is_cuda() : device_.is_cpu(), "all tensors must be on one device, but the first is on ",
          describe(device_), " and another is not");
  if (for_cuda) guard_.emplace(device_.index());
  device::begin_call(*this, device_.index());
}

Call::~Call() { device::end_call(); }

void Call::require_device(std::string_view name, const Tensor& tensor) const {
  FASTDET_CHECK(tensor.defined(), op_, ": ", name, " must be a tensor, got None");
  FASTDET_CHECK(device_.is_cpu() ? tensor.is_cpu() : tensor.device() == device_, op_, ": ", name, " must be on ",
                describe(device_), ", got ", describe(tensor.device()));
}

void Call::require_shape(std::string_view name, const Tensor& tensor, const Sizes& shape) const {
  require_device(name, tensor);
  const auto sizes = tensor.sizes();
  const auto fits = [](int64_t expected, int64_t size) { return expected == kAny || expected == size; };
  FASTDET_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits), op_, ": ", name,
                " must have shape ", describe(shape), ", got ", shape_of(tensor));
}

void Call::require_floating(std::string_view name, const Tensor& tensor) const {
  require_device(name, tensor);
  const Dtype dtype = tensor.scalar_type();
  FASTDET_CHECK(is_floating(dtype), op_, ": ", name, " must be float16, bfloat16, float32 or float64, got ",
                dtype_name(dtype));
}

void Call::require_integer(std::string_view name, const Tensor& tensor) const {
  require_device(name, tensor);
  const Dtype dtype = tensor.scalar_type();
  FASTDET_CHECK(dtype == Dtype::Long || dtype == Dtype::Int || dtype == Dtype::Short || dtype == Dtype::Char ||
                    dtype == Dtype::Byte,
                op_, ": ", name, " must have an integer dtype, got ", dtype_name(dtype));
}

void Call::require_dtype(std::string_view name, const Tensor& tensor, Dtype dtype) const {
  require_device(name, tensor);
  FASTDET_CHECK(tensor.scalar_type() == dtype, op_, ": ", name, " must be ", dtype_name(dtype), ", got ",
                dtype_name(tensor.scalar_type()));
}

Tensor Call::empty(const Sizes& sizes, Dtype dtype, Layout layout) const {
  const Sizes strides = dense_strides(sizes, layout);
  const auto shim_dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  const int32_t shim_device = device_.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  const AOTITorchError error = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), shim_dtype,
                                                        shim_device, device_.index(), &handle);
  FASTDET_CHECK(error == AOTI_TORCH_SUCCESS, op_, ": out of memory on ", describe(device_), " for a ",
                dtype_name(dtype), " tensor of shape ", describe(sizes));
  return Tensor(device::prepare(handle));
}

Tensor Call::dense(const Tensor& tensor, Dtype dtype, Layout layout) {
  if (tensor.scalar_type() == dtype && is_dense(tensor, layout) && is_aligned(tensor.const_data_ptr())) return tensor;
  Tensor copy = empty(sizes_of(tensor), dtype, layout);
  torch::stable::copy_(copy, tensor);
  return held_.emplace_back(copy);
}

void* Call::allocate(int64_t bytes) { return held_.emplace_back(empty({bytes}, Dtype::Byte)).data_ptr(); }

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> list;
  return list;
}

}  // namespace fastdet

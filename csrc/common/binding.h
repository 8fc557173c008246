// What an op's binding.cpp is written with. A binding checks, allocates, and calls the `run` of whichever device it
// is linked with, so one object file serves the CPU, CUDA and the emulator.
#pragma once

// In this order: older torch headers do not include what they use.
// clang-format off
#include <torch/csrc/stable/tensor.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
// clang-format on

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "common/context.h"
#include "common/scalar.h"

namespace fastdet {

using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

enum class Layout { kContiguous, kChannelsLast };

Sizes sizes_of(const Tensor& tensor);
std::string shape_of(const Tensor& tensor);  // "[2, 4]", for messages
const char* dtype_name(Dtype dtype);         // "float32", for messages

// Whether the tensor fills its memory in that layout. Some tensors, such as a 1×1 map, do so in both.
bool is_dense(const Tensor& tensor, Layout layout);

// The layout that an output made from `tensor` gets. `layout_of` in fastdet/ops/_library.py follows the same rule.
Layout layout_of(const Tensor& tensor);

// In an expected shape: any size.
inline constexpr int64_t kAny = -1;

// One call of an op. It makes the device of `first` current, and every error that it raises names the op.
class Call final : public Context {
 public:
  Call(const char* op, const Tensor& first);
  ~Call();

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    FASTDET_CHECK(condition, op_, ": ", parts...);
  }

  // Each of these also checks that the tensor is on the call's device.
  void require_shape(std::string_view name, const Tensor& tensor, const Sizes& shape) const;
  void require_floating(std::string_view name, const Tensor& tensor) const;
  void require_integer(std::string_view name, const Tensor& tensor) const;
  void require_dtype(std::string_view name, const Tensor& tensor, Dtype dtype) const;

  // An uninitialised output.
  Tensor empty(const Sizes& sizes, Dtype dtype, Layout layout = Layout::kContiguous) const;

  // The tensor itself if it has this dtype and layout and is 16-byte aligned, else a copy that does.
  // Either lives until the op returns.
  Tensor dense(const Tensor& tensor, Dtype dtype, Layout layout = Layout::kContiguous);

 private:
  void require_device(std::string_view name, const Tensor& tensor) const;
  void* allocate(int64_t bytes) override;

  const char* op_;
  torch::stable::Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> held_;
};

struct Kernel {
  const char* name;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
};

std::vector<Kernel>& kernels();

}  // namespace fastdet

// Offers `function` as the kernel of the op `fastdet::function`, whose schema is in fastdet/ops.
#define FASTDET_OP(function) \
  static const bool function##_is_listed = (::fastdet::kernels().push_back({#function, TORCH_BOX(&function)}), true)

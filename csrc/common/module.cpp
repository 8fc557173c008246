// An extension module's entry point. Ops are called through torch's dispatcher, never through here.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/binding.h"
#include "common/device.h"

namespace {

using torch::stable::detail::StableLibrary;

// Not freed at exit, when the dispatcher may already be gone.
StableLibrary* library = nullptr;

void unregister_kernels() {
  delete library;
  library = nullptr;
}

void register_kernels() {
  unregister_kernels();
  library =
      new StableLibrary(StableLibrary::Kind::IMPL, "fastdet", fastdet::device::dispatch_key(), __FILE__, __LINE__);
  for (const auto& [name, boxed] : fastdet::kernels()) library->impl(name, boxed);
}

}  // namespace

// Compiled once. The linker gives it each module's name.
PYBIND11_MODULE(_kernels, module) {
  module.def("register_kernels", &register_kernels, "Hands this module's kernels to torch's dispatcher.");
  module.def("unregister_kernels", &unregister_kernels, "Takes them back, so that another build can stand in.");
  module.def("build_info", &fastdet::device::build_info, "What this module was compiled for.");
}

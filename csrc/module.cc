#include <nanobind/nanobind.h>

#ifdef JFA_MACHINE_CODE_ARCHS  // Only a build with kernels has CUDA.
#include <cuda_runtime_api.h>
#endif

#include "attention/workspace.h"
#include "runtime/registry.h"

namespace nb = nanobind;

NB_MODULE(_extension, module) {
  nb::dict handlers;
  for (const auto& [target, handler] : jfa::handlers()) handlers[target.c_str()] = nb::capsule(handler);
  module.attr("handlers") = handlers;

  nb::list kernels;
  for (const auto& [name, launch] : jfa::kernels()) kernels.append(name.c_str());
  module.attr("kernels") = nb::tuple(kernels);

  module.def("attention_scratch_words", &jfa::attention::workspace_words);

#ifdef JFA_MACHINE_CODE_ARCHS
  // Versions are as 13020 for CUDA 13.2, and architectures as 86 for 8.6.
  nb::module_ cuda = module.def_submodule("cuda");
  cuda.attr("version") = CUDART_VERSION;
  cuda.attr("machine_code") = nb::make_tuple(JFA_MACHINE_CODE_ARCHS);
  cuda.def("driver_version", [] {
    int version = 0;  // and so it stays where there is no driver
    cudaDriverGetVersion(&version);
    return version;
  });
#endif
}

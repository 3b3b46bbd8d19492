// The Python module. It knows no operator: handlers and kernels register themselves while the library loads.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#ifdef JFA_MACHINE_CODE_ARCHS  // Only a build with kernels has CUDA.
#include <cuda_runtime_api.h>

#include "ffi/xla_entry.h"
#endif

#include "ffi/handler.h"

namespace nb = nanobind;

namespace {

// `buffers` has each one's dtype and shape. A planner asks only whether a buffer is there, and never reads
// it.
nb::list plan(std::string_view target,
              const std::map<std::string, std::pair<std::string, jfa::Shape>>& buffers,
              const std::map<std::string, jfa::Attribute>& attributes, int capability, int multiprocessors) {
  static char somewhere;
  jfa::Call call;
  for (const auto& [name, type] : buffers)
    call.add_buffer(name, {jfa::parse_dtype(type.first), type.second, &somewhere});
  for (const auto& [name, value] : attributes) call.add_attribute(name, value);
  nb::list plans;
  for (const jfa::Plan& plan : jfa::read_call(target, call)->plan({capability, multiprocessors})) {
    plans.append(nb::make_tuple(plan.name(), plan.kernel, plan.workspace_bytes));
  }
  return plans;
}

template <class Map>
nb::tuple keys(const Map& map) {
  nb::list names;
  for (const auto& entry : map) names.append(entry.first);
  return nb::tuple(names);
}

}  // namespace

NB_MODULE(_extension, module) {
  module.attr("targets") = keys(jfa::handlers());
  module.attr("rows") = jfa::row_descriptions();
  module.attr("kernels") = keys(jfa::launchers());
  module.def("plan", &plan);
  module.def("has_kernels_for", [](int capability) { return !jfa::families(capability).empty(); });

  // Its arguments are the reason and the remedy.
  module.attr("Unsupported") =
      nb::steal(PyErr_NewException("jax_flashattn._extension.Unsupported", PyExc_ValueError, nullptr));
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const jfa::Unsupported& error) {
          PyErr_SetObject(static_cast<PyObject*>(type), nb::make_tuple(error.reason, error.remedy).ptr());
        }
      },
      module.attr("Unsupported").inc_ref().ptr());

#ifdef JFA_MACHINE_CODE_ARCHS
  // Versions are as 13020 for CUDA 13.2, and architectures as 86 for 8.6.
  nb::module_ cuda = module.def_submodule("cuda");
  cuda.attr("xla_entry") = nb::capsule(jfa::xla_entry());
  cuda.attr("version") = CUDART_VERSION;
  cuda.attr("machine_code") = nb::make_tuple(JFA_MACHINE_CODE_ARCHS);
  cuda.def("driver_version", [] {
    int version = 0;  // and so it stays where there is no driver
    cudaDriverGetVersion(&version);
    return version;
  });
#endif
}

// What every handler needs: its buffers by name, checks that become XLA errors, and the kernel to launch.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "ffi/placement.h"
#include "runtime/registry.h"
#include "xla/ffi/api/ffi.h"

namespace jfa {

namespace ffi = xla::ffi;

using Shape = std::vector<int64_t>;

[[noreturn]] inline void fail(const std::string& message) { throw std::invalid_argument(message); }

// Runs a handler's body. No exception may cross into XLA.
template <class Body>
ffi::Error report_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_flashattn: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_flashattn: ") + error.what());
  }
}

inline std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Logical dimensions, which need not be the order in memory.
inline Shape shape_of(const ffi::AnyBuffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

// A call's operands and results. Many are optional, so each call lists the ones it has, separated by commas,
// in its attributes `operands` and `results`. All of them start with the same batch axes. A call with a
// misaligned buffer, or with a result that overlaps another buffer, fails here.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view operand_names,
          std::string_view result_names) {
    for (size_t i = 0; i < operands.size(); ++i) {
      buffers_.emplace_back(pop_name(operand_names), operands.get<ffi::AnyBuffer>(i).value());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      buffers_.emplace_back(pop_name(result_names), *results.get<ffi::AnyBuffer>(i).value());
    }
    std::vector<Placement> placements;
    for (const auto& [name, buffer] : buffers_) {
      placements.push_back({name, reinterpret_cast<uintptr_t>(buffer.untyped_data()), buffer.size_bytes(),
                            /*is_result=*/placements.size() >= operands.size()});
    }
    if (const auto fault = find_misplacement(placements)) fail(*fault);
  }

  bool has(std::string_view name) const { return find(name) != buffers_.end(); }

  const ffi::AnyBuffer& operator[](std::string_view name) const {
    if (!has(name)) fail("the call has no buffer '" + std::string(name) + "'");
    return find(name)->second;
  }

  // Takes the batch axes from `name`, and returns its last `rank` sizes.
  Shape split_batch(std::string_view name, size_t rank) {
    const Shape shape = shape_of((*this)[name]);
    if (shape.size() < rank) fail(std::string(name) + " has too few axes: " + to_string(shape));
    batch_shape_.assign(shape.begin(), shape.end() - rank);
    return {shape.end() - rank, shape.end()};
  }

  const Shape& batch_shape() const { return batch_shape_; }

  int64_t batch_size() const {
    int64_t size = 1;
    for (int64_t axis : batch_shape_) size *= axis;
    return size;
  }

  // The memory of a buffer that must be `dtype`[batch axes..., trailing...].
  template <class T = void>
  T* required(std::string_view name, ffi::DataType dtype, std::initializer_list<int64_t> trailing) const {
    const ffi::AnyBuffer& buffer = (*this)[name];
    Shape expected = batch_shape_;
    expected.insert(expected.end(), trailing);
    if (shape_of(buffer) != expected) {
      fail(std::string(name) + " has shape " + to_string(shape_of(buffer)) + "; expected " +
           to_string(expected));
    }
    if (buffer.element_type() != dtype) fail(std::string(name) + " has the wrong dtype");
    return static_cast<T*>(buffer.untyped_data());
  }

  // Likewise, or null if the call lacks it.
  template <class T = void>
  T* optional(std::string_view name, ffi::DataType dtype, std::initializer_list<int64_t> trailing) const {
    return has(name) ? required<T>(name, dtype, trailing) : nullptr;
  }

 private:
  using Entries = std::vector<std::pair<std::string_view, ffi::AnyBuffer>>;

  static std::string_view pop_name(std::string_view& names) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    return name;
  }

  Entries::const_iterator find(std::string_view name) const {
    return std::ranges::find(buffers_, name, &Entries::value_type::first);
  }

  Entries buffers_;
  Shape batch_shape_;
};

// The start of every handler's binding. Its function takes (stream, operands, results, operand names, result
// names), then its own attributes.
inline auto bind_named_buffers() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("operands")
      .Attr<std::string_view>("results");
}

inline std::string dtype_name(ffi::DataType dtype) {
  if (dtype == ffi::BF16) return "bfloat16";
  if (dtype == ffi::F16) return "float16";
  fail("the kernels take bfloat16 or float16");
}

inline void check_cuda(cudaError_t status, const std::string& action) {
  if (status != cudaSuccess) throw std::runtime_error(action + ": " + cudaGetErrorString(status));
}

// As 86 for 8.6. XLA makes a call's device current before it runs the handler.
inline int current_compute_capability() {
  int device, major, minor;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
             "querying the device");
  check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device),
             "querying the device");
  return 10 * major + minor;
}

// The name <operation>/<family>/<variant> in the best family that was built and runs on the current device.
// `families` in jax_flashattn/_ffi/dispatch.py follows the same rule.
inline std::string best_kernel(const std::string& operation, const std::string& variant) {
  const int capability = current_compute_capability();
  const std::string sm90 = operation + "/sm90/" + variant, sm80 = operation + "/sm80/" + variant;
  if (capability == 90 && kernels().contains(sm90)) return sm90;
  if (capability >= 80 && kernels().contains(sm80)) return sm80;
  fail("this build has no kernel " + operation + " (" + variant + ") for compute capability " +
       std::to_string(capability / 10) + "." + std::to_string(capability % 10));
}

template <class Params>
void launch_kernel(const std::string& name, const Params& params, cudaStream_t stream) {
  const auto entry = kernels().find(name);
  if (entry == kernels().end()) fail("the kernel " + name + " is not in this build");
  const auto launch = std::any_cast<cudaError_t (*)(const Params&, cudaStream_t)>(entry->second);
  check_cuda(launch(params, stream), name);
}

}  // namespace jfa

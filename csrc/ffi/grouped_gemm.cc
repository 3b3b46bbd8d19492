// The handlers of the grouped product and of its weight gradient.
#include <limits>

#include "ffi/call.h"
#include "grouped_gemm/params.h"
#include "grouped_gemm/schedule.h"

namespace jfa::grouped {
namespace {

// The kernels index rows, columns and tiles in 32 bits, with room to overshoot; only offsets take 64.
int checked_size(std::string_view name, int64_t size, int multiple = 1) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max() - 1024;
  if (size < 1 || size > kLargest || size % multiple != 0) {
    fail(std::string(name) + " is " + std::to_string(size) + "; expected a positive multiple of " +
         std::to_string(multiple) + " up to " + std::to_string(kLargest));
  }
  return static_cast<int>(size);
}

Activation parse_activation(std::string_view name) {
  if (name == "none") return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "swiglu") return Activation::kSwiglu;
  fail("unknown activation '" + std::string(name) + "'");
}

// One index of the batch axes. Each is a launch of its own.
class Example {
 public:
  Example(const Buffers& buffers, int64_t index) : buffers_(buffers), index_(index) {}

  ffi::DataType operand_dtype() const { return buffers_["lhs"].element_type(); }

  // This example's part of a buffer, or null if the call lacks it.
  template <class T = void>
  T* part(std::string_view name, ffi::DataType dtype, std::initializer_list<int64_t> trailing) const {
    char* data = buffers_.optional<char>(name, dtype, trailing);
    if (!data) return nullptr;
    return reinterpret_cast<T*>(data + buffers_[name].size_bytes() / buffers_.batch_size() * index_);
  }

  template <class Void>
  Floats<Void> floats(std::string_view name, std::initializer_list<int64_t> trailing) const {
    const bool is_float32 = buffers_.has(name) && buffers_[name].element_type() == ffi::F32;
    return {part(name, is_float32 ? ffi::F32 : operand_dtype(), trailing), is_float32};
  }

  // Likewise for `rhs`, which examples share along any batch axis where it has size 1.
  const void* weights(const Shape& trailing) const {
    const ffi::AnyBuffer& rhs = buffers_["rhs"];
    const Shape shape = shape_of(rhs);
    Shape expected = buffers_.batch_shape();
    int64_t offset = 0, stride = trailing[0] * trailing[1] * trailing[2], rest = index_;
    for (size_t axis = expected.size(); axis-- > 0;) {
      const int64_t position = rest % expected[axis];
      rest /= expected[axis];
      if (shape[axis] == 1) expected[axis] = 1;
      offset += position % expected[axis] * stride;
      stride *= expected[axis];
    }
    expected.insert(expected.end(), trailing.begin(), trailing.end());
    if (shape != expected) fail("rhs has shape " + to_string(shape) + "; expected " + to_string(expected));
    if (rhs.element_type() != operand_dtype()) fail("rhs has the wrong dtype");
    return static_cast<const uint16_t*>(rhs.untyped_data()) + offset;
  }

 private:
  const Buffers& buffers_;
  int64_t index_;
};

// Launches `form` on each example. `sizes` has the dimensions; `complete` adds what only that form has.
template <class Complete>
void launch_examples(const Buffers& buffers, const Params& sizes, const std::string& form,
                     cudaStream_t stream, Complete complete) {
  const Shape listed = shape_of(buffers["group_sizes"]);
  if (listed.empty()) fail("group_sizes has no axes");
  for (int64_t index = 0; index < buffers.batch_size(); ++index) {
    const Example example(buffers, index);
    Params params = sizes;
    params.group_sizes = {
        .sizes = example.part<int32_t>("group_sizes", ffi::S32, {listed.back()}),
        .offset = example.part<int32_t>("group_offset", ffi::S32, {}),
        .listed = checked_size("the length of group_sizes", listed.back()),
    };
    params.lhs = example.part("lhs", example.operand_dtype(), {params.m, params.k});
    params.alpha = example.part<float>("alpha", ffi::F32, {params.groups});
    params.workspace = example.part<int32_t>("plan", ffi::S32, {GroupStarts::size(params.groups)});
    complete(example, params);
    if (!params.rhs || !params.out.data || !params.workspace) fail("the call lacks rhs, out or plan");

    const std::string variant = params.c.data || params.out.is_float32 ? form + "_general" : form;
    const std::string dtype = dtype_name(example.operand_dtype());
    launch_kernel(best_kernel("grouped_gemm", dtype + "/" + variant), params, stream);
  }
}

// Reads the batch axes, M and K from `lhs`, and G from the first of the last three axes of `weights`.
std::pair<Params, Shape> read_sizes(Buffers& buffers, std::string_view weights) {
  const Shape matrices = buffers.split_batch(weights, 3);
  const size_t batch_rank = buffers.batch_shape().size();
  const Shape lhs = buffers.split_batch("lhs", 2);
  if (buffers.batch_shape().size() != batch_rank) fail(std::string(weights) + " has the wrong rank");
  Params params;
  params.m = checked_size("M", lhs[0]);
  params.k = checked_size("K", lhs[1], 8);
  params.groups = checked_size("G", matrices[0]);
  return {params, matrices};
}

ffi::Error product(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view operand_names, std::string_view result_names, std::string_view activation,
                   bool transpose_rhs) {
  return report_errors([&] {
    Buffers buffers(operands, results, operand_names, result_names);
    auto [sizes, rhs] = read_sizes(buffers, "rhs");
    sizes.activation = parse_activation(activation);
    const int parts = sizes.activation == Activation::kSwiglu ? 2 : 1;
    const int width = checked_size("N", rhs[transpose_rhs ? 1 : 2], 8 * parts);
    sizes.n = width / parts;
    if (buffers.has("c") != buffers.has("beta")) fail("c and beta must come together");

    const std::string form = transpose_rhs ? "transposed_product" : "product";
    launch_examples(buffers, sizes, form, stream, [&](const Example& example, Params& p) {
      p.rhs = example.weights(transpose_rhs ? Shape{p.groups, width, p.k} : Shape{p.groups, p.k, width});
      p.beta = example.part<float>("beta", ffi::F32, {p.groups});
      p.c = example.floats<const void>("c", {p.m, width});
      p.bias = example.floats<const void>("bias", {p.groups, width});
      p.out = example.floats<void>("out", {p.m, p.n});
      p.preactivation = example.part("preactivation", buffers["out"].element_type(), {p.m, width});
    });
  });
}

ffi::Error outer_product(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         std::string_view operand_names, std::string_view result_names) {
  return report_errors([&] {
    Buffers buffers(operands, results, operand_names, result_names);
    auto [sizes, out] = read_sizes(buffers, "out");
    sizes.n = checked_size("N", out[2], 8);
    launch_examples(buffers, sizes, "outer_product", stream, [](const Example& example, Params& p) {
      p.rhs = example.part("rhs", example.operand_dtype(), {p.m, p.n});
      p.out = example.floats<void>("out", {p.groups, p.k, p.n});
    });
  });
}

XLA_FFI_DEFINE_HANDLER(kProductHandler, product,
                       bind_named_buffers().Attr<std::string_view>("activation").Attr<bool>("transpose_rhs"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kOuterProductHandler, outer_product, bind_named_buffers(),
                       {ffi::Traits::kCmdBufferCompatible});

const HandlerRegistration product_registration("jfa_grouped_product", kProductHandler);
const HandlerRegistration outer_product_registration("jfa_grouped_outer_product", kOuterProductHandler);

}  // namespace
}  // namespace jfa::grouped

// The XLA handlers of attention. Shapes here are logical: the lowering asks for layouts that keep queries and
// keys in the memory order of attention/params.h.
#include <climits>

#include "attention/params.h"
#include "attention/workspace.h"
#include "ffi/call.h"

namespace jfa::attention {
namespace {

struct Attributes {
  float scale;
  int32_t window_left, window_right;
  float soft_cap, dropout_rate;
};

// The kernels count rows and tiles in 32 bits, with room to add two such counts. Addresses are 64-bit.
int checked_count(const std::string& what, int64_t count) {
  constexpr int64_t kLimit = INT_MAX / 4;
  if (count < 1 || count > kLimit) {
    fail(what + " is " + std::to_string(count) + "; expected 1 to " + std::to_string(kLimit));
  }
  return count;
}

int kernel_dim(const Problem& problem) {
  const int dim = std::max(problem.key_dim, problem.value_dim);
  if (dim > 256 || problem.key_dim % 8 != 0 || problem.value_dim % 8 != 0) {
    fail("the head dimensions are " + to_string({problem.key_dim, problem.value_dim}) +
         "; expected multiples of 8 up to 256");
  }
  return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
}

// For a row-major [batch axes..., H, G, T, S] in which any axis may be 1.
Pairwise read_pairwise(const Buffers& buffers, const std::string& name, const Problem& problem) {
  if (!buffers.has(name)) return {};
  if (buffers.batch_shape().size() > kMaxBatchAxes) fail(name + " comes with too many batch axes");
  Shape full = buffers.batch_shape();
  full.insert(full.end(), {problem.kv_heads, problem.heads_per_kv, problem.queries, problem.keys});
  const Shape shape = shape_of(buffers[name]);
  if (!std::ranges::equal(shape, full,
                          [](int64_t size, int64_t whole) { return size == 1 || size == whole; })) {
    fail(name + " has shape " + to_string(shape) + ", which does not broadcast to " + to_string(full));
  }

  Shape strides(shape.size());
  for (int64_t axis = shape.size() - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    strides[axis] = shape[axis] == 1 ? 0 : stride;
  }
  const auto inner = strides.end() - 4;
  Pairwise array{buffers[name].untyped_data(), {}, inner[0], inner[1], inner[2], inner[3]};
  std::copy(strides.begin(), inner, array.batch_strides);
  return array;
}

BiasType bias_type(ffi::DataType dtype) {
  if (dtype == ffi::F32) return BiasType::kFloat32;
  if (dtype == ffi::BF16) return BiasType::kBfloat16;
  if (dtype == ffi::F16) return BiasType::kFloat16;
  fail("bias must be float32, bfloat16 or float16");
}

Problem read_problem(Buffers& buffers, const Attributes& attributes) {
  const Shape value = buffers.split_batch("value", 3), query = buffers.split_batch("query", 4);
  const ffi::DataType dtype = buffers["query"].element_type();
  const int64_t h = query[0], g = query[1], t = query[2], d = query[3], s = value[1], e = value[2];

  Problem problem{};
  problem.batch = checked_count("the batch size", buffers.batch_size());
  problem.kv_heads = checked_count("the number of key heads", h);
  problem.heads_per_kv = checked_count("the number of query heads per key head", g);
  problem.queries = checked_count("the number of queries", t);
  problem.keys = checked_count("the number of keys", s);
  problem.key_dim = checked_count("the head dimension", d);
  problem.value_dim = checked_count("the value dimension", e);
  checked_count("the width of all heads", h * g * kernel_dim(problem) * 4);
  checked_count("the number of tiles", problem.batch * h * g * (divide_up(std::max(t, s), 64) + 4));

  problem.query = buffers.required("query", dtype, {h, g, t, d});
  problem.key = buffers.required("key", dtype, {h, s, d});
  problem.value = buffers.required("value", dtype, {h, s, e});
  problem.scale = attributes.scale;
  problem.window_left = attributes.window_left;
  problem.window_right = attributes.window_right;
  problem.soft_cap = attributes.soft_cap;
  problem.dropout_rate = attributes.dropout_rate;
  problem.bounds = buffers.optional<int32_t>("bounds", ffi::S32, {h, 3});
  problem.scales = buffers.optional<float>("scales", ffi::F32, {h});
  if (!(problem.scale > 0))
    fail("the attribute scale must be positive; the operand scales may have any sign");
  problem.alibi_slopes = buffers.optional<float>("alibi_slopes", ffi::F32, {h, g});
  if (buffers.has("query_segments")) {
    problem.query_segments = buffers.required<int32_t>("query_segments", ffi::S32, {h, t});
    problem.key_segments = buffers.required<int32_t>("key_segments", ffi::S32, {h, s});
  }
  if (problem.dropout_rate > 0) {
    problem.dropout_rows = buffers.required<uint32_t>("dropout_rows", ffi::U32, {h, g, t});
    problem.dropout_columns = buffers.required<uint32_t>("dropout_columns", ffi::U32, {h, s});
  }

  problem.bias = read_pairwise(buffers, "bias", problem);
  problem.mask = read_pairwise(buffers, "mask", problem);
  if (problem.bias.data) problem.bias_type = bias_type(buffers["bias"].element_type());
  if (problem.mask.data && buffers["mask"].element_type() != ffi::PRED) fail("mask must be bool");
  problem.batch_axes = std::min<int>(buffers.batch_shape().size(), kMaxBatchAxes);
  std::copy_n(buffers.batch_shape().begin(), problem.batch_axes, problem.batch_shape);
  return problem;
}

int32_t* read_workspace(const Buffers& buffers, const Problem& p, bool backward) {
  const int64_t words = workspace_words(backward, p.heads_per_kv, p.queries, p.keys, kernel_dim(p));
  return buffers.required<int32_t>("scratch", ffi::S32, {p.kv_heads, words});
}

std::string kernel_name(const std::string& pass, ffi::DataType dtype, const Problem& problem, bool decode) {
  const char* variant = "";
  if (problem.dropout_rows) variant = kernel_dim(problem) < 256 ? "/dropout" : "/general";
  if (problem.needs_general_kernel()) variant = "/general";
  if (decode) variant = "/decode";
  return best_kernel("attention_" + pass,
                     dtype_name(dtype) + "/d" + std::to_string(kernel_dim(problem)) + variant);
}

ffi::Error forward(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view operand_names, std::string_view result_names, float scale,
                   int32_t window_left, int32_t window_right, float soft_cap, float dropout_rate) {
  return report_errors([&] {
    Buffers buffers(operands, results, operand_names, result_names);
    const Problem p = read_problem(buffers, {scale, window_left, window_right, soft_cap, dropout_rate});
    const ffi::DataType dtype = buffers["query"].element_type();
    const int64_t h = p.kv_heads, g = p.heads_per_kv, t = p.queries;
    const ForwardParams params{
        .problem = p,
        .sinks = buffers.optional<float>("sinks", ffi::F32, {h, g}),
        .out = buffers.required("out", dtype, {h, g, t, p.value_dim}),
        .row_max = buffers.required<float>("row_max", ffi::F32, {h, g, t}),
        .row_sum = buffers.required<float>("row_sum", ffi::F32, {h, g, t}),
        .workspace = read_workspace(buffers, p, false),
    };
    launch_kernel(kernel_name("forward", dtype, p, is_decoding(g, t)), params, stream);
  });
}

ffi::Error backward(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    std::string_view operand_names, std::string_view result_names, float scale,
                    int32_t window_left, int32_t window_right, float soft_cap, float dropout_rate,
                    bool reproducible) {
  return report_errors([&] {
    Buffers buffers(operands, results, operand_names, result_names);
    const Problem p = read_problem(buffers, {scale, window_left, window_right, soft_cap, dropout_rate});
    const ffi::DataType dtype = buffers["query"].element_type();
    const int64_t h = p.kv_heads, g = p.heads_per_kv, t = p.queries;
    const BackwardParams params{
        .problem = p,
        .out = buffers.required("out", dtype, {h, g, t, p.value_dim}),
        .d_out = buffers.required("d_out", dtype, {h, g, t, p.value_dim}),
        .row_max = buffers.required<float>("row_max", ffi::F32, {h, g, t}),
        .row_sum = buffers.required<float>("row_sum", ffi::F32, {h, g, t}),
        .d_lse = buffers.optional<float>("d_lse", ffi::F32, {h, g, t}),
        .d_query = buffers.required("d_query", dtype, {h, g, t, p.key_dim}),
        .d_key = buffers.required("d_key", dtype, {h, p.keys, p.key_dim}),
        .d_value = buffers.required("d_value", dtype, {h, p.keys, p.value_dim}),
        .d_bias = read_pairwise(buffers, "d_bias", p),
        .reproducible = reproducible,
        .workspace = read_workspace(buffers, p, true),
    };
    if (params.d_bias.data) {
      if (!p.bias.data || buffers["d_bias"].element_type() != ffi::F32)
        fail("d_bias must be float32, with a bias");
      check_cuda(cudaMemsetAsync(params.d_bias.data, 0, buffers["d_bias"].size_bytes(), stream),
                 "clearing d_bias");
    }
    launch_kernel(kernel_name("backward", dtype, p, false), params, stream);
  });
}

auto bind_attention() {
  return bind_named_buffers()
      .Attr<float>("scale")
      .Attr<int32_t>("window_left")
      .Attr<int32_t>("window_right")
      .Attr<float>("soft_cap")
      .Attr<float>("dropout_rate");
}

XLA_FFI_DEFINE_HANDLER(kForwardHandler, forward, bind_attention(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackwardHandler, backward, bind_attention().Attr<bool>("reproducible"),
                       {ffi::Traits::kCmdBufferCompatible});

const HandlerRegistration forward_registration("jfa_attention_forward", kForwardHandler);
const HandlerRegistration backward_registration("jfa_attention_backward", kBackwardHandler);

}  // namespace
}  // namespace jfa::attention

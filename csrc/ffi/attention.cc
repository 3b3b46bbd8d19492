// The handlers of attention. Shapes here are logical: the lowering asks for layouts that keep queries and
// keys in the memory order of attention/params.h.
#include <bit>
#include <climits>

#include "attention/forward/fp8/plan.h"
#include "attention/plan.h"
#include "ffi/handler.h"

namespace jfa::attention {
namespace {

// The kernels count rows and tiles in 32 bits, with room to add two such counts. Addresses are 64-bit.
int checked_count(const std::string& what, int64_t count) {
  constexpr int64_t kLimit = INT_MAX / 4;
  if (count < 1) fail(what + " is " + std::to_string(count));
  if (count > kLimit) {
    throw Unsupported(what + " is " + std::to_string(count),
                      "Split the call: the kernels take at most " + std::to_string(kLimit));
  }
  return count;
}

// For a row-major [batch axes..., H, G, T / block, S / block], rounded up, in which any axis may be 1.
Pairwise read_pairwise(Call& call, const std::string& name, const Problem& problem,
                       std::initializer_list<DType> dtypes, int block = 1) {
  if (!call.has(name)) return {};
  if (call.batch_shape().size() > kMaxBatchAxes) {
    throw Unsupported(
        "a bias or mask comes with " + std::to_string(call.batch_shape().size()) + " batch axes",
        "Merge some: the kernels take at most " + std::to_string(kMaxBatchAxes));
  }
  const auto& [dtype, shape, data] = call[name];
  if (std::ranges::count(dtypes, dtype) == 0) fail(name + " cannot be " + std::string(name_of(dtype)));
  Shape full = call.batch_shape();
  full.insert(full.end(), {problem.kv_heads, problem.heads_per_kv, divide_up(problem.queries, block),
                           divide_up(problem.keys, block)});
  if (!std::ranges::equal(shape, full,
                          [](int64_t size, int64_t whole) { return size == 1 || size == whole; })) {
    fail(name + " has shape " + to_string(shape) + ", which does not broadcast to " + to_string(full));
  }

  Shape strides(shape.size());
  for (int64_t axis = shape.size() - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    strides[axis] = shape[axis] == 1 ? 0 : stride;
  }
  const auto inner = strides.end() - 4;
  Pairwise array{data, {}, inner[0], inner[1], inner[2], inner[3]};
  std::copy(strides.begin(), inner, array.batch_strides);
  return array;
}

// The bitmaps are uint32[..., 2, 64, 2]: for each, its rows by query and then its rows by key.
void read_mask(Call& call, Problem& p, bool rows_are_keys) {
  constexpr int kSize = BlockMask::kSize;
  p.dense_mask = read_pairwise(call, "mask", p, {DType::kBool});
  p.mask.blocks = read_pairwise(call, "mask_blocks", p, {DType::kInt32}, kSize);
  if (!p.has_mask()) return;
  if (p.dense_mask.data && p.mask.blocks.data) fail("mask and mask_blocks cannot come together");

  const Shape& shape = call[p.dense_mask.data ? "mask" : "mask_blocks"].shape;
  const int64_t matrices = count_elements({shape.begin(), shape.end() - 2});
  // The most lists of blocks that any kernel makes: see BlockLists. No block has fewer than 16 columns.
  const int64_t heads = shape.end()[-4] * shape.end()[-3];
  const int64_t sets = heads * (matrices > heads || p.bounds || p.window || p.query_segments ? p.batch : 1);
  const double blocks = sets * (divide_up(p.queries, kSize) + 1.0) * (divide_up(p.keys, kSize) + 1.0);
  checked_count("the number of the mask's blocks", std::min(blocks, 1e18));
  if (p.dense_mask.data) {
    p.dense_matrices = matrices;
    return;
  }

  const Buffer& bitmaps = call["mask_bitmaps"];
  if (bitmaps.dtype != DType::kUint32 || bitmaps.shape.size() < 4 ||
      Shape(bitmaps.shape.end() - 3, bitmaps.shape.end()) != Shape{2, kSize, 2}) {
    fail("mask_bitmaps is " + std::string(name_of(bitmaps.dtype)) + to_string(bitmaps.shape) +
         "; expected uint32[..., N, 2, 64, 2]");
  }
  p.mask.bitmaps = static_cast<const uint64_t*>(bitmaps.data) + (rows_are_keys ? kSize : 0);
  p.mask.bitmap_count = checked_count("the number of bitmaps", count_elements(bitmaps.shape) / (4 * kSize));
  p.mask.bitmap_stride = 2 * kSize;
}

Problem read_problem(Call& call, bool rows_are_keys, bool is_fp8 = false) {
  const Shape value = call.split_batch("value", 3), query = call.split_batch("query", 4);
  const int64_t h = query[0], g = query[1], t = query[2], d = query[3], s = value[1], e = value[2];

  Problem p{};
  p.dtype = read_kernel_dtype(call, is_fp8 ? "out" : "query");
  p.batch = checked_count("the batch size", call.batch_size());
  p.kv_heads = checked_count("the number of KV heads", h);
  p.heads_per_kv = checked_count("the number of query heads per KV head", g);
  p.queries = checked_count("the number of queries", t);
  p.keys = checked_count("the number of keys", s);
  p.key_dim = checked_count("the head dimension", d);
  p.value_dim = checked_count("the value dimension", e);
  if (d % 8 != 0 || e % 8 != 0)
    fail("the head dimensions are " + to_string({d, e}) + "; expected multiples of 8");
  checked_count("the width of all heads", h * g * std::bit_ceil<uint64_t>(std::max({d, e, int64_t{64}})) * 4);
  checked_count("the number of tiles", p.batch * h * g * (divide_up(std::max(t, s), 64) + 4));

  const DType stored = is_fp8 ? DType::kFloat8E4m3fn : p.dtype;
  p.query = call.required("query", call["query"].dtype == p.dtype ? p.dtype : stored, {h, g, t, d});
  p.key = call.required("key", stored, {h, s, d});
  p.value = call.required("value", stored, {h, s, e});
  p.scale = call.attribute<float>("scale");
  p.window_left = call.attribute<int32_t>("window_left");
  p.window_right = call.attribute<int32_t>("window_right");
  p.soft_cap = call.attribute<float>("soft_cap");
  p.dropout_rate = call.attribute<float>("dropout_rate");
  if (call.has("relative_bias") && !call["relative_bias"].shape.empty()) {
    p.radius = checked_count("the length of the relative bias", call["relative_bias"].shape.back()) / 2;
  }
  for_each_array_option(p, [&]<class T>(const char* name, T*& array, Features, auto... shape) {
    array = call.optional<T>(name, {shape...});
  });
  if (!(p.scale > 0)) fail("the attribute scale must be positive; the operand scales may have any sign");
  if (!p.query_segments != !p.key_segments) fail("the segment ids of queries and keys must come together");
  if (!p.dropout_rows != !(p.dropout_rate > 0) || !p.dropout_rows != !p.dropout_columns) {
    fail("dropout's rate and its two seeds must come together");
  }

  p.bias = read_pairwise(call, "bias", p, {DType::kFloat32, DType::kBfloat16, DType::kFloat16});
  read_mask(call, p, rows_are_keys);
  if (p.bias.data) p.bias_type = call["bias"].dtype;
  p.batch_axes = std::min<int>(call.batch_shape().size(), kMaxBatchAxes);
  std::copy_n(call.batch_shape().begin(), p.batch_axes, p.batch_shape);
  return p;
}

ForwardParams read_forward(Call& call, bool is_fp8) {
  const Problem p = read_problem(call, /*rows_are_keys=*/false, is_fp8);
  const int64_t h = p.kv_heads, g = p.heads_per_kv, t = p.queries;
  ForwardParams params{p};
  params.sinks = call.optional<float>("sinks", {h, g});
  params.out = call.required("out", p.dtype, {h, g, t, p.value_dim});
  params.row_max = call.required<float>("row_max", {h, g, t});
  params.row_sum = call.required<float>("row_sum", {h, g, t});
  return params;
}

class Forward : public Handler {
 public:
  explicit Forward(Call& call) : params_(read_forward(call, /*is_fp8=*/false)) {}

  std::vector<Plan> plan(Gpu gpu) const override { return plan_forward(params_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    ForwardParams params = params_;
    params.workspace = workspace;
    if (!plan.kernel.starts_with("attention_forward/")) return launch_plan(as_decoding(params), plan, stream);
    launch_plan(params, plan, stream);
  }

 private:
  ForwardParams params_{};
};

class Fp8Forward : public Handler {
 public:
  explicit Fp8Forward(Call& call) : params_{read_forward(call, /*is_fp8=*/true)} {
    const Problem& p = params_.problem;
    if (call["query"].dtype == p.dtype) fail("query must be float8_e4m3fn");
    params_.query_scale = call.optional<float>("query_scale", {p.kv_heads, p.heads_per_kv});
    params_.key_scale = call.optional<float>("key_scale", {p.kv_heads});
    params_.value_scale = call.optional<float>("value_scale", {p.kv_heads});
  }

  std::vector<Plan> plan(Gpu gpu) const override { return fp8::plan_forward(params_.problem, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    fp8::Params params = params_;
    params.workspace = workspace;
    launch_plan(params, plan, stream);
  }

 private:
  fp8::Params params_;
};

// 16-bit queries on 8-bit keys and values.
class Fp8Decoding : public Handler {
 public:
  explicit Fp8Decoding(Call& call) : params_(as_decoding(read_forward(call, /*is_fp8=*/true))) {
    const Problem& p = params_.problem;
    if (call["query"].dtype != p.dtype) fail("query must have the dtype of out");
    if (p.scales) fail("scales must be folded into key_scale");
    params_.cache_dtype = DType::kFloat8E4m3fn;
    params_.key_scales = {call.optional<float>("key_scale", {p.kv_heads}), p.kv_heads, 1};
    params_.value_scales = {call.optional<float>("value_scale", {p.kv_heads}), p.kv_heads, 1};
  }

  std::vector<Plan> plan(Gpu gpu) const override { return fp8::plan_decoding(params_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    DecodeParams params = params_;
    params.workspace = workspace;
    launch_plan(params, plan, stream);
  }

 private:
  DecodeParams params_;
};

class Backward : public Handler {
 public:
  explicit Backward(Call& call) {
    const Problem& p = params_.problem = read_problem(call, /*rows_are_keys=*/true);
    const int64_t h = p.kv_heads, g = p.heads_per_kv, t = p.queries;
    params_.out = call.required("out", p.dtype, {h, g, t, p.value_dim});
    params_.d_out = call.required("d_out", p.dtype, {h, g, t, p.value_dim});
    params_.row_max = call.required<float>("row_max", {h, g, t});
    params_.row_sum = call.required<float>("row_sum", {h, g, t});
    params_.d_lse = call.optional<float>("d_lse", {h, g, t});
    params_.d_query = call.required("d_query", p.dtype, {h, g, t, p.key_dim});
    params_.d_key = call.required("d_key", p.dtype, {h, p.keys, p.key_dim});
    params_.d_value = call.required("d_value", p.dtype, {h, p.keys, p.value_dim});
    params_.d_bias = read_pairwise(call, "d_bias", p, {DType::kFloat32});
    params_.reproducible = call.attribute<bool>("reproducible");
    if (params_.d_bias.data) {
      if (!p.bias.data) fail("d_bias comes without a bias");
      params_.d_bias_size = count_elements(call["d_bias"].shape);
    }
    if (call.has("d_relative_bias")) {
      if (!p.relative_bias) fail("d_relative_bias comes without a relative bias");
      const Shape& shape = call["d_relative_bias"].shape;
      const int copies =
          checked_count("the number of copies of d_relative_bias", shape.size() < 2 ? 0 : shape.end()[-2]);
      params_.d_relative_bias = call.required<float>("d_relative_bias", {h, g, copies, 2 * p.radius + 1});
      params_.d_relative_bias_copies = copies;
    }
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_backward(params_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    BackwardParams params = params_;
    params.workspace = workspace;
    launch_plan(params, plan, stream);
  }

 private:
  BackwardParams params_{};
};

const HandlerRegistration<Forward> forward_registration("jfa_attention_forward");
const HandlerRegistration<Fp8Forward> fp8_registration("jfa_attention_forward/fp8");
const HandlerRegistration<Fp8Decoding> fp8_decoding_registration("jfa_attention_forward/fp8_decoding");
const HandlerRegistration<Backward> backward_registration("jfa_attention_backward");

}  // namespace
}  // namespace jfa::attention

// The handlers of the block-scaled GEMM, for the product and for wgrad, and of its casts.
// scaled_gemm/params.h gives the arrays as they lie in memory. Here the scales and sums of rows are named [M,
// blocks].
#include "ffi/batched.h"
#include "ffi/handler.h"
#include "scaled_gemm/plan.h"

namespace jfa::scaled {
namespace {

using grouped::Batched;
using grouped::checked_size;
using grouped::optional;

constexpr DType kE4m3 = DType::kFloat8E4m3fn, kFloat32 = DType::kFloat32;

// A quantised result and its scales, or nulls if the call lacks it.
struct Result {
  Batched values, scales;

  Result() = default;
  Result(Call& call, const std::string& name, const Shape& shape, const Shape& scale_shape) {
    if (!call.has(name)) return;
    values = Batched(call, name, kE4m3, shape);
    scales = Batched(call, name + "_scale", kFloat32, scale_shape);
  }

  CastResult at(int64_t example) const { return {values.at<uint8_t>(example), scales.at<float>(example)}; }
};

// What every call has. Each example is a launch of its own.
template <class SomeParams>
class Grouped : public Handler {
 public:
  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    for (int64_t example = 0; example < examples_; ++example) {
      SomeParams params = params_of(example);
      params.group_sizes.sizes = group_sizes_.at<int32_t>(example);
      params.group_sizes.offset = group_offset_.at<int32_t>(example);
      params.group_starts = static_cast<int32_t*>(workspace);
      launch_plan(params, plan, stream);
    }
  }

 protected:
  void read_groups(Call& call, int64_t groups) {
    const int64_t listed = call.split_batch("group_sizes", 1)[0];
    examples_ = checked_size("the batch size", call.batch_size());
    sizes_.groups = checked_size("G", groups);
    sizes_.group_sizes.listed = checked_size("the length of group_sizes", listed);
    group_sizes_ = Batched(call, "group_sizes", DType::kInt32, {listed});
    group_offset_ = optional(call, "group_offset", DType::kInt32, {});
  }

  virtual SomeParams params_of(int64_t example) const = 0;

  SomeParams sizes_;  // All but the pointers.

 private:
  int examples_;
  Batched group_sizes_, group_offset_;
};

class Gemm : public Grouped<Params> {
 public:
  std::vector<Plan> plan(Gpu gpu) const override {
    return plan_gemm(sizes_, out_dtype_ == kFloat32 ? DType::kBfloat16 : out_dtype_, gpu);
  }

 protected:
  Gemm(Call& call, DType out_dtype) : out_dtype_(out_dtype) {
    if (out_dtype_ != kFloat32 && out_dtype_ != DType::kBfloat16 && out_dtype_ != DType::kFloat16) {
      throw Unsupported("preferred_element_type is " + std::string(name_of(out_dtype_)),
                        "Ask for bfloat16, float16 or float32");
    }
    sizes_.is_general = out_dtype_ == kFloat32 || call.has("alpha") || call.has("c") || call.has("bias");
  }

  Params params_of(int64_t example) const override {
    Params p = sizes_;
    p.lhs = lhs_.at(example);
    p.rhs = rhs_.at(example);
    p.lhs_scale = lhs_scale_.at<float>(example);
    p.rhs_scale = rhs_scale_.at<float>(example);
    p.alpha = alpha_.at<float>(example);
    p.beta = beta_.at<float>(example);
    p.c = c_.floats_at<const void>(example);
    p.bias = bias_.floats_at<const void>(example);
    p.preactivation = preactivation_.at(example);
    p.out = out_.floats_at<void>(example);
    p.cast_out = cast_out_.at(example);
    return p;
  }

  DType out_dtype_;
  Batched lhs_, rhs_, lhs_scale_, rhs_scale_, alpha_, beta_, c_, bias_, out_, preactivation_;
  Result cast_out_;
};

class Product : public Gemm {
 public:
  explicit Product(Call& call) : Gemm(call, read_out_dtype(call)) {
    const Shape rhs = call.split_batch("rhs", 3), lhs = call.split_batch("lhs", 2);
    read_groups(call, rhs[0]);
    sizes_.activation = grouped::parse_activation(call.attribute<std::string>("activation"));
    const int parts = count_parts(sizes_.activation), groups = sizes_.groups;
    // Each of SwiGLU's panels lies within one block.
    const int width = checked_size("N", rhs[1], parts == 2 ? kBlock : kColumnUnit);
    const int m = sizes_.m = checked_size("M", lhs[0]), k = sizes_.k = checked_size("K", lhs[1], 16);
    sizes_.n = width / parts;
    checked_size("G times N", int64_t{groups} * width);
    sizes_.is_general |= call.has("preactivation") && parts == 1;
    if (call.has("c") != call.has("beta")) fail("c and beta must come together");

    const int k_blocks = divide_up(k, kBlock);
    lhs_ = Batched(call, "lhs", kE4m3, {m, k});
    lhs_scale_ = Batched(call, "lhs_scale", kFloat32, {m, k_blocks});
    rhs_ = Batched(call, "rhs", kE4m3, {groups, width, k}, /*broadcasts=*/true);
    rhs_scale_ = Batched(call, "rhs_scale", kFloat32, {groups, divide_up(width, kBlock), k_blocks}, true);
    alpha_ = optional(call, "alpha", kFloat32, {groups});
    beta_ = optional(call, "beta", kFloat32, {groups});
    c_ =
        optional(call, "c", call.has("c") && call["c"].dtype == kFloat32 ? kFloat32 : out_dtype_, {m, width});
    bias_ = optional(call, "bias", kFloat32, {groups, width});
    preactivation_ = optional(call, "preactivation", out_dtype_, {m, width});
    sizes_.casts_out = call.has("out_scale");
    if (sizes_.casts_out) {
      if (parts != 2 || sizes_.is_general) fail("only the result of SwiGLU alone can be quantised");
      cast_out_ = Result(call, "out", {m, sizes_.n}, {m, checked_size("N", sizes_.n, kBlock) / kBlock});
    } else {
      out_ = Batched(call, "out", out_dtype_, {m, sizes_.n});
    }
  }

 private:
  // A quantised result is rounded to a 16-bit type first.
  static DType read_out_dtype(Call& call) {
    if (!call.has("out_scale")) return call["out"].dtype;
    return call.attribute<bool>("is_float16") ? DType::kFloat16 : DType::kBfloat16;
  }
};

class Wgrad : public Gemm {
 public:
  explicit Wgrad(Call& call) : Gemm(call, call["out"].dtype) {
    const Shape out = call.split_batch("out", 3);
    const int blocks = sizes_.m = checked_size("the number of blocks", call.split_batch("lhs", 3)[0]);
    read_groups(call, out[0]);
    const int k = sizes_.k = checked_size("K", out[1]), n = sizes_.n = checked_size("N", out[2], kColumnUnit);
    checked_size("the number of blocks times K or N", (blocks + int64_t{1}) * larger(k, n));
    checked_size("G times K", int64_t{sizes_.groups} * k);
    sizes_.is_wgrad = true;
    lhs_ = Batched(call, "lhs", kE4m3, {blocks, k, kBlock});
    lhs_scale_ = Batched(call, "lhs_scale", kFloat32, {blocks, k});
    rhs_ = Batched(call, "rhs", kE4m3, {blocks, n, kBlock});
    rhs_scale_ = Batched(call, "rhs_scale", kFloat32, {blocks, divide_up(n, kBlock)});
    alpha_ = optional(call, "alpha", kFloat32, {sizes_.groups});
    out_ = Batched(call, "out", out_dtype_, out);
  }
};

class Cast : public Grouped<CastParams> {
 public:
  explicit Cast(Call& call) : dtype_(read_kernel_dtype(call, "in")) {
    CastParams& p = sizes_;
    const Shape in = call.split_batch("in", 2);
    read_groups(call, call.split_batch("block_counts", 1)[0]);
    p.gather.source_rows = checked_size("the height of the input", in[0]);
    p.m = checked_size("M", call.has("in_rows") ? call.split_batch("in_rows", 1)[0] : in[0]);
    p.blocks = checked_size("the number of blocks", int64_t{p.m} / kBlock + p.groups);
    p.has_gradient = call.has("preactivation");
    if (p.has_gradient)
      p.gradient.activation = grouped::parse_activation(call.attribute<std::string>("activation"));
    const int parts = count_parts(p.gradient.activation);
    p.width = checked_size("the width", in[1], parts == 2 ? kBlock : kColumnUnit);
    const int width = checked_size("the results' width", int64_t{parts} * p.width);
    checked_size("the number of blocks times the width", int64_t{p.blocks} * width);

    in_ = Batched(call, "in", dtype_, in);
    block_counts_ = Batched(call, "block_counts", DType::kInt32, {p.groups});
    rows_ = Result(call, "rows", {p.m, width}, {p.m, divide_up(width, kBlock)});
    wgrad_lhs_ = Result(call, "wgrad_lhs", {p.blocks, p.width, kBlock}, {p.blocks, p.width});
    wgrad_rhs_ = Result(call, "wgrad_rhs", {p.blocks, width, kBlock}, {p.blocks, divide_up(width, kBlock)});
    if (p.has_gradient) {
      z_ = Batched(call, "preactivation", dtype_, {p.m, width});
      d_z_ = optional(call, "d_preactivation", dtype_, {p.m, width});
      row_weights_ = Batched(call, "row_weights", kFloat32, {p.m});
      d_row_weights_ = Batched(call, "d_row_weights", kFloat32, {p.m, divide_up(p.width, kBlock)});
    } else {
      if (call.has("wgrad_lhs") && call.has("wgrad_rhs"))
        fail("a plain cast makes only one of wgrad's operands");
      in_rows_ = optional(call, "in_rows", DType::kInt32, {p.m});
    }
    gathers_ = call.has("in_rows");
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_cast(sizes_, dtype_, gathers_, gpu); }

 private:
  CastParams params_of(int64_t example) const override {
    CastParams p = sizes_;
    p.in = in_.at(example);
    p.gather.rows = in_rows_.at<int32_t>(example);
    p.gradient.preactivation = z_.at(example);
    p.gradient.d_preactivation = d_z_.at(example);
    p.gradient.row_weights = row_weights_.at<float>(example);
    p.gradient.d_row_weights = d_row_weights_.at<float>(example);
    p.rows = rows_.at(example);
    p.wgrad_lhs = wgrad_lhs_.at(example);
    p.wgrad_rhs = wgrad_rhs_.at(example);
    p.block_counts = block_counts_.at<int32_t>(example);
    return p;
  }

  DType dtype_;
  bool gathers_;
  Batched in_, in_rows_, z_, d_z_, row_weights_, d_row_weights_, block_counts_;
  Result rows_, wgrad_lhs_, wgrad_rhs_;
};

const HandlerRegistration<Product> product_registration("jfa_grouped_product/scaled");
const HandlerRegistration<Wgrad> wgrad_registration("jfa_grouped_outer_product/scaled");
const HandlerRegistration<Cast> cast_registration("jfa_grouped_product/cast");

}  // namespace
}  // namespace jfa::scaled

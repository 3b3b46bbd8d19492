// The handler of the grouped product of 16-bit rows and 8-bit weights. Each example is a launch of its own.
#include "ffi/batched.h"
#include "ffi/handler.h"
#include "weight_only/plan.h"

namespace jfa::weight_only {
namespace {

using grouped::Batched;
using grouped::checked_size;
using grouped::optional;

class Product : public Handler {
 public:
  explicit Product(Call& call)
      : dtype_(read_kernel_dtype(call, "lhs")), transposes_(call.attribute<bool>("transpose_rhs")) {
    const DType out_dtype = call["out"].dtype;
    if (out_dtype != dtype_ && out_dtype != DType::kFloat32)
      fail("out is neither float32 nor of the dtype of lhs");
    if (call.has("c") != call.has("beta")) fail("c and beta must come together");
    const int64_t listed = call.split_batch("group_sizes", 1)[0];
    const Shape rhs = call.split_batch("rhs", 3);
    const Shape lhs = call.split_batch("lhs", 2);  // Last, since its batch axes are never broadcast.
    examples_ = checked_size("the batch size", call.batch_size());

    grouped::Params& p = sizes_;
    p.activation = grouped::parse_activation(call.attribute<std::string>("activation"));
    const int width = checked_size("N", rhs[transposes_ ? 1 : 2], kAlignment * count_parts(p.activation));
    p.n = width / count_parts(p.activation);
    p.m = checked_size("M", lhs[0]);
    p.k = checked_size("K", lhs[1], kAlignment);
    p.groups = checked_size("G", rhs[0]);
    p.group_sizes.listed = checked_size("the length of group_sizes", listed);

    auto weights = [&](const std::string& name, DType dtype, int k, int n) {
      const Shape shape = transposes_ ? Shape{p.groups, n, k} : Shape{p.groups, k, n};
      return Batched(call, name, dtype, shape, /*broadcasts=*/true);
    };
    auto floats = [&](const std::string& name, const Shape& trailing) {
      const bool is_float32 = call.has(name) && call[name].dtype == DType::kFloat32;
      return optional(call, name, is_float32 ? DType::kFloat32 : dtype_, trailing);
    };
    lhs_ = Batched(call, "lhs", dtype_, lhs);
    rhs_ = weights("rhs", DType::kFloat8E4m3fn, p.k, width);
    scale_ =
        weights("rhs_scale", DType::kFloat32, divide_up(p.k, kScaleBlock), divide_up(width, kScaleBlock));
    group_sizes_ = Batched(call, "group_sizes", DType::kInt32, {listed});
    group_offset_ = optional(call, "group_offset", DType::kInt32, {});
    alpha_ = optional(call, "alpha", DType::kFloat32, {p.groups});
    beta_ = optional(call, "beta", DType::kFloat32, {p.groups});
    c_ = floats("c", {p.m, width});
    bias_ = floats("bias", {p.groups, width});
    out_ = Batched(call, "out", out_dtype, {p.m, p.n});
    preactivation_ = optional(call, "preactivation", out_dtype, {p.m, width});
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_product(sizes_, dtype_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    for (int64_t example = 0; example < examples_; ++example) {
      grouped::Params p = sizes_;
      p.group_sizes.sizes = group_sizes_.at<int32_t>(example);
      p.group_sizes.offset = group_offset_.at<int32_t>(example);
      p.lhs = lhs_.at(example);
      p.rhs = rhs_.at(example);
      p.alpha = alpha_.at<float>(example);
      p.beta = beta_.at<float>(example);
      p.c = c_.floats_at<const void>(example);
      p.bias = bias_.floats_at<const void>(example);
      p.preactivation = preactivation_.at(example);
      p.out = out_.floats_at<void>(example);
      p.group_starts = static_cast<int32_t*>(workspace);
      launch_plan(Params{p, transposes_, scale_.at<float>(example)}, plan, stream);
    }
  }

 private:
  DType dtype_;
  bool transposes_;
  int examples_;
  grouped::Params sizes_;  // All but the pointers.
  Batched lhs_, rhs_, scale_, group_sizes_, group_offset_, alpha_, beta_, c_, bias_, out_, preactivation_;
};

const HandlerRegistration<Product> registration("jfa_grouped_product/weight_only");

}  // namespace
}  // namespace jfa::weight_only

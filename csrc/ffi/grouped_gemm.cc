// The handlers of the grouped GEMM: one for forward and dgrad, one for wgrad, and one for dgrad through an
// activation.
#include "ffi/batched.h"
#include "ffi/handler.h"
#include "grouped_gemm/plan.h"

namespace jfa::grouped {
namespace {

constexpr int kVectorElements = 8;  // The kernels copy rows in vectors of 16 bytes.

// What all passes have. Each example is a launch of its own.
class GroupedGemm : public Handler {
 public:
  std::vector<Plan> plan(Gpu gpu) const override { return plan_pass(params_of(0), dtype_, pass_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    for (int64_t example = 0; example < examples_; ++example) {
      Params params = params_of(example);
      const auto arrays = lay_out<Workspace>(workspace, params, count_splits(plan));
      params.group_starts = arrays.group_starts;
      params.partial_sums = arrays.partial_sums;
      launch_plan(params, plan, stream);
    }
  }

 protected:
  // `weights` names the buffer that has a matrix for each group.
  GroupedGemm(Call& call, Pass pass, std::string_view weights)
      : pass_(pass),
        dtype_(read_kernel_dtype(call, "lhs")),
        out_dtype_(call.has("out") ? call["out"].dtype : dtype_) {
    if (out_dtype_ != dtype_ && out_dtype_ != DType::kFloat32) {
      const std::string inputs(name_of(dtype_));
      throw Unsupported(
          "preferred_element_type is " + std::string(name_of(out_dtype_)) + " for " + inputs + " inputs",
          "Ask for " + inputs + " or float32");
    }
    const int64_t listed = call.split_batch("group_sizes", 1)[0];
    weights_shape_ = call.split_batch(weights, 3);
    const Shape lhs = call.split_batch("lhs", 2);  // Last, since its batch axes are never broadcast.
    examples_ = checked_size("the batch size", call.batch_size());
    sizes_.m = checked_size("M", call.has("lhs_rows") ? call.split_batch("lhs_rows", 1)[0] : lhs[0]);
    sizes_.k = checked_size("K", lhs[1], kVectorElements);
    sizes_.groups = checked_size("G", weights_shape_[0]);
    sizes_.group_sizes.listed = checked_size("the length of group_sizes", listed);

    lhs_ = Batched(call, "lhs", dtype_, lhs);
    group_sizes_ = Batched(call, "group_sizes", DType::kInt32, {listed});
    group_offset_ = optional(call, "group_offset", DType::kInt32, {});
    if (call.has("lhs_rows")) read_gather(call, "lhs");
  }

  // Returns how many rows the array of the gathered operand has.
  int read_gather(Call& call, const std::string& operand) {
    gather_rows_ = Batched(call, operand + "_rows", DType::kInt32, {sizes_.m});
    return sizes_.gather.source_rows =
               checked_size("the height of " + operand, call.split_batch(operand, 2)[0]);
  }

  Pass pass_;
  DType dtype_, out_dtype_;
  Shape weights_shape_;  // Without the batch axes.
  Params sizes_;         // All but the pointers.
  Batched rhs_, alpha_, beta_, c_, bias_, out_, preactivation_;

  virtual Params params_of(int64_t example) const {
    Params p = sizes_;
    p.group_sizes.sizes = group_sizes_.at<int32_t>(example);
    p.group_sizes.offset = group_offset_.at<int32_t>(example);
    p.lhs = lhs_.at(example);
    p.rhs = rhs_.at(example);
    p.gather.rows = gather_rows_.at<int32_t>(example);
    p.alpha = alpha_.at<float>(example);
    p.beta = beta_.at<float>(example);
    p.c = c_.floats_at<const void>(example);
    p.bias = bias_.floats_at<const void>(example);
    p.preactivation = preactivation_.at(example);
    p.out = out_.floats_at<void>(example);
    return p;
  }

 private:
  int examples_;
  Batched lhs_, gather_rows_, group_sizes_, group_offset_;
};

class ForwardOrDgrad : public GroupedGemm {
 public:
  explicit ForwardOrDgrad(Call& call)
      : GroupedGemm(call, call.attribute<bool>("transpose_rhs") ? Pass::kDgrad : Pass::kForward, "rhs") {
    const bool transposed = pass_ == Pass::kDgrad;
    sizes_.activation = parse_activation(call.attribute<std::string>("activation"));
    const int parts = count_parts(sizes_.activation);
    const int width = checked_size("N", weights_shape_[transposed ? 1 : 2], kVectorElements * parts);
    sizes_.n = width / parts;
    if (call.has("c") != call.has("beta")) fail("c and beta must come together");

    const int m = sizes_.m, k = sizes_.k, groups = sizes_.groups;
    auto floats = [&](const std::string& name, const Shape& trailing) {
      const bool is_float32 = call.has(name) && call[name].dtype == DType::kFloat32;
      return optional(call, name, is_float32 ? DType::kFloat32 : dtype_, trailing);
    };
    rhs_ = Batched(call, "rhs", dtype_, transposed ? Shape{groups, width, k} : Shape{groups, k, width},
                   /*broadcasts=*/true);
    alpha_ = optional(call, "alpha", DType::kFloat32, {groups});
    beta_ = optional(call, "beta", DType::kFloat32, {groups});
    c_ = floats("c", {m, width});
    bias_ = floats("bias", {groups, width});
    out_ = Batched(call, "out", out_dtype_, {m, sizes_.n});
    preactivation_ = optional(call, "preactivation", out_dtype_, {m, width});
  }
};

class Wgrad : public GroupedGemm {
 public:
  explicit Wgrad(Call& call) : GroupedGemm(call, Pass::kWgrad, "out") {
    sizes_.n = checked_size("N", weights_shape_[2], kVectorElements);
    const int height = call.has("rhs_rows") && !call.has("lhs_rows") ? read_gather(call, "rhs") : sizes_.m;
    rhs_ = Batched(call, "rhs", dtype_, {height, sizes_.n});
    alpha_ = optional(call, "alpha", DType::kFloat32, {sizes_.groups});
    out_ = Batched(call, "out", out_dtype_, {sizes_.groups, sizes_.k, sizes_.n});
    sizes_.gather.transposes_out = call.has("lhs_rows");
  }

 private:
  Params params_of(int64_t example) const override {
    Params p = GroupedGemm::params_of(example);
    if (p.gather.transposes_out) {
      std::swap(p.lhs, p.rhs);
      std::swap(p.k, p.n);
    }
    return p;
  }
};

class DgradThroughActivation : public GroupedGemm {
 public:
  explicit DgradThroughActivation(Call& call) : GroupedGemm(call, Pass::kDgrad, "rhs") {
    sizes_.n = checked_size("N", weights_shape_[1], kVectorElements);
    sizes_.has_gradient = true;
    sizes_.gradient.activation = parse_activation(call.attribute<std::string>("activation"));
    if (sizes_.gradient.activation == Activation::kNone) {
      throw Unsupported("there is no activation to differentiate", "Use the plain product");
    }
    const int m = sizes_.m, n = sizes_.n;
    const int width =
        checked_size("the preactivation's width", int64_t{n} * count_parts(sizes_.gradient.activation));
    rhs_ = Batched(call, "rhs", dtype_, {sizes_.groups, n, sizes_.k}, /*broadcasts=*/true);
    out_ = optional(call, "out", dtype_, {m, n});
    z_ = Batched(call, "preactivation", dtype_, {m, width});
    d_z_ = Batched(call, "d_preactivation", dtype_, {m, width});
    if (call.has("row_weights")) {
      row_weights_ = Batched(call, "row_weights", DType::kFloat32, {m});
      d_row_weights_ = Batched(call, "d_row_weights", DType::kFloat32, {m});
    }
  }

 private:
  Params params_of(int64_t example) const override {
    Params p = GroupedGemm::params_of(example);
    p.gradient.preactivation = z_.at(example);
    p.gradient.d_preactivation = d_z_.at(example);
    p.gradient.row_weights = row_weights_.at<float>(example);
    p.gradient.d_row_weights = d_row_weights_.at<float>(example);
    return p;
  }

  Batched z_, d_z_, row_weights_, d_row_weights_;
};

const HandlerRegistration<ForwardOrDgrad> forward_registration("jfa_grouped_product");
const HandlerRegistration<Wgrad> wgrad_registration("jfa_grouped_outer_product");
const HandlerRegistration<DgradThroughActivation> gradient_registration(
    "jfa_grouped_product/activation_gradient");

}  // namespace
}  // namespace jfa::grouped

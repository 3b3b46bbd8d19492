// The handlers of the kernels around the expert layer's products. experts/params.h says what each computes.
#include "experts/plan.h"
#include "ffi/handler.h"

namespace jfa::experts {
namespace {

// Counts take 32 bits, with room to round them up. Offsets take 64.
int checked_count(const std::string& what, int64_t count, int64_t limit = 1 << 30) {
  const std::string text = what + " is " + std::to_string(count);
  if (count < 1) fail(text);
  if (count > limit)
    throw Unsupported(text, "Split the call: the kernels take at most " + std::to_string(limit));
  return count;
}

int checked_width(const std::string& what, int64_t width, int multiple = 8) {
  if (width % multiple != 0)
    fail(what + " is " + std::to_string(width) + "; expected a multiple of " + std::to_string(multiple));
  return checked_count(what, width);
}

template <class Params>
class HandlerOf : public Handler {
 public:
  void launch(const Plan& plan, void*, Stream stream) const override { launch_plan(params_, plan, stream); }

 protected:
  Params params_{};
};

class TopK : public HandlerOf<TopKParams> {
 public:
  explicit TopK(Call& call) {
    const int64_t k = call.split_batch("experts", 2)[1];
    const Shape scores = call.split_batch("scores", 2);
    TopKParams& p = params_;
    p.tokens = checked_count("the number of tokens", call.batch_size() * scores[0]);
    p.num_experts = checked_count("the number of experts", scores[1], TopKParams::kMostExperts);
    p.top_k = checked_count("top_k", k, p.num_experts);
    p.scores = call.required<float>("scores", {scores[0], scores[1]});
    p.experts = call.required<int32_t>("experts", {scores[0], k});
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_top_k(params_, gpu); }
};

class Sort : public HandlerOf<SortParams> {
 public:
  explicit Sort(Call& call) {
    SortParams& p = params_;
    p.num_experts = checked_count("the number of experts", call.split_batch("group_sizes", 1)[0],
                                  SortParams::kMostExperts);
    p.num_choices = checked_count("the number of choices", call.split_batch("experts", 1)[0]);
    p.num_rows = checked_count("the number of rows", call.split_batch("choices", 1)[0], p.num_choices);
    p.batch = checked_count("the batch size", call.batch_size(), 1 << 23);
    p.experts = call.required<int32_t>("experts", {p.num_choices});
    p.group_sizes = call.required<int32_t>("group_sizes", {p.num_experts});
    p.choices = call.required<int32_t>("choices", {p.num_rows});
    p.rows = call.required<int32_t>("rows", {p.num_choices});
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_sort(params_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    SortParams params = params_;
    params.block_counts = static_cast<int32_t*>(workspace);
    launch_plan(params, plan, stream);
  }
};

template <Direction Which>
class Move : public HandlerOf<MoveParams> {
 public:
  explicit Move(Call& call) : dtype_(read_kernel_dtype(call, "in")) {
    constexpr bool kDispatches = Which == Direction::kDispatch;
    const Shape sorted = call.split_batch(kDispatches ? "out" : "in", 2),
                choices = call.split_batch("rows", 2);
    MoveParams& p = params_;
    p.batch = checked_count("the batch size", call.batch_size());
    p.tokens = checked_count("the number of tokens", choices[0]);
    p.top_k = checked_count("top_k", choices[1]);
    p.num_rows = checked_count("the number of rows", sorted[0]);
    p.width = checked_width("the width", sorted[1]);
    p.in = call.required("in", dtype_, {kDispatches ? p.tokens : p.num_rows, p.width});
    p.out = call.required("out", dtype_, {kDispatches ? p.num_rows : p.tokens, p.width});
    p.rows = call.required<int32_t>("rows", {p.tokens, p.top_k});
    if (!kDispatches) p.weights = call.optional<float>("weights", {p.tokens, p.top_k});
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_move(params_, Which, dtype_, gpu); }

 private:
  DType dtype_;
};

class Decode : public Handler {
 public:
  explicit Decode(Call& call)
      : dtype_(read_kernel_dtype(call, "x")), weight_bits_(call.has("up_scale") ? 8 : 16) {
    const Shape down = call.split_batch("down", 3), choices = call.split_batch("experts", 2);
    if (!call.batch_shape().empty()) fail("decoding takes no batch axes");
    const auto gating = grouped::Gating::named(call.attribute<std::string>("activation"));
    const int vector = 128 / weight_bits_;
    const int hidden = checked_width("the experts' width", down[1], vector),
              width = checked_width("the width", down[2], vector);
    const DType weights = weight_bits_ == 8 ? DType::kFloat8E4m3fn : dtype_;
    const int64_t columns = hidden * int64_t{gating.is_gated ? 2 : 1};

    DecodeParams& p = params_;
    p.num_choices = checked_count("the number of choices", choices[0] * choices[1]);
    p.num_experts = checked_count("the number of experts", down[0]);
    checked_count("the size of a result", p.num_choices * larger<int64_t>(columns, width));
    p.experts = call.required<int32_t>("experts", {choices[0], choices[1]});
    p.up = {
        .copies = int(choices[1]),
        .depth = width,
        .width = hidden,
        .gating = gating,
        .lhs = call.required("x", dtype_, {choices[0], width}),
        .rhs = call.required("up", weights, {p.num_experts, width, columns}),
        .bias = call.optional("up_bias", dtype_, {p.num_experts, columns}),
    };
    p.down = {
        .copies = 1,
        .depth = hidden,
        .width = width,
        .rhs = call.required("down", weights, {p.num_experts, hidden, width}),
        .bias = call.optional("down_bias", dtype_, {p.num_experts, width}),
        .out = call.required("out", dtype_, {choices[0], choices[1], width}),
    };
    if (weight_bits_ == 16) return;
    auto blocks = [](int64_t size) { return divide_up(size, kScaleBlock); };
    p.up.scale = call.required<float>("up_scale", {p.num_experts, blocks(width), blocks(columns)});
    p.down.scale = call.required<float>("down_scale", {p.num_experts, blocks(hidden), blocks(width)});
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_decode(params_, dtype_, weight_bits_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    DecodeParams params = params_;
    params.down.lhs = params.up.out = workspace;
    launch_plan(params, plan, stream);
  }

 private:
  DType dtype_;
  int weight_bits_;
  DecodeParams params_{};
};

// MixtureOfExperts calls them, so they travel under a name that exported programs already list.
const HandlerRegistration<TopK> top_k_registration("jfa_grouped_product/top_k");
const HandlerRegistration<Sort> sort_registration("jfa_grouped_product/sort");
const HandlerRegistration<Move<Direction::kDispatch>> dispatch_registration("jfa_grouped_product/dispatch");
const HandlerRegistration<Move<Direction::kCombine>> combine_registration("jfa_grouped_product/combine");
const HandlerRegistration<Decode> decode_registration("jfa_grouped_product/decode");

}  // namespace
}  // namespace jfa::experts

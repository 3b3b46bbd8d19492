// The handlers of chunk_kda and of its gradient. Shapes here are logical: the key heads are the last batch
// axis, and n counts a row's states and g a key head's value heads. The lowering asks for layouts that keep
// the memory order of kda/params.h.
#include <climits>

#include "ffi/handler.h"
#include "kda/plan.h"

namespace jfa::kda {
namespace {

// Tokens, CTAs and offsets within a chunk take 32 bits; other offsets take 64.
int checked_count(const std::string& what, int64_t count) {
  constexpr int64_t kLimit = INT_MAX - kPieceAlignment;
  const std::string text = what + " is " + std::to_string(count);
  if (count < 1) fail(text);
  if (count > kLimit)
    throw Unsupported(text, "Split the call: the kernels take at most " + std::to_string(kLimit));
  return count;
}

// What both passes have.
template <Pass Which>
class Kda : public Handler {
 public:
  std::vector<Plan> plan(Gpu gpu) const override { return plan_pass<Which>(params_, dtype_, dim_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    launch_plan(with_plan<Which>(params_, plan, workspace), plan, stream);
  }

 protected:
  Kda(Call& call, bool only_summarises) : dtype_(read_kernel_dtype(call, "q")) {
    const Shape v = call.split_batch("v", 3), decays = call.split_batch("g", 1), q = call.split_batch("q", 2);
    if (call.batch_shape().empty()) fail("q has no axis of heads");
    const int64_t g = v[0], t = q[0], d = larger(q[1], v[2]);
    check_head_dim<Which>(d);
    dim_ = d;

    Params& p = params_;
    p.length = checked_count("the sequence length", t);
    p.heads = checked_count("the number of heads", call.batch_shape().back() * g);
    p.key_heads = p.heads / g, p.group = g;
    p.batch = checked_count("the batch size", call.batch_size() / p.key_heads);
    const int64_t all_heads = call.batch_size() * g;
    checked_count("twice the number of chunks in all heads", 2 * all_heads * p.chunks());
    checked_count("the number of channels in all heads", all_heads * d);
    checked_count("the number of elements in a chunk of all heads", d * p.heads * kChunk);

    p.only_summarises = only_summarises, p.pieces = 1;
    if (!only_summarises && call.has("segment_ends")) {
      p.segments = checked_count("max_segments", call["segment_ends"].shape.back());
      p.segment_ends = call.required<int32_t>("segment_ends", {p.segments});
      p.pieces = p.segments + 1;
      checked_count("twice the number of segments in all heads", 2 * all_heads * p.pieces);
    }

    p.scale = call.attribute<float>("scale");
    p.one_decay = decays[0] == 1;
    p.q = call.required("q", dtype_, {t, d});
    p.k = call.required("k", dtype_, {t, d});
    p.v = call.required("v", dtype_, {g, t, d});
    p.g = call.required<float>("g", {g, t, p.one_decay ? 1 : d});
    p.beta = call.required<float>("beta", {g, t});
    p.initial_state = optional_states(call, "initial_state");
  }

  float* states(Call& call, std::string_view name) const {
    return call.required<float>(name, {params_.group, larger(params_.segments, 1), dim_, dim_});
  }
  float* optional_states(Call& call, std::string_view name) const {
    return call.has(name) ? states(call, name) : nullptr;
  }

  DType dtype_;
  int dim_;
  Params params_{};
};

class Forward : public Kda<Pass::kForward> {
 public:
  explicit Forward(Call& call) : Kda(call, call.has("transition")) {
    Params& p = params_;
    p.final_state = states(call, "final_state");
    if (p.only_summarises) {
      p.transition = states(call, "transition");
    } else {
      p.out = call.required("out", dtype_, {p.group, p.length, dim_});
    }
  }
};

class Backward : public Kda<Pass::kBackward> {
 public:
  explicit Backward(Call& call) : Kda(call, !call.has("d_q")) {
    Params& p = params_;
    const int64_t g = p.group, t = p.length, d = dim_;
    p.d_out = call.required("d_out", dtype_, {g, t, d});
    p.d_final_state = optional_states(call, "d_final_state");
    if (p.only_summarises || call.has("d_initial_state")) p.d_initial_state = states(call, "d_initial_state");
    if (p.only_summarises) return;
    p.d_q = call.required("d_q", dtype_, {g, t, d});
    p.d_k = call.required("d_k", dtype_, {g, t, d});
    p.d_v = call.required("d_v", dtype_, {g, t, d});
    p.d_g = call.required<float>("d_g", {g, t, p.one_decay ? 1 : d});
    p.d_beta = call.required<float>("d_beta", {g, t});
  }
};

const HandlerRegistration<Forward> forward_registration("jfa_kda_forward");
const HandlerRegistration<Backward> backward_registration("jfa_kda_backward");

}  // namespace
}  // namespace jfa::kda

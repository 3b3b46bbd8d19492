// The handlers of chunk_kda and of its gradient. Shapes here are logical, with the heads as the last batch
// axis: the lowering asks for layouts that keep the memory order of kda/params.h.
#include <climits>

#include "ffi/handler.h"
#include "kda/plan.h"

namespace jfa::kda {
namespace {

// Tokens, CTAs and offsets within a chunk take 32 bits; other offsets take 64.
int checked_count(const std::string& what, int64_t count) {
  constexpr int64_t kLimit = INT_MAX - kChunk;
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
    Params params = params_;
    lay_out<Workspace>(workspace, params_, dim_, Which).add_to(params);
    launch_plan(params, plan, stream);
  }

 protected:
  explicit Kda(Call& call) : dtype_(read_kernel_dtype(call, "q")) {
    const Shape v = call.split_batch("v", 2), q = call.split_batch("q", 2);
    if (call.batch_shape().empty()) fail("q has no axis of heads");
    const int64_t t = q[0], d = larger(q[1], v[1]);
    check_head_dim<Which>(d);
    dim_ = d;

    Params& p = params_;
    p.length = checked_count("the sequence length", t);
    p.heads = checked_count("the number of heads", call.batch_shape().back());
    p.batch = checked_count("the batch size", call.batch_size() / p.heads);
    checked_count("twice the number of chunks in all heads", 2 * call.batch_size() * p.chunks());
    checked_count("the number of elements in a chunk of all heads", d * p.heads * kChunk);

    p.group = p.pieces = 1;
    p.scale = call.attribute<float>("scale");
    p.q = call.required("q", dtype_, {t, d});
    p.k = call.required("k", dtype_, {t, d});
    p.v = call.required("v", dtype_, {t, d});
    p.g = call.required<float>("g", {t, d});
    p.beta = call.required<float>("beta", {t});
    p.initial_state = call.optional<float>("initial_state", {d, d});
  }

  DType dtype_;
  int dim_;
  Params params_{};
};

class Forward : public Kda<Pass::kForward> {
 public:
  explicit Forward(Call& call) : Kda(call) {
    params_.out = call.required("out", dtype_, {params_.length, dim_});
    params_.final_state = call.required<float>("final_state", {dim_, dim_});
  }
};

class Backward : public Kda<Pass::kBackward> {
 public:
  explicit Backward(Call& call) : Kda(call) {
    Params& p = params_;
    const int64_t t = p.length, d = dim_;
    p.d_out = call.required("d_out", dtype_, {t, d});
    p.d_final_state = call.optional<float>("d_final_state", {d, d});
    p.d_q = call.required("d_q", dtype_, {t, d});
    p.d_k = call.required("d_k", dtype_, {t, d});
    p.d_v = call.required("d_v", dtype_, {t, d});
    p.d_g = call.required<float>("d_g", {t, d});
    p.d_beta = call.required<float>("d_beta", {t});
    p.d_initial_state = call.optional<float>("d_initial_state", {d, d});
  }
};

const HandlerRegistration<Forward> forward_registration("jfa_kda_forward");
const HandlerRegistration<Backward> backward_registration("jfa_kda_backward");

}  // namespace
}  // namespace jfa::kda

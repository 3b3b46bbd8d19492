// The handler of KimiDeltaAttention's convolution and of its gradient. The heads are the last batch axis, and
// the lowering asks for layouts that keep the memory order of kda/layer/params.h.
#include <bit>
#include <climits>

#include "ffi/handler.h"
#include "kda/layer/params.h"
#include "kda/rows.h"

namespace jfa::kda {
namespace {

template <Pass Which>
class Convolution : public Handler {
 public:
  explicit Convolution(Call& call) : dtype_(read_kernel_dtype(call, "x")) {
    const Shape x = call.split_batch("x", 2);
    const int64_t t = x[0], d = x[1];
    if (call.batch_shape().empty() || call.batch_size() * t < 1) fail("x has no heads or no tokens");
    if (d < 4 || d > 128 || !std::has_single_bit(uint64_t(d))) {
      throw Unsupported("the head dimension is " + std::to_string(d),
                        "The convolution takes a power of two from 4 to 128");
    }
    constexpr int kForwardRun = 32;
    const int64_t runs =
        Which == Pass::kForward ? divide_up(t, kForwardRun) : call["d_kernel"].shape.rbegin()[2];
    // Tokens, channels and CTAs take 32 bits, with room to step past the last. Offsets take 64.
    if (runs < 1 || larger(t, call.batch_size() * larger(runs, d)) > INT_MAX / 2)
      throw Unsupported("the call has too many tokens or heads", "Split it");

    ConvolutionParams& p = params_;
    p.heads = call.batch_shape().back(), p.batch = call.batch_size() / p.heads;
    p.length = t, p.dim = d, p.runs = runs;
    p.normalises = call.attribute<bool>("normalises");
    p.epsilon = call.attribute<float>("epsilon");
    p.x = call.required("x", dtype_, {t, d});
    p.kernel = call.required<float>("kernel", {kTaps, d});
    p.positions = call.required<int32_t>("positions", {t});
    if (Which == Pass::kForward) {
      p.out = call.required("out", dtype_, {t, d});
    } else {
      p.d_out = call.required("d_out", dtype_, {t, d});
      p.d_x = call.required("d_x", dtype_, {t, d});
      p.d_kernel = call.required<float>("d_kernel", {runs, kTaps, d});
    }
  }

  std::vector<Plan> plan(Gpu gpu) const override {
    std::vector<Plan> plans;
    for (const auto& row : table<ConvolutionRow>()) {
      if (row.dtype == dtype_) plans.push_back({row.name, {}, gpu.multiprocessors, 0});
    }
    return plans;
  }

  void launch(const Plan& plan, void*, Stream stream) const override { launch_plan(params_, plan, stream); }

 private:
  DType dtype_;
  ConvolutionParams params_{};
};

const HandlerRegistration<Convolution<Pass::kForward>> forward_registration("jfa_kda_forward/convolution");
const HandlerRegistration<Convolution<Pass::kBackward>> backward_registration("jfa_kda_backward/convolution");

}  // namespace
}  // namespace jfa::kda

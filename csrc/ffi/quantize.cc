// The handler of `quantize`. quantize/params.h says how it sees the array.
#include "ffi/handler.h"
#include "quantize/plan.h"

namespace jfa::quantize {
namespace {

// Counts take 32 bits, with room to round them up. Offsets take 64.
int checked_count(const std::string& what, int64_t count, int multiple = 1) {
  constexpr int64_t kLimit = (1 << 30) - 1;
  const std::string text = what + " is " + std::to_string(count);
  if (count < 1 || count % multiple != 0)
    fail(text + "; expected a positive multiple of " + std::to_string(multiple));
  if (count > kLimit)
    throw Unsupported(text, "Split the call: the kernels take at most " + std::to_string(kLimit));
  return count;
}

class Quantize : public Handler {
 public:
  explicit Quantize(Call& call) : dtype_(call["x"].dtype) {
    if (dtype_ != DType::kFloat32) read_kernel_dtype(call, "x");
    const Shape x = call.split_batch("x", 4);
    const bool transposes = call.has("qvalue_t");
    Params& p = params_;
    p.a = checked_count("the number of matrices", call.batch_size() * x[0]);
    p.r = checked_count("the number of rows", x[1], transposes ? kRun : 1);
    p.h = checked_count("the number of heads", x[2]);
    p.c = checked_count("the number of columns", x[3], kRun);
    p.rows = checked_count("a block's height", call.attribute<int32_t>("rows"));
    p.columns = checked_count("a block's width", call.attribute<int32_t>("columns"), kRun);
    p.blocks_down = divide_up(p.r, p.rows), p.blocks_across = divide_up(p.c, p.columns);
    checked_count("the number of runs in a block", p.block_runs());
    checked_count("the number of chunks", p.blocks() * p.block_chunks());

    p.x = call.required("x", dtype_, {x[0], p.r, p.h, p.c});
    p.scale = call.required<float>("scale", {x[0], p.blocks_down, p.h, p.blocks_across});
    auto bytes = [&](std::string_view name, int rows, int columns) {
      return static_cast<uint8_t*>(call.required(name, DType::kFloat8E4m3fn, {x[0], rows, p.h, columns}));
    };
    if (!transposes || call.has("qvalue")) p.qvalue = bytes("qvalue", p.r, p.c);
    if (transposes) {
      if (p.h != 1 || p.rows != kTransposedSide || p.columns != kTransposedSide)
        fail("only matrices in blocks of 128 x 128 can be transposed");
      p.qvalue_t = bytes("qvalue_t", p.c, p.r);
    }
    kind_ = transposes ? Kind::kTransposing : p.block_chunks() == 1 ? Kind::kHeld : Kind::kChunked;
  }

  std::vector<Plan> plan(Gpu gpu) const override { return plan_quantize(params_, dtype_, kind_, gpu); }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    Params params = params_;
    params.tallies = static_cast<Tally*>(workspace);
    launch_plan(params, plan, stream);
  }

 private:
  DType dtype_;
  Kind kind_;
  Params params_{};
};

// Released functions call it for quantization="fp8", so it goes by a name that exported programs list.
const HandlerRegistration<Quantize> registration("jfa_grouped_product/quantize");

}  // namespace
}  // namespace jfa::quantize

// The steps in which a consumer sums its subtile.
//
// Each block's product starts from zero, and ordinary FMAs add it to the sum, times its two scales. That also
// keeps the sum accurate, of which the tensor cores would hold only 14 bits. While one consumer adds, the
// others keep the tensor cores busy.
#pragma once

#include "scaled_gemm/sm90/config.cuh"

namespace jfa::scaled::sm90 {

template <class C>
class Mainloop {
 public:
  // The shuffles and the empty asm make the compiler keep these values, not work them out in each step.
  __device__ Mainloop(Shared<C>& shared, int consumer)
      : cursor_(shared),
        first_lhs_(warp_uniform(shared.stages[0].lhs.template rows<kRowUnit>(consumer).address)),
        first_rhs_(warp_uniform(shared.stages[0].rhs.rows().address)),
        own_scales_((threadIdx.x - kWarpgroupThreads) / 4 * sizeof(float2)) {
    asm volatile("" : "+r"(own_scales_));
  }

  // Waits for the next step's stage.
  __device__ __forceinline__ const auto& wait() {
    cursor_.stage().pipeline.wait(cursor_.lap);
    return cursor_.stage();
  }

  // Takes the step that wait() was called for. meanwhile() runs under the WGMMAs, and may still read `sum`.
  template <bool IsFirst, class Meanwhile>
  __device__ __forceinline__ void step(Subtile& sum, Meanwhile meanwhile) {
    const auto& stage = cursor_.stage();
    Fragment<kCtaColumns> product;
    issue_wgmma(product, SharedOperand8<C::kMaxRows, kBlock>{first_lhs_ + cursor_.offset / 16},
                SharedOperand8<kCtaColumns, kBlock>{first_rhs_ + cursor_.offset / 16});
    // This wait also keeps ptxas from moving what follows in between the WGMMAs, which would hold them up.
    stage.has_scales.wait(cursor_.lap % 2);
    meanwhile();
    const auto rows =
        *reinterpret_cast<const float2*>(reinterpret_cast<const char*>(stage.row_scales) + own_scales_);
    const float2 panels = stage.panel_scales;
    wait_wgmma<0>(product);
    release();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float panel_scale = panel ? panels.y : panels.x,
                  scales[2] = {rows.x * panel_scale, rows.y * panel_scale};
      sum[panel].for_each([&](float& x, int r, int c) {
        const float term = product(r, panel * sum[panel].kColumns + c);
        x = IsFirst ? term * scales[r] : fmaf(term, scales[r], x);
      });
    }
  }

  // Also for a step that this consumer has no rows in.
  __device__ __forceinline__ void release() {
    cursor_.stage().pipeline.release_in_cluster(cursor_.lap, kClusterCtas);
    cursor_.advance();
  }

 private:
  Cursor<C> cursor_;
  uint32_t first_lhs_, first_rhs_;  // The first stage's operands, as WGMMA addresses them.
  uint32_t own_scales_;             // Where this thread's pair lies in `row_scales`, in bytes.
};

}  // namespace jfa::scaled::sm90

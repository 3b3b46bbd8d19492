// One consumer sums its subtiles of one tile.
//
// Each block's product starts from zero, and ordinary FMAs add it to the sum, times its two scales. That also
// keeps the sum accurate, of which the tensor cores would hold only 14 bits. While one consumer adds, the
// others keep the tensor cores busy.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "scaled_gemm/sm90/config.cuh"

namespace jfa::scaled::sm90 {

template <class C>
using Sums = Subtile[C::kDown][C::kAcross];

// The consumers take a tile's rows in turn, 64 at a time, so that they share a short tile too.
template <class C>
__device__ int row_unit_of(int consumer, int down) {
  return down * C::kConsumers + consumer;
}

__device__ __forceinline__ void add_scaled(Subtile& sum, const Fragment<kSubtileColumns>& product,
                                           float2 row_scales, float2 panel_scales) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const float panel_scale = panel ? panel_scales.y : panel_scales.x;
    const float scales[2] = {row_scales.x * panel_scale, row_scales.y * panel_scale};
    sum[panel].for_each([&](float& x, int r, int c) {
      x = fmaf(product(r, panel * sum[panel].kColumns + c), scales[r], x);
    });
  }
}

// For a consumer that has `Down` subtiles of the tile's height. The steps are the pipeline's items from `item` on.
template <class C, int Down>
__device__ __forceinline__ void run_mainloop(Sums<C>& sums, Shared<C>& shared, int consumer, uint32_t item,
                                             int steps) {
  const int warp = threadIdx.x / kWarpThreads % kWarpgroupWarps;
#pragma unroll 1
  for (const uint32_t end = item + steps; item != end; ++item) {
    auto& stage = shared.stages[shared.pipeline.stage(item)];
    const auto& scales = shared.scales[shared.pipeline.stage(item)];
    shared.pipeline.wait(item);
    if (Down == 0) shared.pipeline.release_in_cluster(item, kClusterCtas);
#pragma unroll
    for (int down = 0; down < Down; ++down) {
      const int unit = row_unit_of<C>(consumer, down);
      PackedFragment8<kBlock> held;
      if constexpr (C::kAcross > 1) {
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          uint32_t* w = held.words + 4 * k;
          cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t*>(stage.lhs.vector(unit * 64 + warp * 16 + lane_index() % 16, k * 32 + lane_index() / 16 * 16)), w[0], w[1], w[2], w[3]);
        }
      }
#pragma unroll
      for (int across = 0; across < C::kAcross; ++across) {
        Fragment<kSubtileColumns> product;
        if constexpr (C::kAcross > 1) issue_wgmma(product, held, stage.rhs.template rows<kSubtileColumns>(across));
        else issue_wgmma(product, stage.lhs.template rows<kRowUnit>(unit),
                    stage.rhs.template rows<kSubtileColumns>(across));
        const float2 row_scales = scales.lhs[unit * kWarpgroupWarps + warp][fragment_row(0)];
        const float2 panel_scales = scales.rhs[across];
        wait_wgmma<0>(product);
        if (down == Down - 1 && across == C::kAcross - 1) shared.pipeline.release_in_cluster(item, kClusterCtas);
        add_scaled(sums[down][across], product, row_scales, panel_scales);
        fence_operand(sums[down][across]);  // The next product needs this one's registers.
      }
    }
  }
}

}  // namespace jfa::scaled::sm90

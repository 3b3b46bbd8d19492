// One consumer sums its subtiles of one tile.
//
// Each block's product starts from zero, and ordinary FMAs add it to the sum, times its two scales. That also
// keeps the sum accurate, of which the tensor cores would hold only 14 bits. While one consumer adds, the
// others keep the tensor cores busy.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "arch/sm90/ping_pong.cuh"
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

// Hides where a value came from, so that the compiler keeps it instead of computing it again in each step.
__device__ __forceinline__ uint32_t opaque(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

// For a consumer that has `Down` subtiles of the tile's height.
template <class C, int Down, bool Ordered>
__device__ __forceinline__ void run_mainloop(Sums<C>& sums, Shared<C>& shared, int consumer, Cursor<C>& cursor,
                                             int steps) {
  const int warp = threadIdx.x / kWarpThreads % kWarpgroupWarps;
  const uint32_t first_lhs = warp_uniform(shared.stages[0].lhs.template rows<kRowUnit>(consumer).address);
  const uint32_t first_rhs = warp_uniform(shared.stages[0].rhs.rows().address);
  const uint32_t own_scales = opaque(((consumer * kWarpgroupWarps + warp) * 8 + fragment_row(0)) * sizeof(float2));

  struct Scales { float2 rows[C::kDown], panels[C::kAcross]; } next;
  auto wait = [&](Cursor<C> at) {
    auto& stage = at.stage();
    stage.pipeline.wait(at.lap);
    const char* own = reinterpret_cast<const char*>(stage.row_scales) + own_scales;
#pragma unroll
    for (int down = 0; down < Down; ++down) next.rows[down] = reinterpret_cast<const float2*>(own)[down * C::kConsumers * 32];
#pragma unroll
    for (int across = 0; across < C::kAcross; ++across) next.panels[across] = stage.panel_scales[warp][across];
  };
  constexpr bool kLooksAhead = C::kLooksAhead && Down > 0;
  if (kLooksAhead) wait(cursor);
#pragma unroll 1
  for (int left = warp_uniform(steps); left > 0; --left) {
    if (!kLooksAhead) wait(cursor);
    const Scales scales = next;
    auto& stage = cursor.stage();
    const uint32_t moved = cursor.offset / 16;
    cursor.advance();
    if (Down == 0) stage.pipeline.release_in_cluster(0, kClusterCtas);
#pragma unroll
    for (int down = 0; down < C::kDown; ++down) {
      PackedFragment8<kBlock> held;
      if (C::kAcross > 1 && down < Down) {
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          uint32_t* w = held.words + 4 * k;
          cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t*>(stage.lhs.vector(consumer * 64 + warp * 16 + lane_index() % 16, k * 32 + lane_index() / 16 * 16)), w[0], w[1], w[2], w[3]);
        }
      }
#pragma unroll
      for (int across = 0; across < C::kAcross; ++across) {
        const bool is_last = down == Down - 1 && across == C::kAcross - 1;
        const SharedOperand8<C::kMaxRows, kBlock> lhs{first_lhs + moved + down * C::kConsumers * kRowUnit * kBlock / 16};
        const SharedOperand8<C::kColumns, kBlock> rhs{first_rhs + moved + across * kSubtileColumns * kBlock / 16};
        Fragment<kSubtileColumns> product;
        if (Ordered) PingPong<C::kConsumers>::wait(consumer);
        if (down < Down) {
          if constexpr (C::kAcross > 1) issue_wgmma(product, held, rhs);
          else issue_wgmma(product, lhs, rhs);
        }
        if (Ordered) PingPong<C::kConsumers>::signal(consumer);
        if (down >= Down) continue;
        if (kLooksAhead && is_last && left > 1) wait(cursor);
        wait_wgmma<0>(product);
        if (is_last) stage.pipeline.release_in_cluster(0, kClusterCtas);
        add_scaled(sums[down][across], product, scales.rows[down], scales.panels[across]);
        fence_operand(sums[down][across]);  // The next product needs this one's registers.
      }
    }
  }
}

}  // namespace jfa::scaled::sm90

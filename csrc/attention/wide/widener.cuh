// The wide kernel's wideners: two warps, which turn each half of an 8-bit cache into 16 bits where it lies.
#pragma once

#include "arch/float8.cuh"
#include "attention/wide/shared.cuh"

namespace jfa::attention::wide {

// A warp's share of the rows. Each arrived at the end of its own place, so a warp overwrites only what it
// has read itself.
template <class Element, int Columns>
__device__ __forceinline__ void widen_rows(SharedMatrix<Element, kBlockKeys, Columns>& matrix, int widener) {
  constexpr int kRowLanes = Columns / 8, kRowsAtOnce = kWarpThreads / kRowLanes, kLoads = 8;
  constexpr int kRows = kBlockKeys / kWideners, kFirstNarrow = first_narrow_box(Columns) * kBoxWidth;
#pragma unroll 1
  for (int first = 0; first < kRows; first += kLoads * kRowsAtOnce) {
    const unsigned lane = fresh_lane_index(), column = lane % kRowLanes * 8;
    auto row = [&](int i) { return i * kRowsAtOnce + lane % kWarpThreads / kRowLanes; };
    // The swizzle repeats every 8 rows, so the offset of these rows is added last.
    auto vector = [&](int i, unsigned at) {
      return matrix.vector(row(i), at) + (widener * kRows + first) * kBoxWidth;
    };
    uint2 narrow[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      narrow[i] = reinterpret_cast<const uint2*>(vector(i, kFirstNarrow + column / 16 * 8))[lane % 2];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint2 low = e4m3::widen<Element>(narrow[i].x), high = e4m3::widen<Element>(narrow[i].y);
      *reinterpret_cast<uint4*>(vector(i, column)) = {low.x, low.y, high.x, high.y};
    }
  }
}

template <class Shared>
__device__ __forceinline__ void widen(Shared& shared, int widener) {
  uint32_t item = 0;
  shared.for_each_piece([&](const Piece& piece) {
#pragma unroll 1
    for (int left = warp_uniform(piece.blocks) * Shared::kHalvesPerBlock; left > 0; --left, ++item) {
      shared.half_pipeline.wait(item);
      widen_rows(shared.half(item), widener);
      if (Shared::kLatent && item % kHalves == 1) widen_rows(shared.rotary_of(item / kHalves), widener);
      cutlass::arch::fence_view_async_shared();
      shared.widened_pipeline.commit_by_warp(item);
    }
  });
}

}  // namespace jfa::attention::wide

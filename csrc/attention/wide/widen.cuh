// Turns a block of an 8-bit cache into 16 bits where it lies.
#pragma once

#include "arch/float8.cuh"
#include "attention/wide/shared.cuh"

namespace jfa::attention::wide {

// By a warp, on 16 rows. Each row arrived at the end of its own place, so the warp overwrites only what it
// has read itself.
template <class Element, int Columns>
__device__ __forceinline__ void widen_rows(SharedMatrix<Element, kBlockKeys, Columns>& matrix,
                                           int first_row) {
  constexpr int kRowLanes = Columns / 8, kRowsAtOnce = kWarpThreads / kRowLanes, kLoads = 2;
  constexpr int kFirstNarrow = first_narrow_box(Columns) * kBoxWidth;
#pragma unroll
  for (int first = 0; first < kWarpRows; first += kLoads * kRowsAtOnce) {
    const unsigned lane = fresh_lane_index() % kWarpThreads, column = lane % kRowLanes * 8;
    // The swizzle repeats every 8 rows, so the warp's offset can be added last.
    auto vector = [&](int i, unsigned at) {
      return matrix.vector(first + i * kRowsAtOnce + lane / kRowLanes, at) + first_row * kBoxWidth;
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

}  // namespace jfa::attention::wide

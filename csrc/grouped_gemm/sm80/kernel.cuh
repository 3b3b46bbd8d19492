// The grouped GEMM for Ampere and later: one kernel for forward, dgrad and wgrad.
//
// A CTA computes one tile, and its number is the tile's work index. Only the device knows the group sizes, so
// the grid has as many CTAs as any sizes could need, and the surplus leave at once. There is no split-K, so
// results are reproducible.
#pragma once

#include "grouped_gemm/sm80/epilogue.cuh"
#include "grouped_gemm/sm80/mainloop.cuh"

namespace jfa::grouped::sm80 {

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(kLineBytes) char stage_bytes[];
  const GroupStarts starts(params.group_starts, params.groups);

  // So many are enough to fill any GPU, and keep the count of threads within 32 bits.
  constexpr unsigned kMaxZeroingCtas = 1024;
  if (const unsigned ctas = smaller(gridDim.x, kMaxZeroingCtas); !C::kIsWgrad && blockIdx.x < ctas) {
    zero_ungrouped_rows(params, starts, blockIdx.x * kThreads + threadIdx.x, ctas * kThreads);
  }

  const Tile tile =
      C::kIsWgrad ? schedule.wgrad_tile(starts, blockIdx.x) : schedule.forward_tile(starts, blockIdx.x);
  if (tile.rows == 0) return;
  Accumulator accumulator = {};
  run_mainloop<C>(accumulator, params, tile, *reinterpret_cast<typename C::Stages*>(stage_bytes));
  write_tile<C>(accumulator, params, tile);
}

}  // namespace jfa::grouped::sm80

// The grouped product for Ampere and later: one kernel for the forward pass and both gradients.
//
// A block computes one tile, and its index is the tile's ticket. Only the device knows the group sizes, so
// the grid has as many blocks as any sizes could need, and the surplus leave at once. No sum is split, so
// results are reproducible.
#pragma once

#include "grouped_gemm/plan.cuh"
#include "grouped_gemm/sm80/epilogue.cuh"
#include "grouped_gemm/sm80/mainloop.cuh"
#include "runtime/launch.h"

namespace jfa::grouped::sm80 {

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(kLineBytes) char stage_bytes[];
  const Plan plan(params.plan, params.groups);

  // A thousand blocks are enough to fill any GPU, and keep the count of threads within 32 bits.
  if (const unsigned blocks = smaller(gridDim.x, 1024u); !C::kOuter && blockIdx.x < blocks) {
    zero_ungrouped_rows(params, plan, blockIdx.x * kThreads + threadIdx.x, blocks * kThreads);
  }

  const Tile tile =
      C::kOuter ? schedule.outer_product_tile(plan, blockIdx.x) : schedule.product_tile(plan, blockIdx.x);
  if (tile.rows == 0) return;
  Sums sums = {};
  sum_tile<C>(sums, params, tile, *reinterpret_cast<typename C::Stages*>(stage_bytes));
  write_tile<C>(sums, params, tile);
}

template <class C>
cudaError_t launch_grouped_gemm(const Params& params, cudaStream_t stream) {
  static_assert(sizeof(typename C::Stages) <= kMaxSm80SharedBytes);
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  Schedule schedule{
      .groups = params.groups,
      .strips = divide_up(params.n, Panels::block_columns(params.activation)),
      .k = params.k,
      .max_rows = kMaxRows,
      .row_unit = kRowUnit,
      .max_band = 16,  // The tiles in flight then cover about as many rows as columns.
  };
  schedule.spread_over(multiprocessors, C::kOuter, params.m);
  const int blocks = schedule.most_tiles(C::kOuter, params.m);

  JFA_RETURN_IF_ERROR(launch(plan_kernel, {.ctas = 1, .threads = kWarpThreads}, stream, params.group_sizes,
                             params.m, schedule, blocks, Plan(params.plan, params.groups)));
  const LaunchShape shape{.ctas = blocks, .threads = kThreads, .shared_bytes = sizeof(typename C::Stages)};
  return launch(grouped_gemm_kernel<C>, shape, stream, params, schedule);
}

}  // namespace jfa::grouped::sm80

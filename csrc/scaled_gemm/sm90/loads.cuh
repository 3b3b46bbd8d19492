// The copies that fill the stages: the values by TMA, and the scales by cp.async.
//
// A tile may load rows and columns of the next group. They reach only outputs that are not stored.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "runtime/launch.h"
#include "scaled_gemm/sm90/config.cuh"

namespace jfa::scaled::sm90 {

// TMA sees each operand as one tall matrix, with its groups or, in wgrad, its blocks one below another.
template <class C>
struct Maps {
  CUtensorMap rhs;
  CUtensorMap lhs[C::kConsumers];  // A descriptor fixes its box, so each height has one.

  cudaError_t describe(const Params& p) {
    const int64_t depth = p.is_wgrad ? kBlock : p.k, lhs_rows = p.m * int64_t{p.is_wgrad ? p.k : 1};
    const int64_t rhs_rows = int64_t{p.is_wgrad ? p.m : p.groups} * grouped::preactivation_width(p);
    for (int i = 0; i < C::kConsumers; ++i) {
      const int share = (i + 1) * kRowUnit / kClusterCtas;
      JFA_RETURN_IF_ERROR(make_tensor_map<1>(lhs[i], p.lhs, {{depth, 1, kBlock}, {lhs_rows, depth, share}}));
    }
    // Of each 32 rows, row 8q + 2j + e lands in row 8j + 2q + e. That gives a `Subtile` its runs.
    static_assert(kColumnUnit == 4 * kRun);
    const int box = Panels::cta_columns(p.activation) / kColumnUnit;
    return make_tensor_map<1>(rhs, p.rhs,
                              {{depth, 1, kBlock},
                               {2, depth, 2},
                               {4, 8 * depth, 4},
                               {4, 2 * depth, 4},
                               {rhs_rows / kColumnUnit, kColumnUnit * depth, box}});
  }
};

// By a whole warp.
template <class C>
__device__ __forceinline__ void load_values(const Params& p, const Maps<C>& maps, const Tile& tile,
                                            Cursor<C>& cursor) {
  constexpr uint16_t kWholeCluster = (1 << kClusterCtas) - 1;
  constexpr auto kNoCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int units = divide_up(tile.rows, kRowUnit), steps = count_steps(tile);
  const int share = cute::block_rank_in_cluster() * units * (kRowUnit / kClusterCtas);
  const uint32_t bytes = (units * kRowUnit + kCtaColumns) * kBlock;  // From both CTAs' copies.

  // A step moves along the rows or, in wgrad, down to the next block. Its depth is past the end if it has no
  // terms.
  const int width = grouped::preactivation_width(p) / kColumnUnit;
  int at_k = tile.gemm_k > 0 ? 0 : kBlock;
  int at_lhs = tile.first_gemm_k * p.k + tile.first_row + share;
  int at_rhs =
      (p.is_wgrad ? tile.first_gemm_k : tile.group) * width + Panels(p, tile.n_tile).column(0) / kColumnUnit;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    auto& stage = cursor.stage();
    stage.pipeline.acquire(cursor.lap);
    if (cute::elect_one_sync()) {
      if (step == 0) {
        const int first_row = (p.is_wgrad ? tile.group * p.k : 0) + tile.first_row;
        stage.work = Work{tile.rows, steps, first_row, tile.n_tile, tile.gemm_k > 0 ? tile.group : -1};
      }
      uint64_t* barrier = stage.pipeline.full_barrier(cursor.lap);
      cute::set_barrier_transaction_bytes(*barrier, bytes);
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&maps.lhs[units - 1], barrier, kWholeCluster, kNoCacheHint,
                                             &stage.lhs.boxes[0][share * kBlock], at_k, at_lhs);
      cute::SM90_TMA_LOAD_5D::copy(&maps.rhs, barrier, kNoCacheHint, &stage.rhs, at_k, 0, 0, 0, at_rhs);
      if (C::kFeatures != Features::kPlain && p.activation == Activation::kSwiglu) {
        cute::SM90_TMA_LOAD_5D::copy(&maps.rhs, barrier, kNoCacheHint,
                                     &stage.rhs.boxes[0][kPanelColumns * kBlock], at_k, 0, 0, 0,
                                     at_rhs + width / 2);
      }
    }
    if (p.is_wgrad) {
      at_lhs += p.k, at_rhs += width;
    } else {
      at_k += kBlock;
    }
  }
}

// Starts to copy a float, or to write 0 if it does not exist.
__device__ __forceinline__ void start_copy(float* to, const float* from, bool exists) {
  asm volatile(
      "{ .reg .pred zero; setp.eq.u32 zero, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, zero; }" ::"r"(
          cute::cast_smem_ptr_to_uint(to)),
      "l"(from), "r"(unsigned(exists)));
}

// By a whole warp. TMA would need each group to start on a multiple of four rows.
template <class C>
__device__ __forceinline__ void load_scales(const Params& p, const Tile& tile, Cursor<C>& cursor) {
  const int lane = lane_index(), rows = tile.gemm_k > 0 ? tile.rows : 0;
  const int column_blocks = divide_up(grouped::preactivation_width(p), kBlock);
  const int64_t block = smaller(Panels(p, tile.n_tile).column(lane % kPanels) / kBlock, column_blocks - 1);
  const int lhs_stride = p.is_wgrad ? p.k : p.m, rhs_stride = p.is_wgrad ? column_blocks : 1;
  const float* lhs = p.lhs_scale + int64_t{tile.first_gemm_k} * lhs_stride + tile.first_row + lane;
  const float* rhs = p.rhs_scale + (p.is_wgrad ? tile.first_gemm_k * column_blocks + block
                                               : (tile.group * column_blocks + block) * tile.gemm_k);
#pragma unroll 1
  for (int left = count_steps(tile); left > 0;
       --left, cursor.advance(), lhs += lhs_stride, rhs += rhs_stride) {
    auto& stage = cursor.stage();
    stage.pipeline.acquire(cursor.lap);
    if (lane < kPanels) start_copy(&stage.panel_scales.x + lane, rhs, rows > 0);
#pragma unroll
    for (int row = 0; row < C::kMaxRows; row += kWarpThreads) {
      float* pair = &stage.row_scales[row / kWarpRows + lane / kWarpRows][lane % 8].x;
      start_copy(pair + lane / 8 % 2, lhs + row, row + lane < rows);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&stage.has_scales));
  }
}

}  // namespace jfa::scaled::sm90

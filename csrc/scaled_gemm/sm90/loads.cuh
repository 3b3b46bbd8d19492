// The copies that fill one stage: the values by TMA, and the scales by cp.async.
//
// A tile may load rows and columns of the next group. They reach only outputs that are not stored.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "runtime/launch.h"
#include "scaled_gemm/sm90/config.cuh"

namespace jfa::scaled::sm90 {

// TMA sees each operand as one tall matrix, with its groups or, in wgrad, its blocks one below another.
template <class C>
struct ValueLoads {
  CUtensorMap rhs;
  CUtensorMap lhs[C::kHeights];  // A descriptor fixes its box, so each height has one.

  cudaError_t describe(const Params& p) {
    const int64_t depth = p.is_wgrad ? kBlock : p.k, lhs_rows = p.m * int64_t{p.is_wgrad ? p.k : 1};
    const int64_t rhs_rows = int64_t{p.is_wgrad ? p.m : p.groups} * grouped::preactivation_width(p);
    for (int i = 0; i < C::kHeights; ++i) {
      const int share = (i + 1) * kRowUnit / kClusterCtas;
      JFA_RETURN_IF_ERROR(make_tensor_map<1>(lhs[i], p.lhs, {{depth, 1, kBlock}, {lhs_rows, depth, share}}));
    }
    // Of each 32 rows, row 8q + 2j + e lands in row 8j + 2q + e. That gives a `Subtile` its runs.
    static_assert(kColumnUnit == 4 * kRun);
    return make_tensor_map<1>(rhs, p.rhs,
                              {{depth, 1, kBlock},
                               {2, depth, 2},
                               {4, 8 * depth, 4},
                               {4, 2 * depth, 4},
                               {rhs_rows / kColumnUnit, kColumnUnit * depth, kPanelColumns / kColumnUnit}});
  }

  // What arrives in one CTA's stage, from both CTAs' copies.
  __device__ static uint32_t count_bytes(const Tile& tile) {
    return (round_up(tile.rows, kRowUnit) + C::kColumns) * kBlock;
  }

  __device__ void start(typename C::Stage& stage, uint64_t* barrier, const Params& p, const Tile& tile,
                        int step) const {
    constexpr uint16_t kWholeCluster = (1 << kClusterCtas) - 1;
    constexpr auto kNoCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int block = tile.first_gemm_k + step;
    const int at_k = !p.is_wgrad ? step * kBlock : tile.gemm_k > 0 ? 0 : kBlock;  // The last is out of bounds.

    const int units = divide_up(tile.rows, kRowUnit);
    const int row = cute::block_rank_in_cluster() * units * (kRowUnit / kClusterCtas);
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&lhs[units - 1], barrier, kWholeCluster, kNoCacheHint,
                                           &stage.lhs.boxes[0][row * kBlock], at_k,
                                           (p.is_wgrad ? block * p.k : 0) + tile.first_row + row);

    const int before = (p.is_wgrad ? block : tile.group) * (grouped::preactivation_width(p) / kColumnUnit);
#pragma unroll
    for (int i = 0; i < C::kAcross * kPanels; ++i) {
      const unsigned column = panels_of<C>(p, tile, i / kPanels).column(i % kPanels);
      cute::SM90_TMA_LOAD_5D::copy(&rhs, barrier, kNoCacheHint, &stage.rhs.boxes[0][i * kPanelColumns * kBlock],
                                   at_k, 0, 0, 0, before + column / kColumnUnit);
    }
  }
};

// A warp's copies of one tile's scales. TMA would need each group to start on a multiple of four rows.
template <class C>
class ScaleLoads {
 public:
  __device__ ScaleLoads(const Params& p, const Tile& tile) : rows_(tile.gemm_k > 0 ? tile.rows : 0) {
    const int64_t column_blocks = divide_up(grouped::preactivation_width(p), kBlock);
    const int lane = lane_index();
    const Panels panels = panels_of<C>(p, tile, lane / kPanels % C::kAcross);
    const int block = smaller<int>(panels.column(lane % kPanels) / kBlock, column_blocks - 1);
    lhs_stride_ = p.is_wgrad ? p.k : p.m;
    rhs_stride_ = p.is_wgrad ? column_blocks : 1;
    lhs_ = p.lhs_scale + int64_t{tile.first_gemm_k} * lhs_stride_ + tile.first_row + lane;
    rhs_ = p.rhs_scale + (p.is_wgrad ? tile.first_gemm_k * column_blocks + block
                                     : (tile.group * column_blocks + block) * tile.gemm_k);
  }

  // Starts the copies of the next step.
  __device__ void start(typename C::Stage& to) {
    const int lane = lane_index();
#pragma unroll
    for (int row = 0; row < C::kMaxRows; row += kWarpThreads) {
      float* pair = &to.row_scales[row / kWarpRows + lane / kWarpRows][lane % 8].x;
      copy(pair + lane / 8 % 2, lhs_ + row, row + lane < rows_);
    }
    if (lane < kWarpgroupWarps * C::kAcross * kPanels) copy(&to.panel_scales[0][0].x + lane, rhs_, rows_ > 0);
    lhs_ += lhs_stride_;
    rhs_ += rhs_stride_;
  }

 private:
  // Writes 0 unless it `exists`.
  __device__ static void copy(float* to, const float* from, bool exists) {
    asm volatile(
        "{ .reg .pred zero; setp.eq.u32 zero, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, zero; }" ::"r"(
            cute::cast_smem_ptr_to_uint(to)),
        "l"(from), "r"(unsigned(exists)));
  }

  const float *lhs_, *rhs_;
  int lhs_stride_, rhs_stride_, rows_;
};

}  // namespace jfa::scaled::sm90

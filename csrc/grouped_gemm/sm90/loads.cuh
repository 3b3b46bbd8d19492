// How TMA sees the operands, and the copies that fill one stage. No descriptor changes from group to group.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "grouped_gemm/sm90/config.cuh"
#include "runtime/launch.h"

namespace jfa::grouped::sm90 {

constexpr uint16_t kWholeCluster = (1 << kClusterCtas) - 1;
constexpr auto kNoCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// Forward and dgrad. A tile may load rows of the next group: they reach only outputs that are not stored.
template <class C>
struct ForwardLoads {
  CUtensorMap rhs;
  CUtensorMap lhs[C::kHeights];  // A descriptor fixes its box, so each height has one.

  cudaError_t describe(const Params& params) {
    const int64_t k = params.k, n = preactivation_width(params);
    const auto [inner, outer] = C::kPass == Pass::kForward ? std::pair(n, k) : std::pair(k, n);
    JFA_RETURN_IF_ERROR(make_tensor_map(
        rhs, params.rhs, {{inner, 1, kBoxWidth}, {outer, inner, kBoxWidth}, {params.groups, k * n, 1}}));
    for (int i = 0; i < C::kHeights && !C::kGathers; ++i) {
      const int share = (i + 1) * C::kRowUnit / kClusterCtas;
      JFA_RETURN_IF_ERROR(make_tensor_map(lhs[i], params.lhs, {{k, 1, kStageK}, {params.m, k, share}}));
    }
    return cudaSuccess;
  }

  __device__ void start(typename C::Stage& stage, uint64_t* barrier, const Tile& tile, Panels panels,
                        int step) const {
    const int at_k = step * kStageK;
    auto locate = [&](int panel) {
      const int column = panels.column(panel);
      return C::kPass == Pass::kForward ? int2{column, at_k} : int2{at_k, column};
    };
    if constexpr (C::kDividesRows) {
      static_assert(kPanels == kClusterCtas);
      const int panel = cute::block_rank_in_cluster();
      const int2 at = locate(panel);
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&rhs, barrier, kWholeCluster, kNoCacheHint, &stage.rhs[panel],
                                             at.x, at.y, tile.group);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int2 at = locate(panel);
        cute::SM90_TMA_LOAD_3D::copy(&rhs, barrier, kNoCacheHint, &stage.rhs[panel], at.x, at.y, tile.group);
      }
      const int units = divide_up(tile.rows, C::kRowUnit);
      const int row = cute::block_rank_in_cluster() * units * (C::kRowUnit / kClusterCtas);
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&lhs[units - 1], barrier, kWholeCluster, kNoCacheHint,
                                             &stage.lhs.boxes[0][row * kBoxWidth], at_k,
                                             tile.first_row + row);
    }
  }
};

// In wgrad, GEMM-K seldom fills a whole number of steps, so the first step starts with this many zeros.
__device__ inline int count_k_padding(const Tile& tile) { return count_steps(tile) * kStageK - tile.gemm_k; }

// Wgrad. Here a row of another group would be summed in, so it must load as zeros.
// Each operand is therefore described with its rows twice, as (column, row within a step, first row of the
// step): a negative coordinate on the middle axis is out of bounds wherever the group starts.
template <class C>
struct WgradLoads {
  static constexpr int kShare = kStageK / kClusterCtas;
  CUtensorMap rhs;
  CUtensorMap lhs;

  cudaError_t describe(const Params& params) {
    auto by_steps = [&](CUtensorMap& map, const void* data, int64_t width, int gemm_k) {
      return make_tensor_map(map, data,
                             {{width, 1, kBoxWidth}, {kStageK, width, gemm_k}, {params.m, width, 1}});
    };
    if (!C::kGathers) JFA_RETURN_IF_ERROR(by_steps(rhs, params.rhs, params.n, kStageK));
    return by_steps(lhs, params.lhs, params.k, kShare);
  }

  __device__ void start(typename C::Stage& stage, uint64_t* barrier, const Tile& tile, Panels panels,
                        int step) const {
    const int start = step * kStageK - count_k_padding(tile);
    const int within = smaller(start, 0), at_k = tile.first_gemm_k + larger(start, 0);
#pragma unroll
    for (int panel = 0; panel < kPanels && !C::kGathers; ++panel) {
      cute::SM90_TMA_LOAD_3D::copy(&rhs, barrier, kNoCacheHint, &stage.rhs[panel], panels.column(panel),
                                   within, at_k);
    }
    const int share = cute::block_rank_in_cluster() * kShare;
#pragma unroll
    for (int box = 0; box < C::kHeights; ++box) {
      if (box * kBoxWidth >= tile.rows) break;
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&lhs, barrier, kWholeCluster, kNoCacheHint,
                                             &stage.lhs.boxes[box][share * kBoxWidth],
                                             tile.first_row + box * kBoxWidth, within + share, at_k);
    }
  }
};

template <class C>
using Loads = std::conditional_t<C::kIsWgrad, WgradLoads<C>, ForwardLoads<C>>;

// What TMA brings to one CTA's stage, from both CTAs' copies.
template <class C>
__device__ uint32_t count_stage_bytes(const Tile& tile) {
  const int columns = C::kGathers && C::kIsWgrad ? 0 : kPanels * kPanelColumns;
  const int rows = C::kDividesRows ? 0 : round_up(tile.rows, C::kRowUnit);
  return (columns + rows) * kStageK * sizeof(typename C::Element);
}

}  // namespace jfa::grouped::sm90

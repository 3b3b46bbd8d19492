// What a row of the table implies, and what lies in shared memory.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "grouped_gemm/tile.cuh"
#include "weight_only/rows.h"

namespace jfa::weight_only::sm90 {

using namespace jfa::sm90;
using grouped::kPanels;
using grouped::Tile;

constexpr int kStageK = kScaleBlock;
constexpr int kHalves = kStageK / kBoxWidth;  // Each CTA of a cluster loads the rows of one for both.
static_assert(kHalves == kClusterCtas);
constexpr int kPanelColumns = kWgmmaRows;  // A consumer warpgroup has one panel.
constexpr int kPanelBytes = kPanelColumns * kStageK;
constexpr int kConsumerWarps = kPanels * kWarpgroupWarps;
constexpr int kConsumerThreads = kPanels * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
static_assert(kPanels * kPanelColumns == kCtaColumns);

using Panels = grouped::PanelPair<kPanelColumns>;

// The rows that go through the epilogue together. The padding spreads a column over the banks.
constexpr int kSubtileRows = 16;
using Subtile = float[kSubtileRows][kCtaColumns + 4];

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  static constexpr Row kRow = Entry::kRow;
  using Element = ElementOf<kRow.dtype>;
  static constexpr int kRows = kRow.tile_rows, kRowUnit = kRow.row_unit, kHeights = kRows / kRowUnit;
  static_assert(kRows % kRowUnit == 0 && kRowUnit % kSubtileRows == 0);

  struct Stage {
    SharedMatrix<Element, kRows, kBoxWidth> lhs[kHalves];
    uint8_t rhs[kPanels][kPanelBytes];
  };

  struct Shared {
    Stage stages[kRow.stages];
    Subtile subtiles[2];  // Used in turn, so that each needs one barrier.
    Pipeline<kRow.stages> pipeline;
  };
};

__device__ inline Panels own_panels(const Params& p, const Tile& tile) {
  return {p.product, tile.n_tile * kClusterCtas + cute::block_rank_in_cluster()};
}

__device__ inline int count_steps(const Tile& tile) { return divide_up(tile.gemm_k, kStageK); }

}  // namespace jfa::weight_only::sm90

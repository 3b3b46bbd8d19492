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
constexpr int kPanelColumns = kWgmmaRows;  // A consumer warpgroup has one panel.
constexpr int kPanelBytes = kPanelColumns * kStageK;
constexpr int kConsumerWarps = kPanels * kWarpgroupWarps;
constexpr int kConsumerThreads = kPanels * kWarpgroupThreads;
static_assert(kPanels * kPanelColumns == kTileColumns);

using Panels = grouped::PanelPair<kPanelColumns>;

// The rows that go through the epilogue together. The padding spreads a column over the banks.
constexpr int kSubtileRows = 16;
using Subtile = float[kSubtileRows][kTileColumns + 4];

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  static constexpr Row kRow = Entry::kRow;
  using Element = ElementOf<kRow.dtype>;
  static constexpr int kRows = kRow.tile_rows, kRowUnit = kRow.row_unit, kHeights = kRows / kRowUnit;
  static_assert(kRows % kRowUnit == 0 && kRowUnit % kSubtileRows == 0);

  // A CTA that has an SM to itself takes registers from the producer, which only a whole warpgroup can give.
  static constexpr bool kMovesRegisters = kRow.ctas_per_sm == 1;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters ? kWarpgroupThreads : kWarpThreads);

  struct Stage {
    SharedMatrix<Element, kRows, kStageK> lhs;
    uint8_t rhs[kPanels][kPanelBytes];
  };

  struct Shared {
    Stage stages[kRow.stages];
    Subtile subtiles[2];  // Used in turn, so that each needs one barrier.
    Pipeline<kRow.stages> pipeline;
  };
};

__device__ inline int count_steps(const Tile& tile) { return divide_up(tile.gemm_k, kStageK); }

}  // namespace jfa::weight_only::sm90

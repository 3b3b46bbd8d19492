// Tile sizes, and what lies in shared memory.
//
// A CTA's tile is up to 128 rows by 256 columns. Smaller tiles would let two CTAs share an SM, but would need
// more operand bytes per product than L2 can deliver. Its eight warps stand 2 down by 4 across, each with a
// 64 x 64 accumulator, so that every piece loaded from shared memory serves four MMAs.
#pragma once

#include "arch/element.cuh"
#include "grouped_gemm/rows.h"
#include "grouped_gemm/sm80/operand_stage.cuh"
#include "grouped_gemm/tile.cuh"

namespace jfa::grouped::sm80 {

constexpr int kWarpsDown = 2, kWarpsAcross = 4;
constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpThreads;

constexpr int kPanelColumns = kStageMn;
constexpr int kWarpColumns = kPanelColumns / kWarpsAcross;  // of each panel

// The two rows of warps take alternate sets of 16 rows, so that they share a short tile evenly too.
constexpr int kRowUnit = kWarpsDown * kWarpRows;
constexpr int kMaxUnits = 4;
constexpr int kMaxRows = kMaxUnits * kRowUnit;

static_assert(kThreads == kCopyThreads && kMaxRows == kStageMn);

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr Pass kPass = Entry::kRow.pass;
  static constexpr int kStages = Entry::kRow.stages;
  static constexpr bool kUsesTanh = false;
  static constexpr bool kIsWgrad = kPass == Pass::kWgrad;
  static constexpr bool kLhsKMajor = !kIsWgrad, kRhsKMajor = kPass == Pass::kDgrad;

  static_assert(sizeof(Element) == 2, "The copies and ldmatrix count 16-bit elements.");
  static_assert(Entry::kRow.tile_rows == kMaxRows && Entry::kRow.row_unit == kRowUnit &&
                    Entry::kRow.tile_columns == kPanels * kPanelColumns && Entry::kRow.cluster_ctas == 1,
                "The warps' layout and the operand stages fix the tile.");
  static_assert(kStages >= 2, "The mainloop reads the next stage while it refills this one.");

  struct Stage {
    OperandStage<Element, kLhsKMajor> lhs;
    OperandStage<Element, kRhsKMajor> rhs[kPanels];
  };
  using Stages = Stage[kStages];
};

using Panels = PanelPair<kPanelColumns>;
using Subtile = Fragment<kWarpColumns>[kPanels];  // A warp's share of one unit of rows.
using Accumulator = Subtile[kMaxUnits];

__device__ inline int warp_first_row() { return threadIdx.x / kWarpThreads / kWarpsAcross * kWarpRows; }
__device__ inline int warp_first_column() { return threadIdx.x / kWarpThreads % kWarpsAcross * kWarpColumns; }

}  // namespace jfa::grouped::sm80

// Tile sizes, and what lies in shared memory.
//
// A CTA's tile is up to 128 rows by 256 columns. Smaller tiles would let two CTAs share an SM, but would need
// more operand bytes per product than L2 can deliver. Its eight warps stand 2 down by 4 across, each with a
// 64 x 64 accumulator, so that every piece loaded from shared memory serves four MMAs.
#pragma once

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

constexpr int kStages = 4;  // Of 24 KB each: as many as every GPU has room for.

static_assert(kThreads == kCopyThreads && kMaxRows == kStageMn);

template <class Element_, Pass Pass_>
struct Config {
  using Element = Element_;
  static constexpr bool kUsesTanh = false;
  static constexpr bool kIsWgrad = Pass_ == Pass::kWgrad;
  static constexpr bool kLhsKMajor = !kIsWgrad, kRhsKMajor = Pass_ == Pass::kDgrad;

  static_assert(sizeof(Element) == 2, "The copies and ldmatrix count 16-bit elements.");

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

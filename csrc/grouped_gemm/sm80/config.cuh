// Tile sizes, and what lies in shared memory.
//
// A block sums up to 128 rows by 256 columns. Smaller tiles would let two blocks share an SM, but would need
// more operand bytes per product than L2 can deliver. Its eight warps stand 2 down by 4 across, each with
// 64 x 64 sums, so that every piece loaded from shared memory serves four products.
#pragma once

#include "grouped_gemm/sm80/slab.cuh"
#include "grouped_gemm/tile.cuh"

namespace jfa::grouped::sm80 {

constexpr int kWarpsDown = 2, kWarpsAcross = 4;
constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpThreads;

constexpr int kPanelColumns = kSlabVectors;
constexpr int kWarpColumns = kPanelColumns / kWarpsAcross;  // of each panel

// The warps take a tile's rows in turns of 16, so that they share a short tile evenly too.
constexpr int kRowUnit = kWarpsDown * kWarpRows;
constexpr int kMaxUnits = 4;
constexpr int kMaxRows = kMaxUnits * kRowUnit;

constexpr int kStages = 4;

static_assert(kThreads == kCopyThreads && kMaxRows == kSlabVectors);

template <class Element_, Form Form_>
struct Config {
  using Element = Element_;
  static constexpr bool kUsesTanh = false;
  static constexpr bool kOuter = Form_ == Form::kOuterProduct;
  static constexpr bool kLhsTermsAdjacent = !kOuter, kRhsTermsAdjacent = Form_ == Form::kTransposedProduct;

  struct Stage {
    Slab<Element, kLhsTermsAdjacent> lhs;
    Slab<Element, kRhsTermsAdjacent> rhs[kPanels];
  };
  using Stages = Stage[kStages];
};

using Panels = PanelPair<kPanelColumns>;
using Chunk = Fragment<kWarpColumns>[kPanels];  // A warp's share of one unit of rows.
using Sums = Chunk[kMaxUnits];

__device__ inline int warp_first_row() { return threadIdx.x / kWarpThreads / kWarpsAcross * kWarpRows; }
__device__ inline int warp_first_column() { return threadIdx.x / kWarpThreads % kWarpsAcross * kWarpColumns; }

}  // namespace jfa::grouped::sm80

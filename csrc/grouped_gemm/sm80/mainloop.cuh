// A CTA accumulates one tile over GEMM-K. Operands move in two overlapping pipelines: from global memory into
// the stages, kStages - 1 steps ahead of the MMAs, and from there into registers, half a step ahead.
#pragma once

#include "grouped_gemm/sm80/config.cuh"

namespace jfa::grouped::sm80 {

// The copies of one tile's operands, step after step.
template <class C>
class Loads {
  using Element = typename C::Element;
  using LhsCopier = OperandCopier<Element, C::kLhsKMajor>;
  using RhsCopier = OperandCopier<Element, C::kRhsKMajor>;

 public:
  __device__ Loads(const Params& params, const Tile& tile)
      : lhs_(lhs_copier(params, tile)), rhs_{rhs_copier(params, tile, 0), rhs_copier(params, tile, 1)} {}

  // Steps past the last are zeros, so the mainloop needs no special ending.
  __device__ __forceinline__ void start(typename C::Stage& stage, int first_gemm_k) {
    lhs_.start(stage.lhs, first_gemm_k);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) rhs_[panel].start(stage.rhs[panel], first_gemm_k);
    cute::cp_async_fence();
  }

 private:
  __device__ static LhsCopier lhs_copier(const Params& params, const Tile& tile) {
    const int64_t k = params.k;
    const int64_t first = C::kIsWgrad ? tile.first_gemm_k * k + tile.first_row : tile.first_row * k;
    return {static_cast<const Element*>(params.lhs) + first, params.k, tile.rows, tile.gemm_k};
  }

  __device__ static RhsCopier rhs_copier(const Params& params, const Tile& tile, int panel) {
    const Panels panels(params, tile.n_tile);
    const int width = preactivation_width(params);
    const int64_t k = params.k, column = panels.column(panel);
    const Element* matrix =
        static_cast<const Element*>(params.rhs) + (C::kIsWgrad ? tile.first_gemm_k : tile.group * k) * width;
    const int columns = panels.room(params, panel);
    if constexpr (C::kRhsKMajor) return {matrix + column * k, params.k, columns, tile.gemm_k};
    return {matrix + column, width, columns, tile.gemm_k};
  }

  LhsCopier lhs_;
  RhsCopier rhs_[kPanels];
};

// A warp's operands for 16 of GEMM-K, in registers.
template <class C, int Units>
struct Slice {
  static constexpr int kSliceK = 16, kPanelPieces = kWarpColumns / 16;
  Piece left[Units];
  Piece right[kPanels][kPanelPieces];

  __device__ __forceinline__ void load(const typename C::Stage& stage, int at_k) {
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      left[unit] = stage.lhs.template piece<Side::kLeft>(warp_first_row(), unit * kRowUnit, at_k);
    }
#pragma unroll
    for (int i = 0; i < kPanels * kPanelPieces; ++i) {
      const int panel = i / kPanelPieces, piece = i % kPanelPieces;
      right[panel][piece] =
          stage.rhs[panel].template piece<Side::kRight>(warp_first_column(), piece * 16, at_k);
    }
  }

  __device__ __forceinline__ void add_to(Accumulator& accumulator) const {
#pragma unroll
    for (int i = 0; i < Units * kPanels * kPanelPieces; ++i) {
      const int unit = i / kPanelPieces / kPanels, panel = i / kPanelPieces % kPanels,
                piece = i % kPanelPieces;
      multiply_pieces<typename C::Element>(accumulator[unit][panel], piece * 16, left[unit],
                                           right[panel][piece]);
    }
  }
};

template <class C>
__device__ __forceinline__ void run_mainloop(Accumulator& accumulator, const Params& params, const Tile& tile,
                                             typename C::Stages& stages) {
  Loads<C> loads(params, tile);
#pragma unroll
  for (int stage = 0; stage < C::kStages; ++stage) loads.start(stages[stage], stage * kStageK);
  cute::cp_async_wait<C::kStages - 1>();
  __syncthreads();

  // Each height has its own loop, so that a short tile skips MMAs without a branch among them.
  as_constant<1, kMaxUnits>(divide_up(tile.rows, kRowUnit), [&](auto units) {
    Slice<C, units> early, late;
    static_assert(kStageK == 2 * early.kSliceK);
    early.load(stages[0], 0);
    unsigned stage = 0;
#pragma unroll 1
    for (int at_k = 0; at_k < tile.gemm_k; at_k += kStageK) {
      late.load(stages[stage], late.kSliceK);
      early.add_to(accumulator);

      // One barrier says both that the next stage has arrived and that every warp has emptied this one.
      cute::cp_async_wait<C::kStages - 2>();
      __syncthreads();
      const unsigned next = (stage + 1) % C::kStages;
      early.load(stages[next], 0);
      loads.start(stages[stage], at_k + C::kStages * kStageK);
      late.add_to(accumulator);
      stage = next;
    }
  });
  cute::cp_async_wait<0>();  // No copy may outlive the CTA.
}

}  // namespace jfa::grouped::sm80

// A warp's products on the tensor cores: ldmatrix brings 16 x 16 pieces into registers, mma.sync multiplies.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "arch/sm80/shared_matrix.cuh"

namespace jfa::sm80 {

// A thread's share of 16 rows by 16 of depth: a word from each of the four 8 x 8 quarters.
struct Piece {
  uint32_t words[4];
};

// A left operand lists its quarters rows first. A right one lists them depth first, being two of 8 rows.
enum class Side { kLeft, kRight };

// The piece at `row` and `depth` of an operand, both multiples of 16.
template <Side Which, class Matrix, bool Transposed>
__device__ __forceinline__ Piece load_piece(SharedOperand<Matrix, Transposed> from, int row, int depth) {
  // Each 8 lanes name the 8 runs of one quarter.
  constexpr bool kDownFirst = (Which == Side::kLeft) != Transposed;
  const unsigned lane = lane_index(), odd = lane / 8 % 2, late = lane / 16;
  const auto& vector = from.matrix.vector(from.first_row + lane % 8 + 8 * (kDownFirst ? odd : late),
                                          from.first_column + 8 * (kDownFirst ? late : odd),
                                          Transposed ? depth : row, Transposed ? row : depth);
  using Load = std::conditional_t<Transposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Piece piece;
  Load::copy(vector, piece.words[0], piece.words[1], piece.words[2], piece.words[3]);
  return piece;
}

// A result, once packed, is already a left operand.
template <Side Which, class Element, int Depth, int Slices>
__device__ __forceinline__ Piece load_piece(const PackedFragment<Element, Depth> (&from)[Slices], int row,
                                            int depth) {
  static_assert(Which == Side::kLeft);
  const uint32_t* words = from[row / kWarpRows].words + depth / 4;
  return {words[0], words[1], words[2], words[3]};
}

// Adds a b^T to the 16 columns of `sums` from `column` on.
template <class Element, int Columns>
__device__ __forceinline__ void multiply_pieces(Fragment<Columns>& sums, int column, const Piece& a,
                                                const Piece& b) {
  static_assert(kIs16Bit<Element>);
  using Mma = std::conditional_t<std::is_same_v<Element, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* c = sums.values + column / 2 + 4 * half;
    Mma::fma(c[0], c[1], c[2], c[3], a.words[0], a.words[1], a.words[2], a.words[3], b.words[2 * half],
             b.words[2 * half + 1], c[0], c[1], c[2], c[3]);
  }
}

// sums += a b^T, for `a` of Slices x 16 rows, in shared memory or in registers, and `b` of `Columns` rows.
// Each piece of `b` serves every slice: shared memory is too slow to feed the tensor cores otherwise.
template <int Depth, int Columns, int Slices, class Left, class Matrix, bool Transposed>
__device__ __forceinline__ void add_product(Fragment<Columns> (&sums)[Slices], const Left& a,
                                            SharedOperand<Matrix, Transposed> b) {
#pragma unroll
  for (int depth = 0; depth < Depth; depth += 16) {
    Piece left[Slices];
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice)
      left[slice] = load_piece<Side::kLeft>(a, slice * kWarpRows, depth);
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      const Piece right = load_piece<Side::kRight>(b, column, depth);
#pragma unroll
      for (int slice = 0; slice < Slices; ++slice)
        multiply_pieces<typename Matrix::Element>(sums[slice], column, left[slice], right);
    }
  }
}

}  // namespace jfa::sm80

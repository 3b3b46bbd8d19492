// A warp's products in TF32. When keys repeat, the sums over a chunk cancel so far that bfloat16's 8 bits
// leave errors of 30%. float16 has the 11 bits of TF32, but not the range that decays and gradients need.
//
// The tensor cores want depths t and t + 4 of every 8 from thread t of a quad. Here both operands give depths
// 2t and 2t + 1 instead. The sum is the same, and a result is then already a left operand.
#pragma once

#include <cutlass/tfloat32.h>

#include <cute/arch/mma_sm80.hpp>

#include "arch/fragment.cuh"

namespace jfa::kda::sm80 {

// Adds half a unit in the last place, so that dropping the low 13 bits, as the tensor cores do, rounds x.
__device__ inline float for_tf32(float x) {
  return __uint_as_float(cutlass::tfloat32_t::round_half_ulp_truncate(x).raw());
}

template <int Columns>
__device__ __forceinline__ Fragment<Columns> for_tf32(Fragment<Columns> x) {
  x.for_each([](float& value, int, int) { value = for_tf32(value); });
  return x;
}

// What the tensor cores see of x.
__device__ inline float tf32_part(float x) { return float(cutlass::tfloat32_t::bitcast(__float_as_uint(x))); }

// Which axis of a right operand its products sum over.
enum class Sum { kOverColumns, kOverRows };

// A right operand in shared memory. The padding keeps that direction's loads free of bank conflicts.
template <int Rows, int Columns, Sum Over>
struct alignas(16) RightOperand {
  static constexpr bool kOverColumns = Over == Sum::kOverColumns;
  static constexpr int kDepth = kOverColumns ? Columns : Rows, kWidth = kOverColumns ? Rows : Columns;

  float values[Rows][Columns + (kOverColumns ? 8 : 4)];

  template <class Vector = float>
  __device__ Vector& at(int row, int column) {
    return reinterpret_cast<Vector&>(values[row][column]);
  }

  // This thread's share of the 8 x 8 piece that starts at `across` and `depth`.
  __device__ float2 piece(int across, int depth) const {
    across += fragment_row(0), depth += fragment_column(0);
    if constexpr (kOverColumns) {
      return reinterpret_cast<const float2&>(values[across][depth]);
    } else {
      return {values[depth][across], values[depth + 1][across]};
    }
  }
};

// A thread's share of 16 rows by 8 of depth: two adjacent depths of each of its rows.
struct LeftPiece {
  float2 rows[2];
};

// sums += left right, for the 8 depths from `depth` on.
template <int Width, class Right>
__device__ __forceinline__ void add_product(Fragment<Width>& sums, LeftPiece left, const Right& right,
                                            int depth) {
  static_assert(Width == Right::kWidth);
  const auto bits = [](float x) { return __float_as_uint(x); };
  const auto [upper, lower] = left.rows;
#pragma unroll
  for (int across = 0; across < Width; across += 8) {
    const float2 b = right.piece(across, depth);
    float* c = sums.values + across / 2;
    cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(c[0], c[1], c[2], c[3], bits(upper.x), bits(lower.x),
                                             bits(upper.y), bits(lower.y), bits(b.x), bits(b.y), c[0], c[1],
                                             c[2], c[3]);
  }
}

// sums += left right.
template <int Width, class Right>
__device__ __forceinline__ void add_product(Fragment<Width>& sums, const Fragment<Right::kDepth>& left,
                                            const Right& right) {
#pragma unroll
  for (int depth = 0; depth < Right::kDepth; depth += 8) {
    const int c = depth / 4;
    add_product(sums, {{{left(0, c), left(0, c + 1)}, {left(1, c), left(1, c + 1)}}}, right, depth);
  }
}

}  // namespace jfa::kda::sm80

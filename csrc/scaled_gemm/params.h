// The arguments of the block-scaled grouped GEMM on e4m3 operands, and of the casts that make its operands.
#pragma once

#include "grouped_gemm/params.h"

namespace jfa::scaled {

using grouped::Activation;

// How many terms of a sum share a scale, and how many columns of rhs.
constexpr int kBlock = 128;

// The widths of rhs and of a cast's input are multiples of this.
constexpr int kColumnUnit = 32;

struct CastResult {
  uint8_t* values = nullptr;  // Null if it is not wanted.
  float* scales = nullptr;
};

// lhs has a scale for each row and block of terms, and rhs one for each 128 x 128 values. Below, K', N' and
// W' count blocks. Both operands have the summed axis contiguous:
//
//             lhs          lhs_scale  rhs          rhs_scale    out
//   product   [M, K]       [K', M]    [G, N, K]    [G, N', K']  [M, N]
//   wgrad     [M, K, 128]  [M, K]     [M, N, 128]  [M, N']      [G, K, N]
//
// In wgrad, M and the group sizes count blocks of 128 rows, as a cast writes them.
struct Params : grouped::Params {
  bool is_wgrad = false;
  bool is_general = false;  // Whether it needs more of the epilogue than SwiGLU, or has a float32 result.
  const float* lhs_scale = nullptr;
  const float* rhs_scale = nullptr;

  // Then SwiGLU's result goes to `cast_out`, as [M, N] and [N', M], and there is no `out`. N is a multiple of
  // 128.
  bool casts_out = false;
  CastResult cast_out;
};

// Quantises a matrix [M, W] of grouped rows. For wgrad it cuts each group into blocks of 128 rows, the last
// filled up with zeros, and transposes each block. Nothing is written for a row of no group.
//
// With a `gradient`, `in` is the cotangent of row_weights * activation(preactivation). Then `wgrad_lhs` holds
// that product, and the other two hold the preactivation's cotangent.
struct CastParams {
  int m = 0, width = 0, groups = 0;
  int blocks = 0;  // B, which is at least M / 128 + G.
  grouped::GroupSizes group_sizes;
  grouped::Gather gather;
  const void* in = nullptr;

  // Here d_row_weights is [W', M], with a sum for each block of columns, and d_preactivation is optional.
  bool has_gradient = false;
  grouped::ActivationGradient gradient;

  CastResult rows;                  // [M, W] and [W', M]: a product's lhs.
  CastResult wgrad_lhs;             // [B, W, 128] and [B, W]
  CastResult wgrad_rhs;             // [B, W, 128] and [B, W']
  int32_t* block_counts = nullptr;  // [G]: wgrad's group sizes.

  int32_t* group_starts = nullptr;  // The workspace.
};

}  // namespace jfa::scaled

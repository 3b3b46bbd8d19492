// The arguments of the kernels around the expert layer's products. T tokens each make k choices among E
// experts, and choice t * k + i is token t's i-th. Arrays have a leading batch axis that is not shown.
#pragma once

#include <cstdint>

#include "grouped_gemm/gating.h"

namespace jfa::experts {

// Each token's k highest scores, best first. Ties go to the lower expert, as in jax.lax.top_k.
struct TopKParams {
  static constexpr int kMostExperts = 1024;  // A warp holds a token's scores in registers.

  int64_t tokens;  // Of the whole batch.
  int num_experts, top_k;
  const float* scores;  // [T, E]
  int32_t* experts;     // [T, k]
};

// A stable sort of the choices by expert. Any id outside 0 to E - 1 counts as E, and so comes last.
struct SortParams {
  static constexpr int kMostExperts = 1024;  // Each warp has a counter for each in shared memory.

  int batch, num_choices, num_experts, num_rows;
  const int32_t* experts;  // [T * k]
  int32_t* group_sizes;    // [E]
  int32_t* choices;        // [R]: each row's choice, for the first R rows.
  int32_t* rows;           // [T * k]: each choice's row.
  int32_t* block_counts;   // Workspace, [blocks, E + 1].
};

// Moves rows between tokens and their sorted copies. An index outside 0 to R - 1 is skipped.
//
//   dispatch:  out[rows[t, i]] = in[t]                     in [T, D], out [R, D]
//   combine:   out[t] = sum(weights[t, i] in[rows[t, i]])  in [R, D], out [T, D]
struct MoveParams {
  int batch, tokens, top_k, num_rows, width;
  const void* in;
  const int32_t* rows;   // [T, k]
  const float* weights;  // [T, k], or null for ones.
  void* out;
};

constexpr int kScaleBlock = 128;

// out[c] = activation(lhs[c / copies] rhs[e] + bias[e]), where choice c has expert e.
struct DecodeProduct {
  int copies, depth, width;
  grouped::Gating gating;  // If it is gated, rhs and bias have 2N columns.
  const void* lhs;         // [T * k / copies, K]
  const void* rhs;         // [E, K, N]
  const void* bias;        // [E, N], or null.
  void* out;               // [T * k, N]
  const float* scale;      // For rhs in float8_e4m3fn, one for each block of kScaleBlock squared. Else null.
};

// Both products for a few choices, unsorted and with no batch axis. An id outside 0 to E - 1 gives zeros.
struct DecodeParams {
  int num_choices, num_experts;
  const int32_t* experts;  // [T * k]
  DecodeProduct up, down;  // The result of `up`, which `down` reads, is the workspace.
};

}  // namespace jfa::experts

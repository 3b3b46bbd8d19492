// The arguments of the KDA kernels. B is the batch, H the value heads, T the tokens, D the head dimension and
// C the tokens of a chunk. Shapes are in memory order; an absent option is a null pointer.
//
// In a chunk with incoming state S, let D_ij be the decay of each channel from token j to token i. Then
//
//   A_ij = sum(k_i k_j D_ij), for i > j              P_ij = sum(q_i k_j D_ij), for i >= j
//   E  = (I + A beta)^-1 (V - (K from the start) S)  each token's error, v - k S
//   U  = beta E                                      the pseudo-values that the tokens write
//   O  = (Q from the start) S + P U
//   S' = (S over the chunk) + (K to the end)^T U
//
// where "from the start", "to the end" and "over the chunk" are decays. This is the WY form: with
// W = beta (I + A beta)^-1 (K from the start), U is its value at S = 0, less W S. The kernels never store W.
// They multiply S by its last factor, `w_keys`, and apply the inverse afterwards. Going back,
//
//   dU = P^T dO + (K to the end) dS',  Y = (I + beta A)^-T dU
//   dV = beta Y,  d_beta = sum(Y E),  dP = dO U^T,  dA = -dV U^T
//   dS = (dS' over the chunk) + (Q from the start)^T dO - (K from the start)^T dV
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace jfa::kda {

constexpr int kChunk = 32;

// The matrices of a chunk that do not depend on the state.
enum Matrix {
  kScores,           // P
  kForwardInverse,   // (I + A beta)^-1
  kBackwardInverse,  // (I + beta A)^-1
  kMatrices
};

// Which pieces of a row a launch takes. The first is the one at which a scan in its direction starts.
enum class Share { kAll, kFirst, kRest };

struct Params {
  int batch, heads, key_heads, length;
  int group;       // heads / key_heads. Head h reads head h / group of q and k.
  bool one_decay;  // Whether g and d_g are [B, T, H].
  float scale;
  const void *q, *k;           // [B, T, key_heads, D]
  const void* v;               // [B, T, H, D]
  const float* g;              // [B, T, H, D]: the log decay. Where a segment starts, its exp is 0.
  const float* beta;           // [B, T, H]
  const float* initial_state;  // [B, H, D, D], or [B, segments, H, D, D]
  float* matrices;             // Workspace, [B, H, chunks, kMatrices, C, C], if the scans read any.

  // How a row is cut. The scans read these through pieces.h.
  bool only_summarises;  // The whole row, for a sequence that is split over devices.
  int pieces;            // In a row.
  Share share;
  int segments;                 // Those with states of their own, or 0.
  const int32_t* segment_ends;  // [B, key_heads, segments]
  float* after_piece;           // Workspace, [B, H, pieces, D, D]: the state.
  float* d_before_piece;        // Likewise: the state's gradient.
  float* piece_transitions;     // Likewise: M.

  // The forward pass alone. A call that only summarises has a `transition` in place of `out`.
  void* out;
  float* final_state;
  float* transition;  // [B, H, D, D]: the whole row's M.

  // The backward pass alone. Each gradient is shaped as its array is, but d_q and d_k are [B, T, H, D], and
  // Python sums a group's. A call that only summarises has `d_initial_state` and no other.
  const void* d_out;
  const float* d_final_state;
  void *d_q, *d_k, *d_v;
  float *d_g, *d_beta, *d_initial_state;
  float *errors, *solved_d_u;   // Workspace, [B, H, chunks, C, D]: E and Y.
  uint32_t *states, *d_states;  // Workspace, [B, H, chunks, D * D / 2]: S and dS', in pairs of bfloat16.

  JFA_HOST_DEVICE int chunks() const { return divide_up(length, kChunk); }
};

}  // namespace jfa::kda

// The arguments of the KDA kernels. B is the batch, H the heads, T the tokens, D the head dimension and C the
// tokens of a chunk. Shapes are in memory order; an absent option is a null pointer.
//
// In a chunk with incoming state S, let D_ij be the decay of each channel from token j to token i. Then
//
//   A_ij = sum(k_i k_j D_ij), for i > j              P_ij = sum(q_i k_j D_ij), for i >= j
//   E  = (I + A beta)^-1 (V - (K from the start) S)  each token's error, v - k S
//   N  = beta E                                      what it writes
//   O  = (Q from the start) S + P N
//   S' = (S over the chunk) + (K to the end)^T N
//
// where "from the start", "to the end" and "over the chunk" are decays. Going back,
//
//   Y  = (I + beta A)^-T (P^T dO + (K to the end) dS')
//   dV = beta Y,  d_beta = sum(Y E),  dP = dO N^T,  dA = -dV N^T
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

struct Params {
  int batch, heads, length;
  float scale;
  const void *q, *k, *v;       // [B, T, H, D]
  const float* g;              // [B, T, H, D]: so low where a segment starts that its exp is 0.
  const float* beta;           // [B, T, H]
  const float* initial_state;  // [B, H, D, D]
  float* matrices;             // Scratch, [B, H, chunks, kMatrices, C, C].

  // The forward pass alone.
  void* out;
  float* final_state;

  // The backward pass alone. Each gradient is shaped as its array is.
  const void* d_out;
  const float* d_final_state;
  void *d_q, *d_k, *d_v;
  float *d_g, *d_beta, *d_initial_state;
  float *errors, *d_writes;     // Scratch, [B, H, chunks, C, D]: E and Y.
  uint32_t *states, *d_states;  // Scratch, [B, H, chunks, D * D / 2]: S and dS', in pairs of bfloat16.

  JFA_HOST_DEVICE int chunks() const { return divide_up(length, kChunk); }
};

}  // namespace jfa::kda

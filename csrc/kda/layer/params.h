// The arguments of the kernels around the recurrence in KimiDeltaAttention. Shapes are in memory order.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace jfa::kda {

constexpr int kTaps = 4;

// out = silu(the causal convolution of x), which may then be divided by each head's norm.
struct ConvolutionParams {
  int batch, heads, length, dim;
  int runs;  // Into how many equal runs of tokens a row is cut.
  bool normalises;
  float epsilon;             // Added to the squared norm.
  const void* x;             // [B, T, H, D]
  const float* kernel;       // [B, H, kTaps, D]. The last tap takes the token itself.
  const int32_t* positions;  // [B, H, T]: how many tokens a tap may reach back.

  // The forward pass alone.
  void* out;

  // The backward pass alone.
  const void* d_out;
  void* d_x;
  float* d_kernel;  // [B, H, runs, kTaps, D]: each run's share.
};

}  // namespace jfa::kda

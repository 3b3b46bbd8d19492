// The arguments of one quantisation. The array is seen as [A, R, H, C], in blocks of (1, rows, 1, columns).
// The last block along R or C may be short.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace jfa::quantize {

constexpr int kRun = 8;  // A thread moves runs of this many adjacent values. It divides C and `columns`.
constexpr int kThreads = 256;
constexpr int kChunkRuns = 8 * kThreads;  // How many runs a CTA can hold.
constexpr int kTransposedSide = 128;      // Only square blocks of this size can be transposed.

// What the CTAs that share a block know of it so far.
struct Tally {
  uint32_t largest;  // The bits of a magnitude, which have its order.
  uint32_t chunks;
};

struct Params {
  int a, r, h, c;
  int rows, columns;
  int blocks_down, blocks_across;  // Along R and C.
  const void* x;
  uint8_t* qvalue;    // Like x. It may be null beside qvalue_t.
  uint8_t* qvalue_t;  // [A, C, R], for H = 1; or null.
  float* scale;       // [A, blocks_down, H, blocks_across]
  Tally* tallies;     // The workspace, like scale.

  JFA_HOST_DEVICE int64_t blocks() const { return int64_t{a} * blocks_down * h * blocks_across; }
  JFA_HOST_DEVICE int64_t block_runs() const { return int64_t{rows} * (columns / kRun); }
  JFA_HOST_DEVICE int block_chunks() const { return divide_up(block_runs(), kChunkRuns); }
};

}  // namespace jfa::quantize

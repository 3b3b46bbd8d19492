// The columns of attention's tables of kernels. kernels.cmake has the rows.
#pragma once

#include "attention/decode/params.h"
#include "attention/params.h"
#include "runtime/gpu.h"

namespace jfa::attention {

struct ForwardRow {
  enum class Kind {
    kTiled,   // A tile is some queries of one head.
    kDecode,  // A tile is all the queries of a KV head (packed GQA), on one split of the keys (split-KV).
    kFp8,     // As kTiled, on e4m3 operands. `dtype` is the output's.
  };

  Family family;
  DType dtype;
  Kind kind;
  Features features;
  int key_dim, value_dim;  // The largest that it serves.
  int tile_queries, block_keys;
  int stages = 1;     // Of keys, and as many of values.
  int speed = 100;    // On full tiles, in percent of a row with 128 queries.
  int from_keys = 0;  // It has that speed only where a query sees at least so many keys.
  int warps = 0;      // sm80 only.
};

struct BackwardRow {
  enum class Kind {
    kFused,      // Tiles of keys make dK and dV, and add their shares of dQ to an accumulator.
    kTwoKernel,  // Tiles of queries make dQ, and then tiles of keys make dK and dV.
  };

  Family family;
  DType dtype;
  Kind kind;
  Features features;
  int key_dim, value_dim;
  int tile_keys, block_queries;

  // sm90 only.
  int stages = 0, d_out_stages = 0;
  int pairs_ahead = 0;   // Of lse and delta, read into registers early. See SharedColumnValues.
  int held_columns = 0;  // Of V, kept in registers rather than read from shared memory at each step.
  int dq_tile_queries = 0, dq_stages = 0;
  int up_to_keys = 0;  // Two kernels beat one while a query sees at most so many keys, without GQA.

  // sm80 only.
  int warps = 0;
  int strip_queries = 0;  // dK, dV and V fill most registers, so a block's scores are made in strips.
};

// Registers allow 8 warps of an sm80 kernel on an SM. An sm90 kernel has one CTA on each.
constexpr int ctas_per_multiprocessor(const auto& row) {
  return row.family == Family::kSm80 ? 8 / row.warps : 1;
}

}  // namespace jfa::attention

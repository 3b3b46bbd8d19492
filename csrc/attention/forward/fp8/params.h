// The arguments and the workspace of the forward pass in FP8.
#pragma once

#include "attention/workspace.h"

namespace jfa::attention::fp8 {

// Query, key and value are e4m3, and `problem.dtype` is the output's. A stored number stands for itself times
// its head's scale, which may have any sign. A null scale is 1.
struct Params : ForwardParams {
  const float* query_scale;              // [B, H, G]
  const float *key_scale, *value_scale;  // [B, H]
};

// A tile's keys are summed in runs, and runs in sweeps: see carried_rows.cuh.
constexpr int kRunKeys = 1024, kSweepRuns = 32;

constexpr int blocks_in_run(const ForwardRow& row) { return kRunKeys / row.block_keys; }

// The float32 means of a warp's 16 rows, with a max and a sum for each.
constexpr int swept_bytes(const ForwardRow& row) { return 16 * (row.value_dim + 2) * 4; }

struct Workspace : ForwardWorkspace {
  int key_blocks;          // Of a head.
  uint8_t* turned_values;  // [B, H, key_blocks] of TurnedValues.
  char* swept_rows;        // [CTAs, consumer warps] of SweptRows, if a tile may have several sweeps.

  Workspace(WorkspaceCursor& cursor, const Problem& p, const ForwardRow& row, int multiprocessors)
      : ForwardWorkspace(cursor, p, row, 1), key_blocks(divide_up(p.keys, row.block_keys)) {
    const int64_t kv_heads = int64_t{p.batch} * p.kv_heads;
    const int64_t tiles = kv_heads * p.heads_per_kv * divide_up(p.queries, row.tile_queries);
    const int64_t warps = smaller<int64_t>(tiles, multiprocessors) * (row.tile_queries / 16);
    turned_values = cursor.take<uint8_t>(kv_heads * key_blocks * row.block_keys * row.value_dim);
    swept_rows =
        cursor.take<char>(key_blocks > kSweepRuns * blocks_in_run(row) ? warps * swept_bytes(row) : 0);
  }
};

// Moves a tile's blocks onto the grid on which the values are turned, which starts at key 0.
JFA_HOST_DEVICE void align_blocks(Tile& tile, int tile_queries, int block_keys) {
  const Range seen = tile.band.seen_by_any({tile.first_row, tile.first_row + tile_queries});
  tile.cover(seen.empty() ? Range{0, block_keys} : Range{seen.begin, round_up(seen.end, block_keys)},
             block_keys);
}

}  // namespace jfa::attention::fp8

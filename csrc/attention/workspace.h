// The layout of attention's workspace. It holds only the arrays that the chosen kernel uses on this problem.
#pragma once

#include "attention/rows.h"
#include "attention/schedule/backward.h"
#include "runtime/workspace.h"

namespace jfa::attention {

// For the tiles of `rows` rows in each batch entry. No tile has fewer than 64, and shifting them adds one.
inline int64_t count_segment_ranges(const Problem& p, int rows) {
  return p.query_segments ? int64_t{p.batch} * (divide_up(rows, 64) + 1) : 0;
}

struct ForwardWorkspace {
  int* claimed_tiles;
  SegmentRange* segment_ranges;  // [B, tiles]
  float* partial_max;            // [B, H, splits, T G]
  float* partial_sum;            // Likewise.
  float* partial_out;            // [B, H, splits, T G, the kernel's value_dim]

  ForwardWorkspace(WorkspaceCursor& cursor, const Problem& p, const ForwardRow& row, int kv_splits) {
    const int64_t partial_rows = kv_splits > 1 ? int64_t{p.batch} * p.heads() * p.queries * kv_splits : 0;
    claimed_tiles = cursor.take<int>(1);
    segment_ranges = cursor.take<SegmentRange>(
        row.kind == ForwardRow::Kind::kTiled ? count_segment_ranges(p, p.queries) : 0);
    partial_max = cursor.take<float>(partial_rows);
    partial_sum = cursor.take<float>(partial_rows);
    partial_out = cursor.take<float>(partial_rows * row.value_dim);
  }
};

struct BackwardWorkspace {
  static constexpr int kMaxDqAdders = 8;  // The warps of a tile that add to dQ's accumulator.

  // These must start at zero. They lie together, in `zeroed_vectors` of 16 bytes from the first on.
  int *claimed_dk_tiles, *claimed_dv_tiles, *claimed_dq_tiles;  // A counter for each kernel's scheduler.
  int* claimed_spans;                                           // For DqKeeper, as are the next two.
  int *tiles_zeroed, *tiles_added;                              // [B, H, head splits]
  int* dq_semaphores;                                           // [B, H, tiles, adders]: see DqSemaphore.
  float* dkv_accumulator;  // [B, S, H, 2, dim], where a KV head's query heads are split among tiles.
  int64_t zeroed_vectors;

  SegmentRange* segment_ranges;  // [B, tiles]
  float *offset, *lse;           // [B, H, G, slots]: see RowStatistics.
  float* delta;                  // [B, H, G, slots]: out . d_out - d_lse
  uint32_t* dropout_seeds;       // [B, H, G, slots]
  float* dq_accumulator;         // See DqAccumulator.

  BackwardWorkspace(WorkspaceCursor& cursor, const BackwardParams& params, const BackwardRow& row,
                    int head_splits) {
    const Problem& p = params.problem;
    const bool fused = row.kind == BackwardRow::Kind::kFused;
    const int64_t kv_heads = int64_t{p.batch} * p.kv_heads;
    const int64_t slots = kv_heads * p.heads_per_kv * slot_count(p.queries);
    const int64_t tiles = kv_heads * BackwardSchedule::count_positions(p, row.tile_keys);

    claimed_dk_tiles = cursor.take<int>(1);
    claimed_dv_tiles = cursor.take<int>(1);
    claimed_dq_tiles = cursor.take<int>(!fused);
    claimed_spans = cursor.take<int>(fused);
    tiles_zeroed = cursor.take<int>(fused ? kv_heads * head_splits : 0);
    tiles_added = cursor.take<int>(fused ? kv_heads * head_splits : 0);
    dq_semaphores = cursor.take<int>(fused && params.reproducible ? tiles * kMaxDqAdders : 0);
    dkv_accumulator = cursor.take<float>(head_splits > 1 ? kv_heads * p.keys * 2 * row.key_dim : 0);
    zeroed_vectors = cursor.bytes() / 16;

    segment_ranges = cursor.take<SegmentRange>(count_segment_ranges(p, larger(p.queries, p.keys)));
    offset = cursor.take<float>(slots);
    lse = cursor.take<float>(slots);
    delta = cursor.take<float>(slots);
    dropout_seeds = cursor.take<uint32_t>(p.dropout_rows ? slots : 0);
    dq_accumulator = cursor.take<float>(fused ? slots * row.key_dim : 0);
  }
};

}  // namespace jfa::attention

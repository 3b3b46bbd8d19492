// The layout of attention's workspace. It holds only the arrays that the chosen kernel uses on this problem.
#pragma once

#include "attention/rows.h"
#include "attention/schedule/backward.h"
#include "attention/schedule/forward.h"
#include "runtime/workspace.h"

namespace jfa::attention {

// A dense mask as a BlockMask. An axis along which it is broadcast counts as one query or key.
struct PackedMask {
  static constexpr int kFirstOwn =
      2;  // After the empty and the full bitmap, there is room for every block's.

  int queries, keys;
  int64_t count;      // Of blocks.
  int32_t* blocks;    // [matrices, query blocks, key blocks]
  uint64_t* bitmaps;  // [kFirstOwn + count, 64]

  PackedMask(WorkspaceCursor& cursor, const Problem& p)
      : queries(p.dense_mask.query_stride ? p.queries : 1),
        keys(p.dense_mask.key_stride ? p.keys : 1),
        count(p.dense_matrices * query_blocks() * key_blocks()),
        blocks(cursor.take<int32_t>(count)),
        bitmaps(cursor.take<uint64_t>(count ? (kFirstOwn + count) * BlockMask::kSize : 0)) {}

  JFA_HOST_DEVICE int query_blocks() const { return divide_up(queries, BlockMask::kSize); }
  JFA_HOST_DEVICE int key_blocks() const { return divide_up(keys, BlockMask::kSize); }

  BlockMask as_block_mask(const Problem& p) const {
    Pairwise table = p.dense_mask;
    auto rescale = [&](int64_t& stride) { stride = stride / queries / keys * query_blocks() * key_blocks(); };
    for (int64_t& stride : table.batch_strides) rescale(stride);
    rescale(table.kv_head_stride);
    rescale(table.query_head_stride);
    table.query_stride = queries > 1 ? key_blocks() : 0;
    table.data = blocks;
    return {table, bitmaps, int(kFirstOwn + count), BlockMask::kSize};
  }
};

// Sorting a few tiles saves less time than its kernel takes.
constexpr int kFewestSortedPositions = 8;

// For the tiles of queries of one batch entry.
inline int count_segment_ranges(const Problem& p, Family family, int tile_queries) {
  return divide_up(p.queries, tile_queries) * ForwardSchedule::count_parts(p, family, tile_queries);
}

struct ForwardWorkspace {
  int* claimed_tiles;
  SegmentRange* segment_ranges;  // [B, positions, parts]
  float* partial_max;            // [B, H, splits, T G]
  float* partial_sum;            // Likewise.
  float* partial_out;            // [B, H, splits, T G, the kernel's value_dim]
  PackedMask packed_mask;
  BlockLists block_lists;

  ForwardWorkspace(WorkspaceCursor& cursor, const Problem& p, const ForwardRow& row, int kv_splits)
      : packed_mask(cursor, p), block_lists(make_lists(cursor, p, row, kv_splits)) {
    const int64_t partial_rows = kv_splits > 1 ? int64_t{p.batch} * p.heads() * p.queries * kv_splits : 0;
    claimed_tiles = cursor.take<int>(1);
    segment_ranges =
        cursor.take<SegmentRange>(row.kind != ForwardRow::Kind::kDecode && p.query_segments
                                      ? p.batch * count_segment_ranges(p, row.family, row.tile_queries)
                                      : 0);
    partial_max = cursor.take<float>(partial_rows);
    partial_sum = cursor.take<float>(partial_rows);
    partial_out = cursor.take<float>(partial_rows * row.value_dim);
  }

 private:
  static BlockLists make_lists(WorkspaceCursor& cursor, const Problem& p, const ForwardRow& row,
                               int kv_splits) {
    const int blocks = divide_up(p.keys, row.block_keys), tiles = divide_up(p.queries, row.tile_queries);
    if (row.kind == ForwardRow::Kind::kDecode)
      return {cursor, p, 1, kv_splits, divide_up(blocks, kv_splits), false};
    return {cursor, p, p.heads_per_kv, tiles, blocks, tiles >= kFewestSortedPositions};
  }
};

struct BackwardWorkspace {
  static constexpr int kMaxDqAdders = 8;  // The warps of a tile that add to dQ's accumulator.

  // These must start at zero. They lie together, in `zeroed_vectors` of 16 bytes from the first on.
  int *claimed_dk_tiles, *claimed_dv_tiles, *claimed_dq_tiles;  // A counter for each kernel's scheduler.
  int* claimed_spans;                                           // For DqKeeper, as are the next two.
  int *tiles_zeroed, *tiles_added;                              // [B, H, head splits]
  int* dq_semaphores;  // [B, H, head splits, tiles, adders]: see DqSemaphore.
  // [copies, B, S, H, the kernel's key_dim + value_dim], where a KV head's query heads are split among tiles.
  // For a reproducible sum, each split has a copy of its own.
  float* dkv_accumulator;
  int dkv_copies;
  int64_t zeroed_vectors;

  SegmentRange* segment_ranges;  // [B, positions, parts]
  float *offset, *lse;           // [B, H, G, slots]: see RowStatistics.
  float* delta;                  // [B, H, G, slots]: out . d_out - d_lse
  uint32_t* dropout_seeds;       // [B, H, G, slots]
  float* dq_accumulator;         // See DqAccumulator.
  PackedMask packed_mask;
  BlockLists block_lists;

  BackwardWorkspace(WorkspaceCursor& cursor, const BackwardParams& params, const BackwardRow& row,
                    int head_splits)
      : packed_mask(cursor, params.problem), block_lists(make_lists(cursor, params, row, head_splits)) {
    const Problem& p = params.problem;
    const int64_t unzeroed_bytes = cursor.bytes();
    const bool fused = row.kind == BackwardRow::Kind::kFused;
    const int64_t kv_heads = int64_t{p.batch} * p.kv_heads;
    const int64_t slots = kv_heads * p.heads_per_kv * slot_count(p.queries);
    const int positions = BackwardSchedule::count_positions(p, row.tile_keys);
    const int64_t tiles = kv_heads * head_splits * positions;

    claimed_dk_tiles = cursor.take<int>(1);
    claimed_dv_tiles = cursor.take<int>(1);
    claimed_dq_tiles = cursor.take<int>(!fused);
    claimed_spans = cursor.take<int>(fused);
    tiles_zeroed = cursor.take<int>(fused ? kv_heads * head_splits : 0);
    tiles_added = cursor.take<int>(fused ? kv_heads * head_splits : 0);
    dq_semaphores = cursor.take<int>(fused && params.reproducible ? tiles * kMaxDqAdders : 0);
    dkv_copies = head_splits == 1 ? 0 : params.reproducible ? head_splits : 1;
    dkv_accumulator = cursor.take<float>(dkv_copies * kv_heads * p.keys * (row.key_dim + row.value_dim));
    zeroed_vectors = (cursor.bytes() - unzeroed_bytes) / 16;

    const int ranges = larger(positions * BackwardSchedule::count_parts(params, row),
                              fused ? 0 : count_segment_ranges(p, row.family, row.dq_tile_queries));
    segment_ranges = cursor.take<SegmentRange>(p.query_segments ? p.batch * ranges : 0);
    offset = cursor.take<float>(slots);
    lse = cursor.take<float>(slots);
    delta = cursor.take<float>(slots);
    dropout_seeds = cursor.take<uint32_t>(p.dropout_rows ? slots : 0);
    dq_accumulator = cursor.take<float>(fused ? slots * row.key_dim : 0);
  }

 private:
  // DqSemaphore needs the tiles in their own order.
  static BlockLists make_lists(WorkspaceCursor& cursor, const BackwardParams& params, const BackwardRow& row,
                               int head_splits) {
    const Problem& p = params.problem;
    const int tiles = BackwardSchedule::count_positions(p, row.tile_keys);
    return {cursor,
            p,
            head_splits,
            tiles,
            divide_up(p.queries, row.block_queries),
            p.has_mask() && tiles >= kFewestSortedPositions && !params.reproducible};
  }
};

}  // namespace jfa::attention

// The layout of the scratch buffer, which XLA allocates as int32[B, H, words] and leaves dirty. Its size may
// not depend on B or H, since sharding changes those after the size is fixed.
#pragma once

#include "attention/schedule/band.h"

namespace jfa::attention {

// Decoding packs all queries of a key head into one tile, and splits the keys among SMs.
constexpr int kDecodeRows = 64;
inline bool is_decoding(int64_t heads_per_kv, int64_t queries) {
  return heads_per_kv * queries <= kDecodeRows;
}
inline int max_key_splits(int keys) { return clamped(keys / 512, 1, 128); }

// The backward pass keeps its per-query arrays in slots: query i has slot i + slot_shift(). The shift ends
// the live queries on a multiple of 8, and leaves a margin in front for a block that starts before query 0.
constexpr int kSlotMargin = 128;
JFA_HOST_DEVICE int slot_shift(int query_length) { return kSlotMargin + (-query_length & 7); }
JFA_HOST_DEVICE int slot_count(int queries) { return kSlotMargin + round_up(queries + 7, 8); }

// Hands out one array after another, each of so many elements per key head.
class WorkspaceCursor {
 public:
  WorkspaceCursor(int32_t* base, int64_t heads) : base_(base), heads_(heads) {}

  template <class T>
  T* take(int64_t count_per_head) {
    T* array = base_ ? reinterpret_cast<T*>(base_ + heads_ * words_) : nullptr;
    words_ += round_up(count_per_head * int64_t(sizeof(T) / 4), 32);
    return array;
  }

  int64_t words_per_head() const { return words_; }

 private:
  int32_t* base_;
  int64_t heads_, words_ = 0;
};

// No tile has fewer than 64 rows, and shifting the tiles adds at most one.
inline int max_tiles(int rows) { return divide_up(rows, 64) + 1; }

struct ForwardWorkspace {
  int* claimed_tiles;
  SegmentRange* segment_ranges;  // [B, tiles]
  float* partial_max;            // [B, H, splits, T G]
  float* partial_sum;            // Likewise.
  float* partial_out;            // [B, H, splits, T G, kernel_dim]

  ForwardWorkspace(WorkspaceCursor& cursor, int heads_per_kv, int queries, int keys, int kernel_dim) {
    const int64_t partial_rows =
        is_decoding(heads_per_kv, queries) ? max_key_splits(keys) * heads_per_kv * queries : 0;
    claimed_tiles = cursor.take<int>(1);
    segment_ranges = cursor.take<SegmentRange>(max_tiles(queries));
    partial_max = cursor.take<float>(partial_rows);
    partial_sum = cursor.take<float>(partial_rows);
    partial_out = cursor.take<float>(partial_rows * kernel_dim);
  }
};

struct BackwardWorkspace {
  static constexpr int kAddersPerTile = 8;

  // These start at zero and lie together, up to `reaches`.
  int* claimed_tiles;      // One for each pass.
  int* claimed_spans;      // Of d_query's sums, by the warps that round them during a pass.
  int* tiles_zeroed;       // [B, H, parts]: how many tiles have cleared their part of these sums,
  int* tiles_added;        // and how many have finished adding to them.
  int* progress;           // [B, H, tiles, adders]: how far each has come with its share of d_query.
  float* dkv_accumulator;  // [B, S, H, 2, kernel_dim], used only if several tiles share a key head's group.

  SegmentRange* segment_ranges;  // [B, tiles]
  float *offset, *lse;           // [B, H, G, slots]: see RowStatistics.
  float* delta;                  // [B, H, G, slots]: out . d_out - d_lse
  uint32_t* dropout_seeds;       // [B, H, G, slots]
  float* d_query;  // [B, H, G, kernel_dim / 16, slots / 8, 128]: transposed 16 x 8 pieces in register order.

  BackwardWorkspace(WorkspaceCursor& cursor, int heads_per_kv, int queries, int keys, int kernel_dim) {
    const int64_t slots = int64_t{heads_per_kv} * slot_count(queries);
    claimed_tiles = cursor.take<int>(3);
    claimed_spans = cursor.take<int>(1);
    tiles_zeroed = cursor.take<int>(heads_per_kv);
    tiles_added = cursor.take<int>(heads_per_kv);
    progress = cursor.take<int>(int64_t{max_tiles(keys)} * kAddersPerTile);
    dkv_accumulator = cursor.take<float>(heads_per_kv > 1 ? int64_t{keys} * 2 * kernel_dim : 0);
    segment_ranges = cursor.take<SegmentRange>(max_tiles(larger(queries, keys)));
    offset = cursor.take<float>(slots);
    lse = cursor.take<float>(slots);
    delta = cursor.take<float>(slots);
    dropout_seeds = cursor.take<uint32_t>(slots);
    d_query = cursor.take<float>(slots * kernel_dim);
  }
};

template <class Scratch>
Scratch lay_out_workspace(int32_t* base, const Problem& problem, int kernel_dim) {
  WorkspaceCursor cursor(base, int64_t{problem.batch} * problem.kv_heads);
  return Scratch(cursor, problem.heads_per_kv, problem.queries, problem.keys, kernel_dim);
}

inline int64_t workspace_words(bool backward, int heads_per_kv, int queries, int keys, int kernel_dim) {
  WorkspaceCursor cursor(nullptr, 1);
  if (backward) {
    BackwardWorkspace(cursor, heads_per_kv, queries, keys, kernel_dim);
  } else {
    ForwardWorkspace(cursor, heads_per_kv, queries, keys, kernel_dim);
  }
  return cursor.words_per_head();
}

}  // namespace jfa::attention

// The layout of the scratch buffer, which XLA allocates as int32[B, H, words] and leaves dirty. Its size may
// not depend on B or H, since sharding changes those after the size is fixed.
#pragma once

#include "attention/band.h"

namespace jfa::attention {

// Decoding packs all queries of a key head into one tile, and splits the keys among SMs.
constexpr int kDecodeRows = 64;
inline bool is_decoding(int64_t group, int64_t queries) { return group * queries <= kDecodeRows; }
inline int max_key_splits(int keys) { return clamped(keys / 512, 1, 128); }

// The backward pass keeps its per-query arrays in slots: query i has slot i + slot_shift(). The shift ends
// the live queries on a multiple of 8, and leaves a margin in front for a block that starts before query 0.
constexpr int kSlotMargin = 128;
JFA_HOST_DEVICE int slot_shift(int query_length) { return kSlotMargin + (-query_length & 7); }
JFA_HOST_DEVICE int slot_count(int queries) { return kSlotMargin + round_up(queries + 7, 8); }

// Hands out one array after another, each of so many elements per key head.
class ScratchCursor {
 public:
  ScratchCursor(int32_t* base, int64_t heads) : base_(base), heads_(heads) {}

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

struct ForwardScratch {
  int* claimed_tiles;
  Reach* reaches;      // [B, tiles]
  float* partial_max;  // [B, H, splits, T G]
  float* partial_sum;  // Likewise.
  float* partial_out;  // [B, H, splits, T G, kernel_dim]

  ForwardScratch(ScratchCursor& cursor, int group, int queries, int keys, int kernel_dim) {
    const int64_t partial_rows = is_decoding(group, queries) ? max_key_splits(keys) * group * queries : 0;
    claimed_tiles = cursor.take<int>(1);
    reaches = cursor.take<Reach>(max_tiles(queries));
    partial_max = cursor.take<float>(partial_rows);
    partial_sum = cursor.take<float>(partial_rows);
    partial_out = cursor.take<float>(partial_rows * kernel_dim);
  }
};

struct BackwardScratch {
  static constexpr int kAddersPerTile = 8;

  // These start at zero and lie together, up to `reaches`.
  int* claimed_tiles;   // One for each pass.
  int* claimed_runs;    // Of d_query's sums, by the warps that round them during a pass.
  int* tiles_cleared;   // [B, H, parts]: how many tiles have cleared their part of these sums,
  int* tiles_added;     // and how many have finished adding to them.
  int* progress;        // [B, H, tiles, adders]: how far each has come with its share of d_query.
  float* d_key_values;  // [B, S, H, 2, kernel_dim], used only if several tiles share a key head's group.

  Reach* reaches;           // [B, tiles]
  float *offset, *lse;      // [B, H, G, slots]: see RowStatistics.
  float* delta;             // [B, H, G, slots]: out . d_out - d_lse
  uint32_t* dropout_words;  // [B, H, G, slots]
  float* d_query;  // [B, H, G, kernel_dim / 16, slots / 8, 128]: transposed 16 x 8 pieces in register order.

  BackwardScratch(ScratchCursor& cursor, int group, int queries, int keys, int kernel_dim) {
    const int64_t slots = int64_t{group} * slot_count(queries);
    claimed_tiles = cursor.take<int>(3);
    claimed_runs = cursor.take<int>(1);
    tiles_cleared = cursor.take<int>(group);
    tiles_added = cursor.take<int>(group);
    progress = cursor.take<int>(int64_t{max_tiles(keys)} * kAddersPerTile);
    d_key_values = cursor.take<float>(group > 1 ? int64_t{keys} * 2 * kernel_dim : 0);
    reaches = cursor.take<Reach>(max_tiles(larger(queries, keys)));
    offset = cursor.take<float>(slots);
    lse = cursor.take<float>(slots);
    delta = cursor.take<float>(slots);
    dropout_words = cursor.take<uint32_t>(slots);
    d_query = cursor.take<float>(slots * kernel_dim);
  }
};

template <class Scratch>
Scratch lay_out_scratch(int32_t* base, const Problem& problem, int kernel_dim) {
  ScratchCursor cursor(base, int64_t{problem.batch} * problem.kv_heads);
  return Scratch(cursor, problem.group, problem.queries, problem.keys, kernel_dim);
}

inline int64_t scratch_words(bool backward, int group, int queries, int keys, int kernel_dim) {
  ScratchCursor cursor(nullptr, 1);
  if (backward) {
    BackwardScratch(cursor, group, queries, keys, kernel_dim);
  } else {
    ForwardScratch(cursor, group, queries, keys, kernel_dim);
  }
  return cursor.words_per_head();
}

}  // namespace jfa::attention

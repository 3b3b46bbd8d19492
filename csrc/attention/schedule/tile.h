// A tile is the rows that stay on chip while the columns that they see stream past in blocks, from the last
// block to the first. Rows are queries in the forward pass, and keys in the backward pass.
#pragma once

#include "attention/schedule/band.h"

namespace jfa::attention {

constexpr int kMaxConsumers = 3;  // Each takes 64 rows of a tile.

struct alignas(16) Tile {
  int batch, kv_head;
  Range query_heads;  // Which of the KV head's query heads.
  int position;       // Among the tiles of these heads.
  int first_row;      // May be negative.
  Band band;
  bool compare_segments;
  // Blocks count back from columns_end, so that none holds a column past its length, whatever lies there. The
  // last may start below 0, where TMA reads zeros. A tile that sees nothing has one such block.
  int columns_end, blocks;
  Range unmasked[kMaxConsumers];                 // For each 64 rows, the columns that need no mask.
  int64_t bias_start, mask_start, d_bias_start;  // Where this KV head starts in each; general kernels only.
  int slot_shift;                                // Backward only: from a query to its slot in the workspace.

  Tile() = default;

  // `head` indexes [B, H].
  JFA_HOST_DEVICE Tile(const Problem& problem, unsigned head, Range query_heads, int position)
      : batch(head / problem.kv_heads),
        kv_head(head % problem.kv_heads),
        query_heads(query_heads),
        position(position),
        compare_segments(false) {}

  // For TileQueue. Every real tile has a block.
  JFA_HOST_DEVICE void mark_end() { blocks = 0; }
  JFA_HOST_DEVICE bool is_end() const { return blocks == 0; }

  JFA_HOST_DEVICE int steps() const { return blocks * query_heads.size(); }

  JFA_HOST_DEVICE int64_t start_in(const Pairwise& array, const Problem& problem) const {
    int64_t start = kv_head * array.kv_head_stride;
    unsigned rest = batch;
    for (int axis = array.data ? problem.batch_axes - 1 : -1; axis >= 0;
         rest /= problem.batch_shape[axis--]) {
      start += rest % problem.batch_shape[axis] * array.batch_strides[axis];
    }
    return start;
  }

  JFA_HOST_DEVICE void narrow(const SegmentRange& range) {
    band.columns = band.columns & range.columns;
    compare_segments = !range.exact;
  }

  JFA_HOST_DEVICE void cover(Range columns, int block_columns) {
    columns_end = columns.end;
    blocks = larger(divide_up(columns.size(), block_columns), 1);
  }

  // Rows outside `considered` count as seeing everything.
  JFA_HOST_DEVICE void find_unmasked(int consumers, Range considered) {
    for (int i = 0; i < consumers; ++i) {
      const Range rows = considered & Range{first_row + 64 * i, first_row + 64 * (i + 1)};
      unmasked[i] = rows.empty()       ? Range::everything()
                    : compare_segments ? Range{0, 0}
                                       : band.seen_by_all(rows);
    }
  }
};

}  // namespace jfa::attention

// How a problem is cut into tiles, and in which order the SMs take them. A tile is a run of rows that stays
// on chip while the columns it sees stream past in blocks, from the last to the first.
#pragma once

#include "attention/schedule/band.h"
#include "attention/workspace.h"

namespace jfa::attention {

constexpr int kMaxConsumers = 3;

struct alignas(16) Tile {
  int batch, kv_head;
  Range query_heads;  // Which of the key head's query heads.
  int position;       // Among the tiles of these heads.
  int first_row;      // May be negative.
  Band band;
  bool compare_segments;
  // Blocks count back from columns_end, so that none holds a column past its length, whatever lies there. The
  // last may start below 0, where TMA reads zeros. A tile that sees nothing has one such block.
  int columns_end, blocks;
  Range unmasked[kMaxConsumers];                 // For each 64 rows, the columns that need no mask.
  int64_t bias_start, mask_start, d_bias_start;  // Where this key head starts in each; general kernels only.
  int slot_shift;                                // Backward only: from a query to its slot in scratch.

  Tile() = default;

  // `head` indexes [B, H].
  JFA_HOST_DEVICE Tile(const Problem& problem, unsigned head, Range query_heads, int position)
      : batch(head / problem.kv_heads),
        kv_head(head % problem.kv_heads),
        query_heads(query_heads),
        position(position),
        compare_segments(false) {}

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

// Tiles of one head run side by side, so that what they share is still in L2. Where tiles differ in length
// the last few heads are interleaved: their long tiles then start early, and all SMs finish together on short
// ones.
struct TileOrder {
  int heads, tiles_per_head;
  int interleaved, tail_interleaved;  // How many heads are interleaved: at first, and at the end.

  struct Place {
    int head, tile;
  };

  // `head_bytes` is how much the tiles of a head share.
  static TileOrder make(int heads, int tiles_per_head, int multiprocessors, bool uneven, int64_t head_bytes) {
    // Two waves of tiles level the SMs best, but more than one pays only while its heads fit in L2.
    constexpr int64_t kCacheBytes = 34 << 20;
    const int one_wave = (multiprocessors + tiles_per_head / 2) / tiles_per_head;
    const int interleaved =
        clamped<int64_t>(kCacheBytes / head_bytes, one_wave, divide_up(2 * multiprocessors, tiles_per_head));
    return {heads, tiles_per_head, 1, uneven ? clamped(interleaved, 1, heads) : 1};
  }

  JFA_HOST_DEVICE int count() const { return heads * tiles_per_head; }

  JFA_HOST_DEVICE Place at(int index) const {
    const int head = unsigned(index) / tiles_per_head, tail = heads - tail_interleaved;
    const int first = head < tail ? unsigned(head) / interleaved * interleaved : tail;
    const unsigned width = head < tail ? smaller(interleaved, tail - first) : tail_interleaved;
    const unsigned rest = index - first * tiles_per_head;
    return {first + int(rest % width), int(rest / width)};
  }
};

// Rows are queries of one head. The last come first, since under a causal mask they see the most.
struct ForwardSchedule {
  TileOrder order;
  int tile_rows, block_columns, positions;

  ForwardSchedule(const Problem& problem, int tile_rows, int block_columns, int multiprocessors)
      : tile_rows(tile_rows), block_columns(block_columns), positions(divide_up(problem.queries, tile_rows)) {
    order = TileOrder::make(problem.batch * problem.kv_heads, positions * problem.heads_per_kv,
                            multiprocessors, problem.has_uneven_tiles(),
                            int64_t{problem.keys} * 2 * (problem.key_dim + problem.value_dim));
  }

  JFA_HOST_DEVICE Band band(const Problem& problem, int batch) const { return make_band(problem, batch); }

  JFA_HOST_DEVICE int first_row(const Problem& problem, const Band&, int position) const {
    return round_up(problem.queries, 64) - (position + 1) * tile_rows;
  }

  JFA_HOST_DEVICE Tile tile(const Problem& problem, const SegmentRange* segment_ranges, int index) const {
    const auto [head, place] = order.at(index);
    const int query_head = unsigned(place) % problem.heads_per_kv;
    Tile tile(problem, head, {query_head, query_head + 1}, unsigned(place) / problem.heads_per_kv);
    tile.band = band(problem, tile.batch);
    tile.first_row = first_row(problem, tile.band, tile.position);
    if (problem.query_segments) tile.narrow(segment_ranges[tile.batch * positions + tile.position]);
    const Range seen = tile.band.seen_by_any({tile.first_row, tile.first_row + tile_rows});
    tile.cover(seen.empty() ? Range{0, 0} : seen, block_columns);
    return tile;
  }
};

// Rows are all the queries of a key head, row = query * G + member. Its tiles split the visible keys.
struct DecodeSchedule {
  TileOrder order;
  int block_columns;

  DecodeSchedule(const Problem& problem, int /*tile_rows*/, int block_columns, int multiprocessors)
      : block_columns(block_columns) {
    const int heads = problem.batch * problem.kv_heads;
    order = TileOrder::make(heads, clamped(multiprocessors / heads, 1, max_key_splits(problem.keys)),
                            multiprocessors, false, 1);
  }

  JFA_HOST_DEVICE int splits() const { return order.tiles_per_head; }

  JFA_HOST_DEVICE Tile tile(const Problem& problem, const SegmentRange*, int index) const {
    const auto [head, split] = order.at(index);
    Tile tile(problem, head, {0, problem.heads_per_kv}, split);
    tile.first_row = 0;
    tile.band = make_band(problem, tile.batch);
    tile.compare_segments = problem.query_segments;
    const Range seen = tile.band.seen_by_any({0, problem.queries});
    const int share = round_up(divide_up(seen.size(), splits()), block_columns);
    tile.band.columns = seen & Range{seen.end - (split + 1) * share, seen.end - split * share};
    tile.cover(tile.band.columns.empty() ? Range{0, 0} : tile.band.columns, block_columns);
    return tile;
  }
};

// Rows are keys, and the first come first. A tile walks over several query heads, so that their sums for
// d_key and d_value stay in registers; over all G of them unless that leaves too few tiles to keep the SMs
// level.
struct BackwardSchedule {
  TileOrder order;
  int tile_rows, block_columns, positions;
  int head_splits;  // How many tiles share a group.

  BackwardSchedule(const Problem& problem, int tile_rows, int block_columns, int multiprocessors,
                   bool reproducible, bool makes_query = true)
      : tile_rows(tile_rows),
        block_columns(block_columns),
        positions(divide_up(problem.keys, tile_rows) + (problem.bounds ? 1 : 0)),
        head_splits(1) {
    const int heads = problem.batch * problem.kv_heads;
    const bool uneven = problem.has_uneven_tiles();
    const bool ordered = reproducible && makes_query;
    const int64_t enough = (uneven ? 8 : 4) * multiprocessors;
    while (!reproducible && head_splits < problem.heads_per_kv &&
           (int64_t{heads} * positions * head_splits < enough || problem.heads_per_kv % head_splits != 0)) {
      ++head_splits;
    }
    // The tiles of a head share its queries, d_out and float32 sums.
    order = TileOrder::make(
        heads * head_splits, positions, multiprocessors, uneven || ordered,
        int64_t{problem.queries} * query_heads(problem) * (6 * problem.key_dim + 2 * problem.value_dim));
    // With ordered sums, a tile trails the one before it in its head. Running only about eight of a head at
    // once keeps that queue short, and still lets them share their loads in L2.
    if (ordered) {
      order.interleaved = order.tail_interleaved =
          larger(order.tail_interleaved, smaller(multiprocessors / 8, order.heads));
    }
  }

  // A head of the order is a part of a group: this many query heads, which follow each other in [B, H, G].
  JFA_HOST_DEVICE int query_heads(const Problem& problem) const {
    return unsigned(problem.heads_per_kv) / head_splits;
  }
  JFA_HOST_DEVICE int head_of(const Problem& problem, const Tile& tile) const {
    return (tile.batch * problem.kv_heads + tile.kv_head) * head_splits +
           unsigned(tile.query_heads.begin) / tile.query_heads.size();
  }

  JFA_HOST_DEVICE Band band(const Problem& problem, int batch) const {
    return make_band(problem, batch).transposed();
  }

  // Where a length cuts the keys short, the tiles shift so that one ends there and none holds both kinds.
  JFA_HOST_DEVICE int first_row(const Problem& problem, const Band& band, int position) const {
    const int length = band.rows.end;
    return position * tile_rows - (length < problem.keys ? round_up(length, tile_rows) - length : 0);
  }

  JFA_HOST_DEVICE Tile tile(const Problem& problem, const SegmentRange* segment_ranges, int index) const {
    const auto [part, position] = order.at(index);
    const unsigned head = unsigned(part) / head_splits;
    const int first_query_head = (part - head * head_splits) * query_heads(problem);
    Tile tile(problem, head, {first_query_head, first_query_head + query_heads(problem)}, position);
    tile.band = band(problem, tile.batch);
    tile.first_row = first_row(problem, tile.band, position);
    const int length = tile.band.columns.end;
    tile.slot_shift = slot_shift(length);
    if (problem.query_segments) tile.narrow(segment_ranges[tile.batch * positions + position]);
    Range seen = tile.band.seen_by_any({tile.first_row, tile.first_row + tile_rows});
    if (seen.empty()) seen = {0, 0};
    seen.end += (length - seen.end) & 7;  // Blocks lie on multiples of 8 slots.
    tile.cover(seen, block_columns);
    return tile;
  }
};

// Clearing the sums of d_query and rounding them is all memory traffic, which Hopper's backward pass hides
// under its products where it can. The kernels before and after it do the rest. Heads are a TileOrder's.
struct DqUpkeep {
  Range zeroed_heads = {0, 0};  // Head h's tiles clear head zeroed_heads.begin + h.
  int converted_heads = 0;      // The pass may round the heads before this.

  static DqUpkeep within_pass(const TileOrder& order, int multiprocessors) {
    // A tile may wait only for tiles that are handed out before it, so never for an interleaved head. A
    // wave more lets them finish in time.
    const int lead = order.interleaved + multiprocessors / order.tiles_per_head;
    // The last wave's heads end with the pass, and a whole kernel rounds them sooner than a warp on each SM.
    const int last_wave = larger(order.tail_interleaved, divide_up(multiprocessors, order.tiles_per_head));
    return {{lead, smaller(order.heads - order.tail_interleaved + lead, order.heads)},
            larger(order.heads - last_wave, 0)};
  }
};

// A step of a backward tile, which takes each block of queries for all its heads before it moves on to the
// block in front.
template <int Queries>
struct QueryPosition {
  int first_query, query_head;

  JFA_HOST_DEVICE static QueryPosition first(const Tile& tile) {
    return {tile.columns_end - Queries, tile.query_heads.begin};
  }
  JFA_HOST_DEVICE QueryPosition next(Range query_heads) const {
    return query_head + 1 < query_heads.end ? QueryPosition{first_query, query_head + 1}
                                            : QueryPosition{first_query - Queries, query_heads.begin};
  }

  // Indices into [B, H, G] and [B, H, G, slots].
  JFA_HOST_DEVICE int64_t head(const Problem& problem, const Tile& tile) const {
    return (tile.batch * problem.kv_heads + tile.kv_head) * problem.heads_per_kv + query_head;
  }
  JFA_HOST_DEVICE int64_t first_slot(const Problem& problem, const Tile& tile) const {
    return head(problem, tile) * slot_count(problem.queries) + tile.slot_shift + first_query;
  }
};

}  // namespace jfa::attention

// How paged attention cuts its work into tiles, from lengths that only the device knows.
//
//   row       A query and one of the `packed` query heads that share a tile: query * packed + head.
//   position  `tile_rows` rows of a sequence.
//   split     A part of a position's keys. A sequence is split if it would keep a few CTAs busy for long.
//   entry     One split of one position. It stands for a tile in each group of packed heads.
//
// list.cuh lists the entries of all sequences, and a CTA finds a tile from its number and that list.
#pragma once

#include <numeric>

#include "attention/schedule/band.h"
#include "attention/schedule/order.h"
#include "paged/params.h"
#include "paged/rows.h"

namespace jfa::paged {

using attention::Range;

// The entries of a sequence are adjacent, and all alike.
struct Entry {
  int sequence, first_entry, splits;
};

struct alignas(16) Tile {
  static constexpr bool has_second_part = false;  // For TileQueue, as are the two functions below.

  Sequence of;
  int sequence, kv_head, first_head;
  int first_row, rows;
  // What any of its rows sees. The blocks cover that from `first_key` on, and are taken from the last to the
  // first. A tile that sees nothing has one block.
  Range keys;
  int first_key, blocks;
  int split, splits;
  int slot;  // For its partial result, if splits > 1. Those of its other splits are adjacent.

  JFA_HOST_DEVICE void mark_end() { blocks = 0; }
  JFA_HOST_DEVICE bool is_end() const { return blocks == 0; }

  // The keys that both queries see, and so all between them.
  JFA_HOST_DEVICE Range seen_by_all(int first_query, int last_query) const {
    if (last_query >= of.queries) return {0, 0};
    return keys & Range{of.position(last_query) - of.window, of.position(first_query) + 1};
  }
};

struct Schedule {
  // Splitting aims at so many tiles for each CTA, which also bounds the partial results.
  static constexpr int kTilesPerCta = 3;
  static constexpr int kFewestBlocks = 8;  // Fewer do not repay a split's partial result.
  static constexpr int kMaxSplits = 128;   // The combine reads a row's splits one after another.

  int tile_rows, block_keys, ctas;
  int packed, groups;  // `groups` of `packed` heads make up all query heads.
  int copy_keys;       // A block starts on a multiple of this, and no such run of keys crosses a page.
  int most_split_entries, most_entries;

  // TMA copies 64 rows as whole queries.
  static int packed_heads(const Params& p, const Row& row) {
    return row.family == Family::kSm90 ? std::gcd(p.heads_per_kv, 64) : p.heads_per_kv;
  }

  Schedule(const Params& p, const Row& row, int multiprocessors)
      : tile_rows(row.tile_rows),
        block_keys(row.block_keys),
        ctas(multiprocessors * ctas_per_multiprocessor(row)),
        packed(packed_heads(p, row)),
        groups(p.heads() / packed),
        copy_keys(row.family == Family::kSm90 ? std::gcd(std::gcd(p.page_size, 64), block_keys) : 1) {
    const int positions = p.tokens * packed / tile_rows + smaller(p.sequences, p.tokens / p.fewest_queries);
    const int splits = count_splits(divide_up(p.capacity(), block_keys), kFewestBlocks);
    most_split_entries =
        splits > 1 ? smaller<int64_t>(kTilesPerCta * ctas / groups, int64_t{positions} * splits) : 0;
    most_entries = positions + most_split_entries;
  }

  JFA_HOST_DEVICE int positions(const Sequence& sequence) const {
    return divide_up(sequence.queries * packed, tile_rows);
  }

  // About as many as its longest position has.
  JFA_HOST_DEVICE int blocks(const Sequence& sequence) const {
    const int keys = smaller(sequence.keys, sequence.window + divide_up(tile_rows, packed));
    return larger(divide_up(keys, block_keys), 1);
  }

  // How many blocks a split should have, if positions() times blocks() adds up to `work` over the sequences.
  JFA_HOST_DEVICE int split_blocks(int64_t work) const {
    if (most_split_entries == 0) return kMaxKeys;
    return clamped<int64_t>(divide_up(work, kTilesPerCta * ctas / groups), kFewestBlocks, kMaxKeys);
  }

  JFA_HOST_DEVICE static int count_splits(int blocks, int split_blocks) {
    return clamped(blocks / split_blocks, 1, kMaxSplits);
  }

  // `entry` is number index / groups of the list.
  JFA_HOST_DEVICE Tile tile(const Params& p, Entry entry, int index) const {
    Tile tile;
    const Sequence sequence = tile.of = p.sequence(entry.sequence);
    const int count = positions(sequence), groups_per_kv = p.heads_per_kv / packed;
    const int per_kv_head = entry.splits * count * groups_per_kv;
    // Tiles that share keys run side by side, the longest first. If they differ much, the last heads' tiles
    // are interleaved, so that the CTAs finish together.
    const bool is_uneven = 2 * sequence.queries > sequence.keys;
    const int interleaved = is_uneven ? smaller(divide_up(2 * ctas, per_kv_head), p.kv_heads) : 1;
    const int first_index = entry.first_entry * groups;
    const auto place = attention::TileOrder{p.kv_heads, per_kv_head, 1, interleaved}.at(index - first_index);
    const int group = place.head * groups_per_kv + place.tile % groups_per_kv;
    const int position = count - 1 - place.tile / groups_per_kv % count;

    tile.sequence = entry.sequence, tile.kv_head = place.head, tile.first_head = group * packed;
    tile.first_row = position * tile_rows;
    tile.rows = smaller(sequence.queries * packed - tile.first_row, tile_rows);
    tile.split = place.tile / groups_per_kv / count, tile.splits = entry.splits;
    tile.slot = first_index + (group * count + position) * entry.splits + tile.split;
    cover_keys(tile);
    return tile;
  }

 private:
  JFA_HOST_DEVICE void cover_keys(Tile& tile) const {
    const int end = larger(tile.of.position((tile.first_row + tile.rows - 1) / packed) + 1, 0);
    const int begin = clamped(tile.of.position(tile.first_row / packed) - tile.of.window, 0, end);
    const int first_key = begin / copy_keys * copy_keys, all_blocks = divide_up(end - first_key, block_keys);
    auto start_of = [&](unsigned split) {
      const unsigned whole = all_blocks / tile.splits, rest = all_blocks % tile.splits;
      return int(split * whole + smaller(split, rest));
    };
    const int blocks = start_of(tile.split + 1) - start_of(tile.split);
    tile.first_key = first_key + start_of(tile.split) * block_keys;
    tile.blocks = larger(blocks, 1);
    tile.keys = Range{begin, end} & Range{tile.first_key, tile.first_key + blocks * block_keys};
    if (tile.keys.empty()) tile.keys = {0, 0};
  }
};

}  // namespace jfa::paged

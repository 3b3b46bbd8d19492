// How decoding divides its work among the CTAs, from lengths that only the device knows.
//
//   tile   Some rows of one KV head of one sequence, row = query * G + query head (packed GQA).
//   team   CTAs that walk over the same keys together, each for its own tile. They read neighbouring heads,
//          or the same one, and so share DRAM's pages and L2.
//   task   As many tiles of a sequence as a team has CTAs, over all the sequence's blocks of keys.
//   share  A team's part of the line on which all tasks lie end to end. Shares are equally long.
//   piece  The blocks of one tile that fall into one share.
//
// A tile that is cut into several pieces leaves partial results for the combine. Only a share's first and
// last piece can be such, which bounds the workspace. The idea of the line is FlashMLA's.
#pragma once

#include <numeric>

#include "attention/decode/params.h"
#include "attention/schedule/band.h"
#include "runtime/plan.h"

namespace jfa::attention {

constexpr int kMostDecodingCtas = 256;  // The combine has a thread for each.

struct Sequence {
  int64_t first_token;
  int queries;  // 0 if it is not decoded here.
  Band band;
  Range keys;  // Those that any query sees.
};

// Any values of the lengths and the starts give rows and keys inside the buffers.
JFA_HOST_DEVICE Sequence read_sequence(const DecodeParams& params, int index) {
  const Problem& p = params.problem;
  const Paging& paging = params.paging;
  Sequence sequence;
  if (paging.table) {
    const int32_t* starts = paging.query_starts;
    const int first = clamped(starts ? starts[index] : index, 0, paging.tokens);
    const int queries = clamped(starts ? starts[index + 1] : index + 1, first, paging.tokens) - first;
    const int length = clamped(paging.lengths[index], 0, p.keys), offset = length - queries;
    const int window = paging.window ? *paging.window : p.window_left < 0 ? length : p.window_left;
    sequence.first_token = first;
    sequence.queries = queries <= p.queries ? queries : 0;
    sequence.band = {
        {0, queries}, {0, window < 0 ? 0 : length}, {offset - clamped(window, 0, length), offset + 1}};
  } else {
    sequence.first_token = int64_t{index} * p.queries;
    sequence.queries = p.queries;
    sequence.band = make_band(p, index);
  }
  const Range seen = sequence.band.seen_by_any({0, sequence.queries});
  sequence.keys = seen.empty() ? Range{0, 0} : seen;
  return sequence;
}

struct DecodeTile {
  int64_t first_token;  // Of the sequence.
  int sequence, kv_head;
  int first_row, rows;  // Among the sequence's queries * G.
};

struct Piece {
  static constexpr int kWhole = -1;

  DecodeTile tile;
  Band band;              // Its rows are the sequence's queries.
  Range keys;             // No others may be read or trusted: they may be NaN, or their page may be gone.
  Range unmasked;         // The keys that all rows of the tile see.
  int first_key, blocks;  // At least one block, even if `keys` is empty.
  int slot;               // For its partial result, or kWhole.
  bool is_first;          // Of its tile. That one counts the sinks.
};

// The tile that begins in a CTA's share and goes on in the next, if `pieces` is not 0.
struct Cut {
  DecodeTile tile;
  int pieces;
};

// Where a CTA starts to look for its pieces.
struct ShareStart {
  int64_t share_length, line_length;
  int sequence;      // This one begins at or before the share,
  int64_t position;  // namely here.
};

// The line is measured in blocks if tasks may be split, and else in tasks.
struct Shares {
  // A task is longer than its blocks by this much, for loading its queries and storing its results.
  static constexpr int kStartBlocks = 1;
  // A shorter share does not repay its partial results.
  static constexpr int kFewestKeys = 256;

  int tile_rows, block_keys;
  int copy_keys;  // A block arrives in copies of so many keys, none of which crosses a page.
  int alignment;  // Of a sequence's first block. A power of two.
  int fewest_blocks;
  int team, count;
  bool splits;  // If not, there is no combine.

  Shares(const DecodeParams& params, const DecodeRow& row, int team, int count, bool splits)
      : tile_rows(row.tile_rows),
        block_keys(row.block_keys),
        copy_keys(params.paging.table ? std::gcd(params.paging.page_size, block_keys) : block_keys),
        alignment(params.paging.table ? copy_keys : 1),
        fewest_blocks(divide_up(kFewestKeys, block_keys)),
        team(team),
        count(count),
        splits(splits) {}

  Shares(const DecodeParams& params, const DecodeRow& row, const Plan& plan)
      : Shares(params, row, plan.setting("team"), plan.setting("shares"), plan.setting("split")) {}

  JFA_HOST_DEVICE int ctas() const { return team * count; }

  // Where the n-th piece of the tile in a CTA's Cut leaves its partial result.
  JFA_HOST_DEVICE int slot(int cta, int n) const { return n == 0 ? ctas() + cta : cta + n * team; }

  JFA_HOST_DEVICE int64_t length_on_line(const DecodeParams& params, int index) const {
    const Sequence sequence = read_sequence(params, index);
    return int64_t{tasks(params.problem, sequence)} * task_length(blocks(sequence));
  }

  JFA_HOST_DEVICE int64_t share_length(int64_t line_length) const {
    return larger<int64_t>(divide_up(line_length, count), task_length(fewest_blocks));
  }

  // Calls visit(piece) for each piece of a CTA, and fills in `cut` if it has one.
  template <class Visit>
  JFA_HOST_DEVICE void walk(const DecodeParams& params, int cta, ShareStart start, Cut* cut,
                            Visit visit) const {
    const int64_t begin = cta / team * start.share_length;
    const int64_t length = smaller(start.share_length, start.line_length - begin);
    int64_t at = start.position - begin;  // Of the next task, from the share's beginning.
    for (int index = start.sequence; at < length && index < params.problem.batch; ++index) {
      const Sequence sequence = read_sequence(params, index);
      const int all_tasks = tasks(params.problem, sequence), all_blocks = blocks(sequence);
      const int step = task_length(all_blocks);
      int task = at < 0 ? smaller<int64_t>(-at / step, all_tasks) : 0;
      for (at += int64_t{task} * step; task < all_tasks && at < length; ++task, at += step) {
        Range own{0, all_blocks};
        if (splits)
          own = {larger(-int(at < 0 ? at : 0) - kStartBlocks, 0),
                 int(smaller<int64_t>(length - at - kStartBlocks, all_blocks))};
        // From both ends in turn, for kernels that skip what a causal tile does not see.
        const int tile = (task % 2 ? all_tasks - 1 - task / 2 : task / 2) * team + cta % team;
        Piece piece;
        if (own.empty() || !find_piece(piece, params.problem, sequence, index, tile, own)) continue;
        if (own.begin > 0) {
          piece.slot = cta;
        } else if (own.end < all_blocks) {
          piece.slot = slot(cta, 0);
          *cut = {piece.tile, 1 + divide_up(all_blocks - own.end, int(smaller<int64_t>(length, all_blocks)))};
        }
        visit(piece);
      }
    }
  }

 private:
  JFA_HOST_DEVICE int row_tiles(const Problem& p, int queries) const {
    return divide_up(queries * p.heads_per_kv, tile_rows);
  }

  JFA_HOST_DEVICE int tasks(const Problem& p, const Sequence& sequence) const {
    return divide_up(p.kv_heads * row_tiles(p, sequence.queries), team);
  }

  JFA_HOST_DEVICE int task_length(int blocks) const { return splits ? kStartBlocks + blocks : 1; }

  JFA_HOST_DEVICE int first_key(const Sequence& sequence) const { return sequence.keys.begin & -alignment; }

  JFA_HOST_DEVICE int blocks(const Sequence& sequence) const {
    return larger(divide_up(sequence.keys.end - first_key(sequence), block_keys), 1);
  }

  // False if the sequence has no such tile: its last task may leave some of the team idle.
  JFA_HOST_DEVICE bool find_piece(Piece& piece, const Problem& p, const Sequence& sequence, int index,
                                  int tile, Range own_blocks) const {
    const int per_head = row_tiles(p, sequence.queries), first_row = tile % larger(per_head, 1) * tile_rows;
    if (tile >= p.kv_heads * per_head) return false;
    const int rows = smaller(sequence.queries * p.heads_per_kv - first_row, tile_rows);
    piece = {
        {sequence.first_token, index, tile / per_head, first_row, rows},
        sequence.band,
        sequence.keys,
        sequence.band.seen_by_all({first_row / p.heads_per_kv, divide_up(first_row + rows, p.heads_per_kv)}),
        first_key(sequence) + own_blocks.begin * block_keys,
        own_blocks.size(),
        Piece::kWhole,
        own_blocks.begin == 0};
    return true;
  }
};

}  // namespace jfa::attention

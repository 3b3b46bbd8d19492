// A piece comes with all of its sequence's keys, of which a tile of a long chunk may see only a few.
#pragma once

#include "attention/decode/shares.h"

namespace jfa::attention::wide {

// Drops the blocks that no row sees, but for one. The tile is one of several that make up `rows` rows and
// must walk over the same blocks.
JFA_HOST_DEVICE void trim(Piece& piece, int heads_per_kv, int rows, int block_keys) {
  const int first_row = piece.tile.first_row / rows * rows;
  const Range seen =
      piece.band.seen_by_any({first_row / heads_per_kv, divide_up(first_row + rows, heads_per_kv)});
  const int first = smaller(larger(seen.begin - piece.first_key, 0) / block_keys, piece.blocks - 1);
  const int end = smaller(divide_up(larger(seen.end - piece.first_key, 0), block_keys), piece.blocks);
  piece.first_key += first * block_keys;
  piece.blocks = larger(end - first, 1);
}

}  // namespace jfa::attention::wide

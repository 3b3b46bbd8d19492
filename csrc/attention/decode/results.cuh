// Where a decoding tile's rows lie, and how their results are written: by a piece, or by the combine.
#pragma once

#include "attention/decode/workspace.h"
#include "attention/score/softmax.cuh"

namespace jfa::attention {

// One row of a tile.
struct DecodedRow {
  int query;      // Of its sequence.
  int head;       // Of all H G.
  int64_t index;  // Into [tokens, H, G].

  __device__ DecodedRow(const Problem& p, const DecodeTile& tile, int row)
      : query((tile.first_row + row) / p.heads_per_kv),
        head(tile.kv_head * p.heads_per_kv + (tile.first_row + row) % p.heads_per_kv),
        index((tile.first_token + query) * p.heads() + head) {}

  __device__ void store_statistics(const DecodeParams& params, int sequence, RowStatistics statistics) const {
    const Problem& p = params.problem;
    if (params.lse)
      params.lse[index] = statistics.max == FLT_MAX ? INFINITY : statistics.max + __logf(statistics.sum);
    if (params.row_max) {
      const int64_t at = (int64_t{sequence} * p.heads() + head) * p.queries + query;
      params.row_max[at] = statistics.max;
      params.row_sum[at] = statistics.sum;
    }
  }
};

// The logit with which a row of a piece starts its softmax.
__device__ inline float sink_of(const DecodeParams& params, const Piece& piece, int row) {
  if (!params.sinks || !piece.is_first || row >= piece.tile.rows) return -INFINITY;
  const int head = DecodedRow(params.problem, piece.tile, row).head;
  const float sink = params.sinks[int64_t{piece.tile.sequence} * params.sink_stride + head];
  return sink == INFINITY ? FLT_MAX : sink;
}

// By a whole warp, which holds 16 rows of a piece from `first_row` on, and of the kernel's `Dim` columns
// those from `first_column` on. `out` is not yet divided by the sums.
template <class Element, int Dim, int Columns>
__device__ __forceinline__ void store_piece(const DecodeParams& params, const DecodeWorkspace& workspace,
                                            const Piece& piece, int first_row, int first_column,
                                            const Fragment<Columns>& out,
                                            const RowStatistics (&statistics)[2]) {
  const Problem& p = params.problem;
  const DecodeTile& tile = piece.tile;
  const float value_scale = params.value_scales.at(tile.sequence, tile.kv_head);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + fragment_row(r);
    const bool exists = row < tile.rows, has_statistics = exists && first_column + fragment_column(0) == 0;
    const float factor = statistics[r].sum == 0 ? 0 : __fdividef(value_scale, statistics[r].sum);
    if (piece.slot == Piece::kWhole) {
      const DecodedRow at(p, tile, row);
      if (has_statistics) at.store_statistics(params, tile.sequence, statistics[r]);
      store_words<Columns>(static_cast<Element*>(params.out) + at.index * p.value_dim + first_column,
                           exists ? p.value_dim - first_column : 0, [&](int j) {
                             return pack_pair<Element>(factor * out(r, 2 * j), factor * out(r, 2 * j + 1));
                           });
    } else if (exists) {
      const int at = piece.slot * workspace.rows + row;
      if (has_statistics) {
        workspace.partial_max[at] = statistics[r].max;
        workspace.partial_sum[at] = statistics[r].sum;
      }
      float* to = workspace.partial_out + int64_t{at} * Dim + first_column + fragment_column(0);
#pragma unroll
      for (int c = 0; c < Columns / 4; c += 2) {
        store_vector(to + 4 * c, float2{factor * out(r, c), factor * out(r, c + 1)});
      }
    }
  }
}

}  // namespace jfa::attention

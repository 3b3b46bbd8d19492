// The layout of decoding's workspace: the partial results of the tiles that are cut.
#pragma once

#include "attention/decode/shares.h"
#include "runtime/workspace.h"

namespace jfa::attention {

struct DecodeWorkspace {
  int rows;            // The most that a tile has.
  Cut* cuts;           // [CTAs]
  float* partial_max;  // [2 CTAs, rows]
  float* partial_sum;  // Likewise.
  float* partial_out;  // [2 CTAs, rows, the kernel's value_dim], each divided by its sum.

  DecodeWorkspace(WorkspaceCursor& cursor, const Problem& p, const DecodeRow& row, const Shares& shares)
      : rows(smaller(p.queries * p.heads_per_kv, row.tile_rows)) {
    const int64_t ctas = shares.splits ? shares.ctas() : 0;
    cuts = cursor.take<Cut>(ctas);
    partial_max = cursor.take<float>(2 * ctas * rows);
    partial_sum = cursor.take<float>(2 * ctas * rows);
    partial_out = cursor.take<float>(2 * ctas * rows * row.value_dim);
  }
};

}  // namespace jfa::attention

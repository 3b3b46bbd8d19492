// The columns of the tables of kernels around the expert layer's products. kernels.cmake has the rows.
#pragma once

#include "runtime/dtype.h"
#include "runtime/gpu.h"

namespace jfa::experts {

struct TopKRow {
  Family family;
  DType dtype;
  int most_experts;
};

struct SortRow {
  Family family;
  DType dtype;
};

enum class Direction { kDispatch, kCombine };

struct MoveRow {
  Family family;
  DType dtype;
  Direction direction;
  int terms;  // How many of a token's rows a thread moves at once. Any k works with any row.
};

struct DecodeRow {
  Family family;
  DType dtype;
  int weight_bits;  // 16 for weights in `dtype`, and 8 for float8_e4m3fn.
  int tile_n;       // The columns of rhs that a CTA reads.
  int stages = 0;   // For 8-bit weights: how many steps the copies run ahead.
};

}  // namespace jfa::experts

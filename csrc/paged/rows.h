// The columns of paged attention's tables of kernels. kernels.cmake has the rows.
#pragma once

#include "runtime/dtype.h"
#include "runtime/gpu.h"

namespace jfa::paged {

struct Row {
  Family family;
  DType dtype;
  int page_bits;
  int key_dim;    // The largest that it serves, of keys and of values.
  int tile_rows;  // Pairs of a query and a query head.
  int block_keys;
  int stages = 1;  // Of keys, and as many of values.
};

constexpr int ctas_per_multiprocessor(const Row& row) { return row.family == Family::kSm80 ? 2 : 1; }

}  // namespace jfa::paged

// The columns of the grouped GEMM's tables of kernels. kernels.cmake has the rows.
#pragma once

#include "grouped_gemm/params.h"
#include "grouped_gemm/schedule.h"
#include "runtime/dtype.h"
#include "runtime/gpu.h"

namespace jfa::grouped {

enum class Features {
  kPlain,    // alpha, a bias and an activation.
  kGeneral,  // Also `c`, and float32 output.
};

struct Row {
  Family family;
  DType dtype;
  Pass pass;
  Features features;
  int tile_rows;     // Of the tallest tile.
  int tile_columns;  // Of rhs. With SwiGLU they make half as many of `out`.
  int row_unit;      // A tile's height is a multiple of this.
  int stages;
  int cluster_ctas;  // How many CTAs, each on an SM of its own, share a tile.
  int raster_group;  // The rule's value of that setting.
};

// `max_rows` and `raster_group` are a plan's settings.
inline Schedule make_schedule(const Params& p, const Row& row, int max_rows, int raster_group) {
  return {
      .groups = p.groups,
      .n_tiles =
          divide_up(p.n, p.activation == Activation::kSwiglu ? row.tile_columns / 2 : row.tile_columns),
      .k = p.k,
      .max_rows = max_rows,
      .row_unit = row.row_unit,
      .max_raster_group = raster_group,
  };
}

}  // namespace jfa::grouped

// The columns of the weight-only product's table of kernels. kernels.cmake has the rows.
#pragma once

#include "grouped_gemm/schedule.h"
#include "runtime/dtype.h"
#include "runtime/gpu.h"
#include "weight_only/params.h"

namespace jfa::weight_only {

constexpr int kClusterCtas = 2;   // They take the same rows and adjacent columns.
constexpr int kCtaColumns = 128;  // Of rhs. With SwiGLU they make half as many of `out`.

struct Row {
  Family family;
  DType dtype;    // Of lhs.
  int tile_rows;  // Of the tallest tile.
  int row_unit;   // A tile's height is a multiple of this.
  int stages;
};

inline grouped::Schedule make_schedule(const grouped::Params& p, const Row& row) {
  constexpr int kRasterGroup = 8;  // The tiles in flight then read about as many bytes of lhs as of rhs.
  return {
      .groups = p.groups,
      .n_tiles = divide_up(p.n, kClusterCtas * kCtaColumns / count_parts(p.activation)),
      .k = p.k,
      .max_rows = row.tile_rows,
      .row_unit = row.row_unit,
      .max_raster_group = kRasterGroup,
  };
}

}  // namespace jfa::weight_only

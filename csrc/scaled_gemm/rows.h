// The columns of the block-scaled GEMM's tables of kernels. kernels.cmake has the rows.
#pragma once

#include "grouped_gemm/schedule.h"
#include "runtime/dtype.h"
#include "runtime/gpu.h"
#include "scaled_gemm/params.h"

namespace jfa::scaled {

constexpr int kRowUnit = 64;     // A tile's height is a multiple of WGMMA's.
constexpr int kClusterCtas = 2;  // They share a tile's rows, and divide its columns.

struct Row {
  Family family;
  DType dtype;
  int tile_rows;     // Of the tallest tile.
  int tile_columns;  // Of rhs. With SwiGLU they make half as many of `out`.
  int consumers;     // Warpgroups, which divide a tile's rows.
  int stages;
  bool looks_ahead;
  bool stages_out;
};

enum class Source { kPlain, kActivationGradient };

struct CastRow {
  Family family;
  DType dtype;
  Source source;  // What it quantises.
};

// A tile's `gemm_k` and `first_gemm_k` count blocks.
inline grouped::Schedule make_schedule(const Params& p, const Row& row, int max_rows, int raster_group) {
  return {
      .groups = p.groups,
      .n_tiles = divide_up(p.n, row.tile_columns / count_parts(p.activation)),
      .k = p.is_wgrad ? p.k : divide_up(p.k, kBlock),
      .max_rows = max_rows,
      .row_unit = kRowUnit,
      .max_raster_group = raster_group,
  };
}

}  // namespace jfa::scaled

// The columns of the block-scaled GEMM's tables of kernels. kernels.cmake has the rows.
#pragma once

#include "grouped_gemm/schedule.h"
#include "runtime/dtype.h"
#include "runtime/gpu.h"
#include "scaled_gemm/params.h"

namespace jfa::scaled {

constexpr int kRowUnit = 64;       // A consumer's part of a tile, and the height of WGMMA.
constexpr int kClusterCtas = 2;    // They share a tile's rows,
constexpr int kTileColumns = 256;  // and divide these columns of rhs.

constexpr int kMostClaimTiles = 4;  // That a cluster claims at once.

enum class Features {
  kPlain,       // A 16-bit result, and no epilogue.
  kSwiglu,      // Likewise with that activation, and perhaps the preactivation.
  kSwigluCast,  // Likewise, but the result is quantised.
  kGeneral,     // Any epilogue, and float32 results.
};

struct Row {
  Family family;
  DType dtype;  // Of the arrays that have 16 bits.
  Features features;
  int tile_rows;  // Of the tallest tile.
  int stages;
};

enum class Source { kPlain, kActivationGradient };

struct CastRow {
  Family family;
  DType dtype;
  Source source;  // What it quantises.
};

// A tile's `gemm_k` and `first_gemm_k` count blocks.
inline grouped::Schedule make_schedule(const Params& p, int max_rows, int raster_group) {
  return {
      .groups = p.groups,
      .n_tiles = divide_up(p.n, kTileColumns / count_parts(p.activation)),
      .k = p.is_wgrad ? p.k : divide_up(p.k, kBlock),
      .max_rows = max_rows,
      .row_unit = kRowUnit,
      .max_raster_group = raster_group,
  };
}

}  // namespace jfa::scaled

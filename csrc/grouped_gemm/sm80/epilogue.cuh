// From a warp's accumulator to global memory, subtile by subtile: scale, add c and the bias, activate, round.
#pragma once

#include "grouped_gemm/epilogue.cuh"
#include "grouped_gemm/sm80/config.cuh"

namespace jfa::grouped::sm80 {

// Its panels start at the warp's first column.
using Window = SubtileWindow<Panels>;

template <class Out>
__device__ __forceinline__ void store_subtile(const Subtile& subtile, Out* matrix, const Window& window) {
#pragma unroll
  for (int i = 0; i < kPanels * 2; ++i) {
    const int panel = i / 2, r = i % 2, row = fragment_row(r);
    const Fragment<kWarpColumns>& values = subtile[panel];
    Out* start = matrix + window.index(panel, row, 0);
    const int room = row < window.rows ? window.room[panel] : 0;
    if constexpr (std::is_same_v<Out, float>) {
      // A quad holds eight adjacent columns, which already fill a 32-byte sector.
#pragma unroll
      for (int c = 0; c < values.kColumns; c += 2) {
        const float2 pair{values(r, c), values(r, c + 1)};
        if (fragment_column(c) < room) store_vector(start + fragment_column(c), pair);
      }
    } else {
      // The quad trades its pairs of columns, so that each thread has a vector of eight.
      static_assert(kWarpColumns == 4 * 8);
      auto word = [&](int j) { return pack_pair<Out>(values(r, 2 * j), values(r, 2 * j + 1)); };
      const uint4 vector = quad_transpose({word(0), word(1), word(2), word(3)});
      if (const int column = lane_index() % 4 * 8; column < room) store_vector(start + column, vector);
    }
  }
}

template <class C>
__device__ __forceinline__ void write_tile(Accumulator& accumulator, const Params& params, const Tile& tile) {
  using Element = typename C::Element;
  Panels panels(params, tile.n_tile);
  panels.first_column += warp_first_column();
  Window window{
      .first_row = (C::kIsWgrad ? int64_t{tile.group} * params.k : 0) + tile.first_row + warp_first_row(),
      .rows = tile.rows - warp_first_row(),
      .width = preactivation_width(params),
      .panels = panels,
      .room = {panels.room(params, 0), panels.room(params, 1)},
  };

  const float alpha = params.alpha && tile.gemm_k > 0 ? params.alpha[tile.group] : 1;
  const float beta = !C::kIsWgrad && params.beta ? params.beta[tile.group] : 0;
  float bias[kPanels][kWarpColumns / 4] = {};
  if (!C::kIsWgrad && params.bias.data) {
#pragma unroll
    for (int i = 0; i < kPanels * kWarpColumns / 4; ++i) {
      const int panel = i % kPanels, c = i / kPanels;
      const int column = smaller(panels.column(panel) + fragment_column(c), window.width - 1);
      bias[panel][c] = load_float<Element>(params.bias, int64_t{tile.group} * window.width + column);
    }
  }

#pragma unroll 1
  for (; window.rows > 0; window.rows -= kRowUnit, window.first_row += kRowUnit) {
    Subtile subtile;
    for_each_value(subtile, [&](float& value, int panel, int r, int c) {
      value = fmaf(alpha, accumulator[0][panel](r, c), bias[panel][c]);
      // Registers take only constant indices, so the later units move up.
#pragma unroll
      for (int unit = 1; unit < kMaxUnits; ++unit)
        accumulator[unit - 1][panel](r, c) = accumulator[unit][panel](r, c);
    });
    finish_subtile<C>(
        subtile, params, params.activation, beta, window,
        [](int r, int c) { return Place{fragment_row(r), fragment_column(c)}; },
        [&](void* matrix, const Window& where) {
          params.out.is_float32 ? store_subtile(subtile, static_cast<float*>(matrix), where)
                                : store_subtile(subtile, static_cast<Element*>(matrix), where);
        });
  }
}

}  // namespace jfa::grouped::sm80

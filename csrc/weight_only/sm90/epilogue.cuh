// From the consumers' sums to global memory. They pass through shared memory 16 rows at a time, which turns
// them the right way round and brings each gate to its value. A thread then finishes four columns of each
// panel.
#pragma once

#include "grouped_gemm/epilogue.cuh"
#include "weight_only/sm90/mainloop.cuh"

namespace jfa::weight_only::sm90 {

constexpr int kOwnColumns = 4;
constexpr int kRowThreads = kPanelColumns / kOwnColumns;
static_assert(kSubtileRows * kRowThreads == kConsumerThreads);

// The grouped GEMM's activations take a fragment for each panel. Here only its count of values matters.
using Values = Fragment<2 * kOwnColumns>;

template <class Element>
__device__ __forceinline__ Values load_values(grouped::Floats<const void> array, int64_t index) {
  if (array.is_float32) {
    const float4 x = *reinterpret_cast<const float4*>(static_cast<const float*>(array.data) + index);
    return {x.x, x.y, x.z, x.w};
  }
  const uint2 x = *reinterpret_cast<const uint2*>(static_cast<const Element*>(array.data) + index);
  auto widen = [](uint16_t bits) { return float(Element::bitcast(bits)); };
  return {widen(x.x), widen(x.x >> 16), widen(x.y), widen(x.y >> 16)};
}

template <class Element>
__device__ __forceinline__ void store_values(grouped::Floats<void> array, int64_t index, const Values& from) {
  const float (&x)[kOwnColumns] = from.values;
  if (array.is_float32) {
    *reinterpret_cast<float4*>(static_cast<float*>(array.data) + index) = {x[0], x[1], x[2], x[3]};
  } else {
    *reinterpret_cast<uint2*>(static_cast<Element*>(array.data) + index) = {pack_pair<Element>(x[0], x[1]),
                                                                            pack_pair<Element>(x[2], x[3])};
  }
}

// Registers take only constant indices, so every subtile has its own stores.
template <int Rows>
__device__ __forceinline__ void stage_subtile(Subtile& to, const Fragment<Rows>& sums, int first_row,
                                              bool swaps) {
  const int column = threadIdx.x / kWarpThreads * kWarpRows + first_own_column();
#pragma unroll
  for (int subtile = 0; subtile < Rows / kSubtileRows; ++subtile) {
    if (subtile * kSubtileRows != first_row) continue;
#pragma unroll
    for (int c = 0; c < kSubtileRows / 4; ++c) {
      const float first = sums(0, subtile * kSubtileRows / 4 + c),
                  second = sums(1, subtile * kSubtileRows / 4 + c);
      reinterpret_cast<float2&>(to[fragment_column(c)][column]) = {swaps ? second : first,
                                                                   swaps ? first : second};
    }
  }
}

// By both consumers. `turn` counts the subtiles of the CTA's life.
template <class C>
__device__ __forceinline__ void write_tile(const Fragment<C::kRows>& sums, const Params& params,
                                           const Tile& tile, typename C::Shared& shared, uint32_t& turn) {
  using Element = typename C::Element;
  const grouped::Params& p = params.product;
  const int own_row = threadIdx.x / kRowThreads, own_column = threadIdx.x % kRowThreads * kOwnColumns;
  const int64_t width = preactivation_width(p);
  Panels panels = own_panels(params, tile);
  panels.first_column += own_column;

  const float alpha = p.alpha ? p.alpha[tile.group] : 1, beta = p.beta ? p.beta[tile.group] : 0;
  Values bias[kPanels] = {};
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (p.bias.data && panels.room(p, panel) > 0)
      bias[panel] = load_values<Element>(p.bias, tile.group * width + panels.column(panel));
  }

#pragma unroll 1
  for (int first_row = 0; first_row < tile.rows; first_row += kSubtileRows) {
    Subtile& subtile = shared.subtiles[turn++ % 2];
    stage_subtile(subtile, sums, first_row, swaps_columns(params.transposes));
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0);
    if (first_row + own_row >= tile.rows) continue;

    const int64_t row = tile.first_row + first_row + own_row;
    Values z[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const bool exists = panels.room(p, panel) > 0;
      const int64_t index = row * width + panels.column(panel);
      const Values product =
          load_values<Element>({subtile[own_row], true}, panel * kPanelColumns + own_column);
      const Values c = exists && beta != 0 ? load_values<Element>(p.c, index) : Values{};
      z[panel].for_each([&](float& x, int i, int j) {
        x = fmaf(beta, c(i, j), fmaf(alpha, product(i, j), bias[panel](i, j)));
      });
      if (exists && p.preactivation)
        store_values<Element>({p.preactivation, p.out.is_float32}, index, z[panel]);
    }
    grouped::activate</*UsesTanh=*/false>(z, p.activation);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel * count_parts(p.activation) < kPanels && panels.room(p, panel) > 0)
        store_values<Element>(p.out, row * p.n + panels.column(panel), z[panel]);
    }
  }
}

}  // namespace jfa::weight_only::sm90

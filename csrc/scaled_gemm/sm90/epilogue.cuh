// Finishes a subtile, and writes it straight from registers: each run of 8 columns is one or two stores.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "grouped_gemm/epilogue.cuh"
#include "runtime/launch.h"
#include "scaled_gemm/sm90/config.cuh"

namespace jfa::scaled::sm90 {

// Where a thread's values lie in a matrix, and which of them are the tile's to touch.
struct Window {
  int64_t first_row;  // Its other row is 8 further on.
  int rows;           // How many rows from the first on are the tile's.
  int width;
  Panels panels;
  int room[kPanels];  // How many columns of each panel lie inside the matrix.

  // Calls f(index, value) for each run in the window. value(i) is the run's i-th in `subtile`.
  template <class F>
  __device__ __forceinline__ void for_each_run(Subtile& subtile, F f, int row_step = 8) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int64_t first = (first_row + r * row_step) * width + panels.column(panel) + lane_index() % 4 * kRun;
#pragma unroll
        for (int run = 0; run < kPanelColumns / kColumnUnit; ++run) {
          if (8 * r >= rows || run * kColumnUnit >= room[panel]) continue;
          f(first + run * kColumnUnit, [&](int i) -> float& { return subtile[panel](r, run * kRun + i); });
        }
      }
    }
  }
};

template <class Value>
struct alignas(16) Run {
  Value values[kRun];
};

template <class Value>
__device__ __forceinline__ void add(Subtile& subtile, float factor, const void* matrix, const Window& window,
                                    int row_step = 8) {
  auto add_run = [&](int64_t index, auto value) {
    const auto run = *reinterpret_cast<const Run<Value>*>(static_cast<const Value*>(matrix) + index);
#pragma unroll
    for (int i = 0; i < kRun; ++i) value(i) = fmaf(factor, float(run.values[i]), value(i));
  };
  window.for_each_run(subtile, add_run, row_step);
}

template <class Value>
__device__ __forceinline__ void store(Subtile& subtile, void* matrix, const Window& window) {
  window.for_each_run(subtile, [&](int64_t index, auto value) {
    Value* to = static_cast<Value*>(matrix) + index;
    if constexpr (kIs16Bit<Value>) {
      auto word = [&](int i) { return pack_pair<Value>(value(2 * i), value(2 * i + 1)); };
      store_vector(to, {word(0), word(1), word(2), word(3)});
    } else {
      auto word = [&](int i) { return __float_as_uint(value(i)); };
      store_vector(to, {word(0), word(1), word(2), word(3)});
      store_vector(to + 4, {word(4), word(5), word(6), word(7)});
    }
  });
}

// How TMA sees the results, if they have 16 bits.
struct Stores {
  CUtensorMap out, preactivation;

  cudaError_t describe(const Params& p) {
    auto make_map = [&](CUtensorMap& map, void* data, int width) {
      const int64_t rows = p.is_wgrad ? int64_t{p.groups} * p.k : p.m;
      return make_tensor_map(map, data, {{width, 1, kPanelColumns}, {rows, width, kWarpRows}});
    };
    if (p.preactivation) JFA_RETURN_IF_ERROR(make_map(preactivation, p.preactivation, grouped::preactivation_width(p)));
    return make_map(out, p.out.data, p.n);
  }
};

// By a warp whose rows all belong to the tile.
template <class Element>
__device__ __forceinline__ void store_by_tma(Subtile& subtile, StagedRows& staged, const CUtensorMap& map, const Window& window) {
  cute::tma_store_wait<0>();  // Until TMA has read the rows before.
  __syncwarp();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (window.room[panel] <= 0) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = i % 2, run = i / 2;
      auto word = [&](int c) { return pack_pair<Element>(subtile[panel](r, run * kRun + c), subtile[panel](r, run * kRun + c + 1)); };
      const int column = panel * kPanelColumns + run * kColumnUnit + lane_index() % 4 * kRun;
      *reinterpret_cast<uint4*>(staged.vector(fragment_row(r), column)) = {word(0), word(2), word(4), word(6)};
    }
  }
  cute::tma_store_fence();
  __syncwarp();
  if (lane_index() == 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (window.room[panel] > 0) cute::SM90_TMA_STORE_2D::copy(&map, staged.boxes[panel], window.panels.column(panel), window.first_row);
    }
    cute::tma_store_arrive();
  }
}

// Calls f with a value of an array's type.
template <class F>
__device__ __forceinline__ void with_type(const Params& p, bool is_float32, F f) {
  is_float32 ? f(float{}) : p.is_float16 ? f(cutlass::half_t{}) : f(cutlass::bfloat16_t{});
}

// `row` is the thread's first in the tile.
template <class C>
__device__ __forceinline__ void finish(Subtile& subtile, const Params& p, const Stores& stores, StagedRows& staged, const Tile& tile, Panels panels,
                                       int row) {
  Window window{
      .first_row = (p.is_wgrad ? int64_t{tile.group} * p.k : 0) + tile.first_row + row,
      .rows = (p.experiment & 1) ? 0 : tile.rows - row,
      .width = grouped::preactivation_width(p),
      .panels = panels,
      .room = {panels.room(p, 0), panels.room(p, 1)},
  };
  auto store_as = [&]<class Value>(Value, void* matrix, const CUtensorMap& map) {
    if constexpr (C::kStagesOut && kIs16Bit<Value>) {
      if (window.rows + fragment_row(0) >= kWarpRows) return store_by_tma<Value>(subtile, staged, map, window);
    }
    store<Value>(subtile, matrix, window);
  };
  // The commonest case gets straight code. Among the branches below, the compiler moves every value.
  if (!(p.alpha || p.c.data || p.bias.data || p.preactivation || p.out.is_float32 || p.is_float16) && p.activation == Activation::kNone) {
    return store_as(cutlass::bfloat16_t{}, p.out.data, stores.out);
  }
  if (p.alpha && tile.gemm_k > 0) {
    const float alpha = p.alpha[tile.group];
    grouped::for_each_value(subtile, [&](float& x, int, int, int) { x *= alpha; });
  }
  if (const float beta = p.c.data ? p.beta[tile.group] : 0; beta != 0) {
    with_type(p, p.c.is_float32, [&](auto type) { add<decltype(type)>(subtile, beta, p.c.data, window); });
  }
  if (p.bias.data) {
    Window of_bias = window;
    of_bias.first_row = tile.group;
    add<float>(subtile, 1, p.bias.data, of_bias, /*row_step=*/0);
  }

  auto store_to = [&](void* matrix, const CUtensorMap& map) {
    with_type(p, p.out.is_float32, [&](auto type) { store_as(type, matrix, map); });
  };
  if (p.preactivation) store_to(p.preactivation, stores.preactivation);
  grouped::activate</*UsesTanh=*/true>(subtile, p.activation);
  window.width = p.n;
  if (p.activation == Activation::kSwiglu) window.room[1] = 0;
  store_to(p.out.data, stores.out);
}

}  // namespace jfa::scaled::sm90

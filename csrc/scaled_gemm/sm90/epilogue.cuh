// Finishes a subtile, and writes it straight from registers: each run of 8 columns is one or two stores.
#pragma once

#include "grouped_gemm/epilogue.cuh"
#include "scaled_gemm/sm90/cast_epilogue.cuh"
#include "scaled_gemm/sm90/predicated.cuh"

namespace jfa::scaled::sm90 {

// Where a thread's values lie in a matrix, and which of them are the tile's to touch.
struct Window {
  int first_row;
  int rows;  // How many from the first on are the tile's.
  int width;
  int first_column;   // Of its first run.
  int spacing;        // From a column of the first panel to that of the second.
  int room[kPanels];  // How many columns of each panel lie inside the matrix.
  int row_step = 8;   // From the thread's first row to its second.

  // Calls f(address, value) for each run in the window. value(i) is the run's i-th in `subtile`.
  template <class Value, class F>
  __device__ __forceinline__ void for_each_run(Value* matrix, Subtile& subtile, F f) const {
    // A store is slow to release its address, so they all get theirs first.
    Value* firsts[2][kPanels];
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      Value* first = matrix + int64_t{first_row} * width + first_column;
      firsts[i / 2][i % 2] = first + int64_t{i / 2 * row_step} * width + i % 2 * spacing;
    }
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      const int r = i / 2, panel = i % 2;
#pragma unroll
      for (int run = 0; run < kPanelColumns / kColumnUnit; ++run) {
        f(firsts[r][panel] + run * kColumnUnit, 8 * r < rows && run * kColumnUnit < room[panel],
          [&](int c) -> float& { return subtile[panel](r, run * kRun + c); });
      }
    }
  }
};

template <class Value>
__device__ __forceinline__ void add(Subtile& subtile, float factor, const void* matrix,
                                    const Window& window) {
  window.for_each_run(
      static_cast<const Value*>(matrix), subtile, [&](const Value* from, bool exists, auto value) {
        if constexpr (kIs16Bit<Value>) {
          const uint4 run = load_if(exists, from);
#pragma unroll
          for (int i = 0; i < kRun; ++i) value(i) = fmaf(factor, value_of<Value>(run, i), value(i));
        } else {
          const uint4 low = load_if(exists, from), high = load_if(exists, from + 4);
          const uint32_t run[kRun] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
          for (int i = 0; i < kRun; ++i) value(i) = fmaf(factor, __uint_as_float(run[i]), value(i));
        }
      });
}

template <class Value>
__device__ __forceinline__ void store(Subtile& subtile, void* matrix, const Window& window) {
  window.for_each_run(static_cast<Value*>(matrix), subtile, [&](Value* to, bool exists, auto value) {
    if constexpr (kIs16Bit<Value>) {
      auto word = [&](int i) { return pack_pair<Value>(value(2 * i), value(2 * i + 1)); };
      store_if(exists, to, uint4{word(0), word(1), word(2), word(3)});
    } else {
      auto word = [&](int i) { return __float_as_uint(value(i)); };
      store_if(exists, to, uint4{word(0), word(1), word(2), word(3)});
      store_if(exists, to + 4, uint4{word(4), word(5), word(6), word(7)});
    }
  });
}

// Turns the product into the preactivation.
template <class Element>
__device__ __forceinline__ void add_terms(Subtile& subtile, const Params& p, int group, Window window) {
  if (p.alpha && group >= 0) {
    const float alpha = p.alpha[group];
    grouped::for_each_value(subtile, [&](float& x, int, int, int) { x *= alpha; });
  }
  const float beta = p.c.data ? p.beta[group] : 0;
  if (warp_uniform(beta != 0 && p.c.is_float32)) add<float>(subtile, beta, p.c.data, window);
  if (warp_uniform(beta != 0 && !p.c.is_float32)) add<Element>(subtile, beta, p.c.data, window);
  window.first_row = group;
  window.row_step = 0;
  if (p.bias.data) add<float>(subtile, 1, p.bias.data, window);
}

// `nth` counts the consumer's subtiles.
template <class C>
__device__ __forceinline__ void finish(Subtile& subtile, const Params& p, Shared<C>& shared, const Work& work,
                                       uint32_t nth) {
  constexpr bool kIsGeneral = C::kFeatures == Features::kGeneral;
  const Activation activation = kIsGeneral                         ? p.activation
                                : C::kFeatures == Features::kPlain ? Activation::kNone
                                                                   : Activation::kSwiglu;
  const bool is_gated = activation == Activation::kSwiglu;
  const int row = (threadIdx.x - kWarpgroupThreads) / kWarpThreads * kWarpRows + fragment_row(0);
  const int column = work.n_tile * Panels::cta_columns(activation), room = p.n - column;
  Window window{
      .first_row = work.first_row + row,
      .rows = work.rows - row,
      .width = count_parts(activation) * p.n,
      .first_column = column + lane_index() % 4 * kRun,
      .spacing = is_gated ? p.n : kPanelColumns,
      .room = {room, is_gated ? room : room - kPanelColumns},
  };
  auto store_to = [&](void* matrix) {
    kIsGeneral&& p.out.is_float32 ? store<float>(subtile, matrix, window)
                                  : store<typename C::Element>(subtile, matrix, window);
  };

  if constexpr (kIsGeneral) add_terms<typename C::Element>(subtile, p, work.group, window);
  if (C::kFeatures != Features::kPlain && p.preactivation) store_to(p.preactivation);
  grouped::activate</*UsesTanh=*/true>(subtile, activation);
  if constexpr (C::kFeatures == Features::kSwigluCast) {
    cast_panel(subtile[0], p, shared, nth, window.first_row, window.rows, window.first_column);
  } else {
    window.width = p.n;
    if (is_gated) window.room[1] = 0;
    store_to(p.out.data);
  }
}

}  // namespace jfa::scaled::sm90

// Writes a warp's 16 rows of dK or dV.
#pragma once

#include "arch/row_writer.cuh"
#include "attention/workspace.h"

namespace jfa::attention {

enum class KeyGradient { kKey, kValue };

__device__ __forceinline__ void add_pair(float* sums, float first, float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.relaxed.gpu.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(first), "f"(second)
               : "memory");
#else
  add_atomically(sums, first);
  add_atomically(sums + 1, second);
#endif
}

// Where a KV head's query heads are split among tiles, each adds to a float32 accumulator instead.
template <class Element, KeyGradient Which, int Dim, class Writer>
__device__ __forceinline__ void store_key_gradient(const BackwardParams& params,
                                                   const BackwardWorkspace& workspace, int head_splits,
                                                   const Tile& tile, int warp, Writer& writer,
                                                   const Fragment<Dim>& gradient, float factor) {
  constexpr bool kIsValue = Which == KeyGradient::kValue;
  const Problem& problem = params.problem;
  const int first_key = tile.first_row + warp * kWarpRows;
  const int64_t first = (int64_t{tile.batch} * problem.keys + first_key) * problem.kv_heads + tile.kv_head;
  auto exists = [&](int row) { return unsigned(first_key + row) < problem.keys; };

  if (head_splits == 1) {
    const int width = kIsValue ? problem.value_dim : problem.key_dim;
    Element* to = static_cast<Element*>(kIsValue ? params.d_value : params.d_key) + first * width;
    writer.template write<Element>(gradient, {factor, factor}, width, [&](int row) {
      return RowAddress<Element>{to + row * problem.kv_heads * width, exists(row)};
    });
    return;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!exists(fragment_row(r))) continue;
    const int64_t row = first + fragment_row(r) * problem.kv_heads;
    float* sums = workspace.dkv_accumulator + (2 * row + kIsValue) * Dim + fragment_column(0);
#pragma unroll
    for (int c = 0; c < Dim / 4; c += 2) {
      add_pair(sums + 4 * c, factor * gradient(r, c), factor * gradient(r, c + 1));
    }
  }
}

}  // namespace jfa::attention

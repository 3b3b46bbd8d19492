// The score terms and the dense mask, which only the general kernels have. The forward and the backward pass
// of both families call these. Each option is a branch that a whole warp takes or skips.
//
// The backward pass must find the forward pass's logits to the bit: near -1e9, one bit is a factor of e^64.
// So the compiler is not left to choose which products to fuse with the sum that follows.
#pragma once

#include "attention/score/mask.cuh"
#include "attention/score/softmax.cuh"

namespace jfa::attention {

// Calls f(element, r, c) for each pair of a block. `start` is where the tile's KV head starts in the array.
// A pair outside the array, which is never visible, gets some element inside.
template <class T, int Columns, bool Transposed, class F>
__device__ __forceinline__ void for_each_pair(const Pairwise& array, int64_t start,
                                              const Block<Columns, Transposed>& block, F f) {
  // Both are 0, 1 or S.
  const uint32_t row_stride = Transposed ? array.key_stride : array.query_stride;
  const uint32_t column_bytes = (Transposed ? array.query_stride : array.key_stride) * sizeof(T);
  char* rows[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const uint64_t row = min(unsigned(block.rows[r]), block.row_count() - 1);
    rows[r] = static_cast<char*>(array.data) +
              (start + block.query_heads[r] * array.query_head_stride + row * row_stride) * sizeof(T);
  }
#pragma unroll
  for (int c = 0; c < Columns / 4; ++c) {
    const uint64_t column = min(unsigned(block.column(c)), block.column_count() - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) f(reinterpret_cast<T*>(rows[r] + column * column_bytes), r, c);
  }
}

template <int Columns, bool Transposed>
__device__ __forceinline__ void hide_masked(const Block<Columns, Transposed>& block,
                                            Visibility<Columns>& visible) {
  for_each_pair<uint8_t>(
      block.problem.mask, block.tile.mask_start, block,
      [&](const uint8_t* allowed, int r, int c) { visible.hide_if(!__ldg(allowed), r, c); });
}

__device__ inline float scale_of(const Problem& problem, const Tile& tile) {
  return problem.scales ? __ldg(problem.scales + int64_t{tile.batch} * problem.kv_heads + tile.kv_head)
                        : problem.scale;
}

// Scales and caps the products. on_cap(slope, r, c) is given the cap's derivative.
template <int Columns, bool Transposed, class OnCap>
__device__ __forceinline__ void scale_and_cap(const Block<Columns, Transposed>& block,
                                              Fragment<Columns>& scores, OnCap on_cap) {
  const float scale = scale_of(block.problem, block.tile), cap = block.problem.soft_cap;
  if (cap == 0) {
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale); });
    return;
  }
  // The hardware's tanh has 11 bits, too few for a logit near a cap of 50. The closed form cancels near 0,
  // which a large cap would magnify, so a series takes over there.
  const float to_argument = __fdividef(scale, cap);
  scores.for_each([&](float& score, int r, int c) {
    const float x = score * to_argument, growth = fast_exp2(2 * kLog2E * x);
    const float sigmoid = __fdividef(1, growth + 1);  // Of -2 x.
    const float tanh = fabsf(x) < 0.05f ? x * fmaf(x * x, -1.f / 3, 1) : fmaf(-2, sigmoid, 1);
    score = __fmul_rn(cap, tanh);
    // 1 - tanh^2 would cancel near the cap. Saturating is free, and turns inf * 0 into 0.
    on_cap(__saturatef(4 * sigmoid * (growth * sigmoid)), r, c);
  });
}

template <class T, int Columns, bool Transposed>
__device__ __forceinline__ void add_bias(const Block<Columns, Transposed>& block, Fragment<Columns>& logits) {
  for_each_pair<T>(block.problem.bias, block.tile.bias_start, block,
                   [&](const T* bias, int r, int c) { logits(r, c) += float(__ldg(bias)); });
}

// Adds the bias and ALiBi.
template <int Columns, bool Transposed>
__device__ __forceinline__ void add_terms(const Block<Columns, Transposed>& block,
                                          Fragment<Columns>& logits) {
  const Problem& problem = block.problem;
  if (problem.bias.data) {
    if (problem.bias_type == DType::kFloat32) add_bias<float>(block, logits);
    if (problem.bias_type == DType::kBfloat16) add_bias<__nv_bfloat16>(block, logits);
    if (problem.bias_type == DType::kFloat16) add_bias<__half>(block, logits);
  }
  if (problem.alibi_slopes) {
    const int64_t offset = query_offset(problem, block.tile.batch);
    float slope[2], distance[2];  // From the row to the thread's first column.
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      slope[r] = __ldg(problem.alibi_slopes + block.head(r));
      distance[r] = block.column(0) - block.rows[r] + (Transposed ? offset : -offset);
    }
    logits.for_each([&](float& logit, int r, int c) {
      logit = fmaf(-slope[r], fabsf(distance[r] + float(c / 2 * 8 + c % 2)), logit);
    });
  }
}

// What is visible in a block. `on_edge` says that the band or the segments may hide something.
template <bool General, int Columns, bool Transposed>
__device__ __forceinline__ Visibility<Columns> find_visible(const Block<Columns, Transposed>& block,
                                                            bool on_edge) {
  Visibility<Columns> visible;
  if (on_edge) visible = Visibility<Columns>(block);
  if constexpr (General) {
    if (block.problem.mask.data) hide_masked(block, visible);
  }
  return visible;
}

// Turns raw products into logits, -inf where hidden.
template <int Columns, bool Transposed, class OnCap>
__device__ __forceinline__ void to_logits(const Block<Columns, Transposed>& block, bool on_edge,
                                          const Visibility<Columns>& visible, Fragment<Columns>& scores,
                                          OnCap on_cap) {
  scale_and_cap(block, scores, on_cap);
  add_terms(block, scores);
  if (on_edge || block.problem.mask.data) visible.apply(scores);
}

template <int Columns, bool Transposed>
__device__ __forceinline__ void add_to_bias_gradient(const Pairwise& d_bias,
                                                     const Block<Columns, Transposed>& block,
                                                     const Visibility<Columns>& visible,
                                                     const Fragment<Columns>& d_logits) {
  for_each_pair<float>(d_bias, block.tile.d_bias_start, block, [&](float* sum, int r, int c) {
    // As a predicate: around atomicAdd the compiler would branch.
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.relaxed.gpu.global.add.f32 [%0], %1; }" ::"l"(sum),
        "f"(d_logits(r, c)), "r"(unsigned(visible(r, c))));
  });
}

}  // namespace jfa::attention

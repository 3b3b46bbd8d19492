// A bias with an element for each pair or for each key, and its gradient.
#pragma once

#include "attention/score/mask.cuh"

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

// Calls f(a value of the bias's type).
template <class F>
__device__ __forceinline__ void with_bias_type(const Problem& problem, F f) {
  if (problem.bias_type == DType::kFloat32) return f(float{});
  if (problem.bias_type == DType::kBfloat16) return f(__nv_bfloat16{});
  f(__half{});
}

// Like every term, it also multiplies the scores by a factor.
template <int Columns, bool Transposed>
__device__ __forceinline__ void add_bias(Fragment<Columns>& scores, float factor,
                                         const Block<Columns, Transposed>& block) {
  const Problem& problem = block.problem;
  auto add = [&]<class T>(T, auto to_float) {
    for_each_pair<T>(problem.bias, block.tile.bias_start, block, [&](const T* bias, int r, int c) {
      scores(r, c) = fmaf(scores(r, c), factor, to_float(__ldg(bias)));
    });
  };
  if constexpr (Transposed || Columns > 32) {
    with_bias_type(problem, [&]<class T>(T) { add(T{}, [](T value) { return float(value); }); });
  } else if (problem.bias_type == DType::kFloat32) {
    add(float{}, [](float value) { return value; });
  } else {
    // ptxas turns branches this short into predicates, and a third set of loads would spill registers.
    add(uint16_t{}, [&](uint16_t bits) {
      return problem.bias_type == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                                  : __uint_as_float(bits << 16);
    });
  }
}

// The same for a bias that all queries share, in a block of one query head. Load it while the product runs.
template <int Columns, bool Transposed>
class KeyBias {
 public:
  __device__ __forceinline__ void load(const Block<Columns, Transposed>& block) {
    const Pairwise& bias = block.problem.bias;
    const int64_t start = block.tile.bias_start + block.query_heads[0] * bias.query_head_stride;
    with_bias_type(block.problem, [&]<class T>(T) {
      auto of_key = [&](unsigned key) {
        return float(__ldg(static_cast<const T*>(bias.data) + start + key * unsigned(bias.key_stride)));
      };
      if constexpr (Transposed) {
#pragma unroll
        for (int r = 0; r < 2; ++r) by_row_[r] = of_key(min(unsigned(block.rows[r]), block.row_count() - 1));
      } else {
        by_column_.load_with(of_key, block);
      }
    });
  }

  __device__ __forceinline__ void add_to(Fragment<Columns>& scores, float factor) const {
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c) {
      const float of_column = Transposed ? 0 : by_column_(c);
#pragma unroll
      for (int r = 0; r < 2; ++r)
        scores(r, c) = fmaf(scores(r, c), factor, Transposed ? by_row_[r] : of_column);
    }
  }

 private:
  float by_row_[2];
  ColumnValues<float, Columns> by_column_;
};

template <int Columns, bool Transposed>
__device__ __forceinline__ void add_to_bias_gradient(const Pairwise& d_bias,
                                                     const Block<Columns, Transposed>& block,
                                                     const Visibility<Columns>& visible,
                                                     const Fragment<Columns>& d_logits) {
  for_each_pair<float>(d_bias, block.tile.d_bias_start, block, [&](float* sum, int r, int c) {
    add_atomically_if(visible(r, c), sum, d_logits(r, c));
  });
}

}  // namespace jfa::attention

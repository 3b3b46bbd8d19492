// From the products Q K^T to the scores that the softmax takes. The forward and the backward pass of both
// families share this. A kernel's features decide what a score is:
//
//   Features              A score is                      The softmax multiplies it by
//   plain, dropout, mask  the product                     the scale
//   cap                   tanh(scale * product / cap)     the cap
//   terms, general        the logit                       1
//
// The backward pass must find the forward pass's logits to the bit: near -1e9, one bit is a factor of e^64.
// So the compiler is not left to choose which products to fuse with the sum that follows.
#pragma once

#include "attention/score/bias.cuh"
#include "attention/score/relative_bias.cuh"
#include "attention/score/soft_cap.cuh"

namespace jfa::attention {

template <Features Which>
__device__ float softmax_scale(const Problem& problem) {
  return includes(Which, Features::kTerms) ? 1 : Which == Features::kCap ? problem.soft_cap : problem.scale;
}

// Of the products.
template <Features Which>
__device__ float scale_of(const Problem& problem, const Tile& tile) {
  return includes(Which, Features::kTerms) && problem.scales
             ? __ldg(problem.scales + int64_t{tile.batch} * problem.kv_heads + tile.kv_head)
             : problem.scale;
}

// Each option is a branch that a whole warp takes or skips. Call load() while the product runs, and apply()
// after it.
template <int Columns, bool Transposed, Features Which>
class ScoreTerms {
  static constexpr bool kGeneral = Which == Features::kGeneral;

 public:
  __device__ __forceinline__ void load(const Block<Columns, Transposed>& block) {
    if constexpr (!kGeneral) load_terms(block);
  }

  // on_cap(slope, r, c) is given the cap's derivative.
  template <class OnCap>
  __device__ __forceinline__ void apply(Fragment<Columns>& scores, const Block<Columns, Transposed>& block,
                                        OnCap on_cap) {
    const Problem& problem = block.problem;
    if constexpr (kGeneral) load_terms(block);  // It has no registers to hold them earlier.
    if constexpr (Which == Features::kCap) {
      const float to_argument = __fdividef(problem.scale, problem.soft_cap);
      if (are_all_small(scores, to_argument)) {
        scores.for_each(
            [&](float& score, int, int) { score = small_tanh(__fmul_rn(score, to_argument)).value; });
      } else {
        scores.for_each(
            [&](float& score, int, int) { score = any_tanh(__fmul_rn(score, to_argument)).value; });
      }
    } else if constexpr (includes(Which, Features::kTerms)) {
      scale_and_cap(scores, problem, on_cap);
      if (problem.bias.data) {
        if constexpr (kGeneral) {
          add_bias(block, scores);
        } else {
          key_bias_.add_to(scores);
        }
      }
      if (problem.alibi_slopes) add_alibi(scores);
      if (problem.relative_bias) relative_bias_.template add_to<Transposed || !kGeneral>(scores, block);
    }
  }

  __device__ __forceinline__ void apply(Fragment<Columns>& scores, const Block<Columns, Transposed>& block) {
    apply(scores, block, [](float, int, int) {});
  }

 private:
  __device__ __forceinline__ void load_terms(const Block<Columns, Transposed>& block) {
    if constexpr (!includes(Which, Features::kTerms)) return;
    const Problem& problem = block.problem;
    scale_ = scale_of<Which>(problem, block.tile);
    if (!kGeneral && problem.bias.data) key_bias_.load(block);
    if (problem.alibi_slopes) {
      const int64_t offset = query_offset(problem, block.tile.batch);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        slopes_[r] = __ldg(problem.alibi_slopes + block.head(r));
        distances_[r] = block.column(0) - block.rows[r] + (Transposed ? offset : -offset);
      }
    }
    if (problem.relative_bias) relative_bias_.load(block);
  }

  template <class OnCap>
  __device__ __forceinline__ void scale_and_cap(Fragment<Columns>& scores, const Problem& problem,
                                                OnCap on_cap) const {
    if (!kGeneral || problem.soft_cap == 0) {
      return scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale_); });
    }
    const float to_argument = __fdividef(scale_, problem.soft_cap);
    scores.for_each([&](float& score, int r, int c) {
      const Tanh tanh = any_tanh(__fmul_rn(score, to_argument));
      score = __fmul_rn(problem.soft_cap, tanh.value);
      on_cap(tanh.slope, r, c);
    });
  }

  __device__ __forceinline__ void add_alibi(Fragment<Columns>& logits) const {
    logits.for_each([&](float& logit, int r, int c) {
      logit = fmaf(-slopes_[r], fabsf(distances_[r] + float(c / 2 * 8 + c % 2)), logit);
    });
  }

  // Left unset, those of an absent term would hold their registers all around a main loop.
  float scale_;
  float slopes_[2] = {}, distances_[2] = {};  // ALiBi's, from each row to the thread's first column.
  KeyBias<Columns, Transposed> key_bias_{};
  RelativeBias<Columns, Transposed> relative_bias_{};
};

}  // namespace jfa::attention

// The online softmax over a thread's two rows.
#pragma once

#include <cfloat>

#include "arch/fragment.cuh"

namespace jfa::attention {

constexpr float kLog2E = 1.4426950408889634f;

// exp2f without its handling of subnormal results: one instruction.
__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A weight is exp2(fma(product, scale * log2(e), -row max * log2(e))), which rounds the row max on its own.
// Up to this size that changes a weight by less than float16 can tell. A larger row max is subtracted from
// the logits first, which is exact for those that have any weight.
constexpr float kMaxFoldedRowMax = 512;

// The part of a row max to subtract first: all of it or none.
__device__ inline float offset_of(float row_max) { return fabsf(row_max) > kMaxFoldedRowMax ? row_max : 0; }

// The product whose logit is lower by `offset`. Both passes must round a logit alike, so nothing is fused.
__device__ inline float subtract_offset(float product, float scale, float offset) {
  return __fdividef(__fmul_rn(product, scale) - offset, scale);
}

// What the forward pass keeps of a row: its probabilities are exp(logit - max) / sum. As one log-sum-exp, a
// max of -1e9 would swallow the sum.
struct RowStatistics {
  float max = -FLT_MAX;  // May lie a little below the highest logit: see OnlineSoftmax.
  float sum = 0;         // 0 if nothing was visible.

  // The backward pass takes the probabilities as exp2((logit - offset) * log2(e) - lse).
  __device__ float offset() const { return sum == 0 ? 0 : offset_of(max); }
  __device__ float lse() const { return sum == 0 ? INFINITY : fmaf(max - offset(), kLog2E, __log2f(sum)); }
};

// A number for each of a thread's two rows.
struct PerRow {
  float values[2];
};

// Weights are exp(logit - row max). Subtracting any other number gives the same softmax, so the row max is
// updated only once a logit exceeds it by a margin (conditional rescaling, from FlashAttention-4). Most
// blocks then need no shuffles and no correction of the output.
//
// `Logits` says that scores are finished logits. The scale of any others folds into the exponent's one
// multiply-add.
template <bool Logits>
class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;
  __device__ explicit OnlineSoftmax(float scale) : scale_(Logits ? 1 : scale) {}

  // Starts row r with one logit that has no value: a sink, or -inf.
  __device__ void reset(int r, float sink) {
    // Finite, so that a row with nothing visible gives exp(-inf) = 0 rather than NaN.
    row_max_[r] = sink == -INFINITY ? -FLT_MAX : sink;
    row_sum_[r] = sink == -INFINITY ? 0 : 0.25f;  // A quad has four threads.
  }

  // The highest of this thread's scores.
  template <int Columns>
  __device__ __forceinline__ static PerRow highest(Fragment<Columns>& scores) {
    float chains[2][2] = {{scores(0, 0), scores(0, 1)}, {scores(1, 0), scores(1, 1)}};
    scores.for_each([&](float score, int r, int c) {
      if (c >= 2) chains[r][c % 2] = fmaxf(chains[r][c % 2], score);
    });
    return {fmaxf(chains[0][0], chains[0][1]), fmaxf(chains[1][0], chains[1][1])};
  }

  // The same if it is not negative, and else any of them. Such floats are ordered as their bits are, and
  // Hopper compares three integers at once.
  template <int Columns>
  __device__ __forceinline__ static PerRow highest_if_positive(Fragment<Columns>& scores) {
    PerRow highest;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      auto bits = [&](int c) { return __float_as_int(scores(r, c)); };
      int chains[2] = {bits(0), bits(1)};
#pragma unroll
      for (int c = 2; c < Columns / 4; c += 2)
        chains[c / 2 % 2] = __vimax3_s32(chains[c / 2 % 2], bits(c), bits(c + 1));
      highest.values[r] = __int_as_float(max(chains[0], chains[1]));
    }
    return highest;
  }

  // Whether no negative score can call for a higher max, in any row of the warp.
  __device__ bool ignores_negative_scores() const {
    return __all_sync(kWholeWarp, fminf(row_max_[0], row_max_[1]) >= -kMarginBits / kLog2E);
  }

  // Whether the warp must call update_max() on this block: a row needs a higher max, or has an offset.
  __device__ bool needs_rescale(PerRow highest) const {
    const float excess =
        fmaxf(fmaf(highest.values[0], scale_, -row_max_[0]), fmaf(highest.values[1], scale_, -row_max_[1]));
    return __any_sync(kWholeWarp, has_offset() || excess > kMarginBits / kLog2E);
  }

  // Updates the row max, and subtracts any offsets from the scores. Returns the correction: what the earlier
  // weights must be multiplied by.
  template <int Columns>
  __device__ __forceinline__ PerRow update_max(PerRow highest, Fragment<Columns>& scores) {
    PerRow correction;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float logit = __fmul_rn(quad_max(highest.values[r]), scale_);
      const float new_max = logit > row_max_[r] ? logit : row_max_[r];
      correction.values[r] = fast_exp2((row_max_[r] - new_max) * kLog2E);
      row_max_[r] = new_max;
      row_sum_[r] *= correction.values[r];
    }
    if (__any_sync(kWholeWarp, has_offset())) {
      scores.for_each([&](float& score, int r, int) {
        const float offset = offset_of(row_max_[r]);
        score = Logits ? score - offset : subtract_offset(score, scale_, offset);
      });
    }
    return correction;
  }

  // What to subtract from row r's logits, in units of log 2.
  __device__ float shift(int r) const { return folded(r) * kLog2E; }

  // Turns scores into weights. Left to itself, ptxas starts with all the multiply-adds, while the exponential
  // units idle. `Paced` makes each few of them depend on an earlier sum, which spreads them among the
  // exponentials.
  template <bool Paced = false, int Columns>
  __device__ __forceinline__ void exponentiate(Fragment<Columns>& scores) {
    constexpr int kLag = 4;
    const float to_log2 = scale_ * kLog2E;
    float addends[2] = {-shift(0), -shift(1)}, next[2] = {addends[0], addends[1]};
    scores.for_each([&](float& score, int r, int c) {
      if (Paced && c >= kLag && c % kLag == 0) addends[r] = next[r], next[r] = fmaf(row_sum_[r], 0, next[r]);
      score = fast_exp2(fmaf(score, to_log2, addends[r]));
      row_sum_[r] += score;  // Of this thread's columns; finish() sums over the quad.
    });
  }

  // Likewise for row r alone.
  template <int Columns>
  __device__ __forceinline__ void exponentiate_row(Fragment<Columns>& scores, int r) {
    const float to_log2 = scale_ * kLog2E, addend = -shift(r);
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c)
      row_sum_[r] += scores(r, c) = fast_exp2(fmaf(scores(r, c), to_log2, addend));
  }

  // Likewise for weights of 2 to the power of exponent(score, r, c). Each pair is packed at once: behind a
  // branch, the compiler would leave that until the exponential units have nothing more to do.
  template <class Element, int Columns, class Exponent>
  __device__ __forceinline__ void exponentiate(Fragment<Columns>& scores,
                                               PackedFragment<Element, Columns>& weights, Exponent exponent) {
    scores.for_each([&](float& score, int r, int c) {
      score = fast_exp2(exponent(score, r, c));
      if (c % 2) weights.words[c / 2 * 2 + r] = pack_pair<Element>(scores(r, c - 1), score);
      row_sum_[r] += score;
    });
  }

  __device__ RowStatistics finish(int r) const { return {row_max_[r], quad_sum(row_sum_[r])}; }

 private:
  // Weights stay below 16, well inside float16. A smaller margin rounds fewer leading weights, but is slower.
  static constexpr int kMarginBits = 4;

  // Whether a row needs its max subtracted first. One that has seen nothing yet has nothing to subtract
  // it from, but cannot be told from one whose logits are all the lowest float, as a bias may make them.
  __device__ bool has_offset() const {
    auto is_huge = [](float row_max) {
      return fabsf(row_max) > kMaxFoldedRowMax && (Logits || row_max != -FLT_MAX);
    };
    return is_huge(row_max_[0]) || is_huge(row_max_[1]);
  }
  __device__ float folded(int r) const { return fabsf(row_max_[r]) > kMaxFoldedRowMax ? 0 : row_max_[r]; }

  float scale_;
  float row_max_[2] = {}, row_sum_[2] = {};
};

}  // namespace jfa::attention

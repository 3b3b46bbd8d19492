// The online softmax of one run of keys, with weights in e4m3.
#pragma once

#include "arch/float8.cuh"
#include "arch/sm90/wgmma8.cuh"
#include "attention/score/softmax.cuh"

namespace jfa::attention::fp8 {

// At 8 bits the arithmetic between the products sets the speed. So a block is first tried with the row max as
// it stands, with no search for its own. The row sums, which are needed anyway, show whether a weight passed
// e4m3's range. Only then is the block done again.
template <int Keys>
class Softmax {
 public:
  using Scores = Fragment<Keys>;
  using Weights = jfa::sm90::PackedFragment8<Keys>;

  __device__ void start(float scale) {
    scale_ = scale;
#pragma unroll
    for (int r = 0; r < 2; ++r) row_max_[r] = -FLT_MAX, row_sum_[r] = 0;
  }

  // Returns false, and adds nothing to the sums, if the warp must call raise_max() and weigh() instead.
  __device__ __forceinline__ bool try_to_weigh(const Scores& scores, Weights& weights) {
    const Sums sums = exponentiate(scores, weights, trial_addends_);
    // Positive floats are ordered as their bits are, with NaN last.
    if (__any_sync(kWholeWarp, sums.largest_group > __float_as_int(e4m3::kMax))) return false;
    add(sums);
    return true;
  }

  // Takes the block's max into the row max, and subtracts any offsets from the scores. Returns what the
  // earlier weights must be multiplied by.
  __device__ __forceinline__ PerRow raise_max(Scores& scores) {
    const PerRow highest = OnlineSoftmax<false>::highest(scores);
    PerRow correction;
    bool has_offset = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float logit = __fmul_rn(quad_max(highest.values[r]), scale_);
      const float new_max = fmaxf(row_max_[r], logit - (fabsf(logit) < kMaxLiftedLogit ? kLift : 0));
      correction.values[r] = fast_exp2((row_max_[r] - new_max) * kLog2E);
      row_max_[r] = new_max;
      row_sum_[r] *= correction.values[r];
      // A row with an offset, or that has seen nothing, fails every trial.
      trial_addends_.values[r] = offset_of(new_max) == 0 ? -new_max * kLog2E : INFINITY;
      has_offset |= offset_of(new_max) != 0 && new_max != -FLT_MAX;
    }
    if (__any_sync(kWholeWarp, has_offset))
      scores.for_each(
          [&](float& score, int r, int) { score = subtract_offset(score, scale_, offset_of(row_max_[r])); });
    return correction;
  }

  __device__ __forceinline__ void weigh(const Scores& scores, Weights& weights) {
    auto addend = [&](int r) { return trial_addends_.values[r] == INFINITY ? 0 : trial_addends_.values[r]; };
    add(exponentiate(scores, weights, {addend(0), addend(1)}));
  }

  __device__ RowStatistics finish(int r) const { return {row_max_[r], quad_sum(row_sum_[r])}; }

 private:
  // The row max lies so far below the highest logit that this has the weight 24, in a range from 2^-9 to 448.
  // More would keep smaller weights, and fail more trials.
  static constexpr float kLift = 3.1780538f;
  static constexpr float kMaxLiftedLogit = 1e6f;  // Beyond it, float32 would round the lift badly.
  static constexpr int kGroup = 8;

  struct Sums {
    float rows[2];
    int largest_group;  // The bits of the largest sum over kGroup weights.
  };

  // A word takes four of a row's weights as they come. TurnedValues has the keys in that order.
  __device__ __forceinline__ Sums exponentiate(const Scores& scores, Weights& weights, PerRow addends) const {
    const float to_log2 = scale_ * kLog2E;
    Sums sums;
#pragma unroll
    for (int first = 0; first < Scores::kColumns; first += kGroup) {
      int group_bits[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float w[kGroup], group;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          w[i] = fast_exp2(fmaf(scores(r, first + i), to_log2, addends.values[r]));
          group = i == 0 ? w[i] : group + w[i];
        }
        weights.words[first / 2 + r] = e4m3::pack(w[0], w[1], w[2], w[3]);
        weights.words[first / 2 + 2 + r] = e4m3::pack(w[4], w[5], w[6], w[7]);
        sums.rows[r] = first == 0 ? group : sums.rows[r] + group;
        group_bits[r] = __float_as_int(group);
      }
      sums.largest_group = __vimax3_s32(first == 0 ? 0 : sums.largest_group, group_bits[0], group_bits[1]);
    }
    return sums;
  }

  __device__ void add(const Sums& sums) { row_sum_[0] += sums.rows[0], row_sum_[1] += sums.rows[1]; }

  float scale_;
  float row_max_[2] = {}, row_sum_[2] = {};  // A sum is of this thread's columns.
  PerRow trial_addends_;
};

}  // namespace jfa::attention::fp8

// The backward pass between its products: K Q^T becomes P^T, and V dO^T becomes dS^T.
#pragma once

#include "attention/dropout.cuh"
#include "attention/features.cuh"

namespace jfa::attention {

template <int Queries>
struct alignas(16) QueryStatistics {
  float lse[Queries];  // In base 2, unless the kernel is general.
  float delta[Queries];
};

template <int Queries, bool General>
class BackwardScores {
 public:
  // `on_edge` says that the band or the segments may hide something in the block.
  __device__ __forceinline__ BackwardScores(const Block<Queries, true>& block, bool on_edge)
      : block_(block), on_edge_(on_edge), visible_(find_visible<General>(block, on_edge)) {}

  template <class Lse>
  __device__ __forceinline__ void to_weights(Fragment<Queries>& scores, const Lse& lse) {
    if constexpr (General) {
      to_logits(block_, on_edge_, visible_, scores,
                [&](float slope, int r, int c) { cap_slopes_(r, c) = slope; });
      scores.for_each([&](float& logit, int, int c) { logit = fast_exp2((logit - lse(c)) * kLog2E); });
    } else {
      if (on_edge_) visible_.apply(scores);
      const float to_log2 = block_.problem.scale * kLog2E;
      scores.for_each([&](float& score, int, int c) { score = fast_exp2(fmaf(score, to_log2, -lse(c))); });
    }
  }

  // `d` goes from the weights' gradient to that of the scaled products. Dropout also zeroes what it removes
  // from `weights`.
  template <class Delta, class Dropout>
  __device__ __forceinline__ void to_d_scores(Fragment<Queries>& d, Fragment<Queries>& weights,
                                              const Delta& delta, const Dropout& dropout,
                                              const Pairwise& d_bias) const {
    if (dropout.is_on()) {
      const float gain = dropout_gain<DropoutUse::kAlways>(block_.problem);
      dropout.for_each([&](bool kept, int r, int c) {
        d(r, c) = weights(r, c) * fmaf(d(r, c), kept ? gain : 0, -delta(c));
        weights(r, c) = kept ? weights(r, c) : 0;
      });
    } else {
      d.for_each([&](float& d_weight, int r, int c) { d_weight = weights(r, c) * (d_weight - delta(c)); });
    }
    if constexpr (General) {
      if (d_bias.data) add_to_bias_gradient(d_bias, block_, visible_, d);
      if (block_.problem.soft_cap == 0) return;
      d.for_each([&](float& d_logit, int r, int c) { d_logit *= cap_slopes_(r, c); });
    }
  }

 private:
  Block<Queries, true> block_;
  bool on_edge_;
  Visibility<Queries> visible_;
  Fragment<Queries> cap_slopes_;
};

}  // namespace jfa::attention

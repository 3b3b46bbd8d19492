// The backward pass between its products: K Q^T becomes P^T, and V dO^T becomes dS^T.
#pragma once

#include "attention/score/dropout.cuh"
#include "attention/score/terms.cuh"

namespace jfa::attention {

// RowStatistics explains the first two.
template <int Queries>
struct alignas(16) QueryStatistics {
  float offset[Queries], lse[Queries], delta[Queries];
};

// The offsets of a block's queries, in shared memory. Almost always all are 0, which the warp finds out with
// one load for each thread. That load has a long latency, so construct this well before calling any().
template <int Queries>
class QueryOffsets {
 public:
  __device__ explicit QueryOffsets(const float* offsets) : offsets_(offsets) {
    static_assert(Queries <= 4 * kWarpThreads);
    const int lane = fresh_lane_index();
    own_ = reinterpret_cast<const uint4*>(offsets)[min(lane, Queries / 4 - 1)];
  }

  __device__ bool any() const { return __any_sync(kWholeWarp, own_.x | own_.y | own_.z | own_.w); }

  // `scale` turns a score into a logit.
  __device__ __forceinline__ void subtract_from(Fragment<Queries>& scores, float scale) const {
    const SharedColumnValues<float, 0> offset(offsets_);
    scores.for_each([&](float& score, int, int c) { score = subtract_offset(score, scale, offset(c)); });
  }

 private:
  const float* offsets_;
  uint4 own_;
};

template <int Queries, bool General>
class BackwardScores {
 public:
  // `on_edge` says that the band or the segments may hide something in the block.
  __device__ __forceinline__ BackwardScores(const Block<Queries, true>& block, bool on_edge)
      : block_(block), on_edge_(on_edge), visible_(find_visible<General>(block, on_edge)) {}

  // Hidden scores become -inf. A general kernel also turns the others into logits.
  __device__ __forceinline__ void apply_options(Fragment<Queries>& scores) {
    if constexpr (General) {
      to_logits(block_, on_edge_, visible_, scores,
                [&](float slope, int r, int c) { cap_slopes_(r, c) = slope; });
    } else if (on_edge_) {
      visible_.apply(scores);
    }
  }

  // What is still to be multiplied in after that.
  __device__ float scale() const { return General ? 1 : block_.problem.scale; }

  // For scores from which the offsets have been subtracted.
  template <class Lse>
  __device__ __forceinline__ void to_weights(Fragment<Queries>& scores, const Lse& lse) const {
    const float to_log2 = scale() * kLog2E;
    scores.for_each([&](float& score, int, int c) { score = fast_exp2(fmaf(score, to_log2, -lse(c))); });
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

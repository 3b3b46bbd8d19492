// A bias that depends on the distance from a query's position to a key, and its gradient.
#pragma once

#include "attention/score/block.cuh"

namespace jfa::attention {

// The distances of a thread's pairs: the key's index minus the query's position.
template <int Columns, bool Transposed>
class Distances {
 public:
  static constexpr int kSign = Transposed ? -1 : 1;  // What a step along a row adds.

  __device__ explicit Distances(const Block<Columns, Transposed>& block) : radius_(block.problem.radius) {
    // Any longer distance is beyond the radius as well.
    constexpr int64_t kFarthest = 1 << 30;
    const int64_t first =
        kSign * int64_t{block.column(0) - block.rows[0]} - query_offset(block.problem, block.tile.batch);
    first_[0] = clamped(first, -kFarthest, kFarthest);
    first_[1] = first_[0] - kSign * (block.rows[1] - block.rows[0]);
  }

  __device__ int operator()(int r, int c) const { return first_[r] + kSign * (c / 2 * 8 + c % 2); }

  // An index into a table of 2 radius + 1 entries.
  __device__ unsigned entry(int distance) const { return clamped(distance + radius_, 0, 2 * radius_); }

  // Whether all the warp's pairs are beyond the radius. In a long sequence, most blocks are.
  __device__ bool are_all_far() const {
    auto is_flat = [&](int r) { return entry((*this)(r, 0)) == entry((*this)(r, Columns / 4 - 1)); };
    return __all_sync(kWholeWarp, is_flat(0) && is_flat(1));
  }

 private:
  int radius_, first_[2];
};

// Construct it while the product runs, since it loads what far pairs get.
template <int Columns, bool Transposed>
class RelativeBias {
 public:
  __device__ __forceinline__ void load(const Block<Columns, Transposed>& block) {
    const Distances distances(block);
    all_far_ = distances.are_all_far();
#pragma unroll
    for (int r = 0; r < 2; ++r) far_[r] = __ldg(table(block, r) + distances.entry(distances(r, 0)));
  }

  template <bool OneHead>
  __device__ __forceinline__ void add_to(Fragment<Columns>& logits,
                                         const Block<Columns, Transposed>& block) const {
    if (all_far_) return logits.for_each([&](float& logit, int r, int) { logit += far_[r]; });
    const Distances distances(block);
    auto load = [&](int r, int c) { return table(block, r)[distances.entry(distances(r, c))]; };
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c) {
      if (c % 8 == 0) __syncwarp();  // Or ptxas would start more loads than there are registers for.
      const float first = load(0, c);
      logits(0, c) += first;
      // Within one head, the second row repeats the first, one pair of columns on.
      if (OneHead && c + 2 < Columns / 4) logits(1, c + 2) += first;
      if (!OneHead || c < 2) logits(1, c) += load(1, c);
    }
  }

 private:
  __device__ static const float* table(const Block<Columns, Transposed>& block, int r) {
    return block.problem.relative_bias + block.head(r) * (2 * block.problem.radius + 1);
  }

  bool all_far_;
  float far_[2];
};

// Adds the sum over each diagonal of a warp's 16 keys to the gradient. No two lanes add to one entry.
template <int Queries>
__device__ __forceinline__ void add_to_relative_bias_gradient(const BackwardParams& params,
                                                              const Block<Queries, true>& block,
                                                              Fragment<Queries>& d_logits) {
  constexpr int kPairs = Queries / 8;
  const int radius = block.problem.radius, lane = fresh_lane_index(), quad = lane / 4, in_quad = lane % 4;
  const unsigned strip = max(block.rows[0] - quad + kWarpRows - 1, 0) / kWarpRows;
  float* gradient = params.d_relative_bias +
                    (block.head(0) * params.d_relative_bias_copies + strip % params.d_relative_bias_copies) *
                        (2 * radius + 1);
  const Distances distances(block);

  float ends[2] = {};  // For the first and the last entry, which many diagonals share.
  if (distances.are_all_far()) {
    float sums[2] = {};
    d_logits.for_each([&](float d_logit, int r, int) { sums[r] += d_logit; });
    ends[0] = (distances(0, 0) < 0 ? sums[0] : 0) + (distances(1, 0) < 0 ? sums[1] : 0);
    ends[1] = (distances(0, 0) < 0 ? 0 : sums[0]) + (distances(1, 0) < 0 ? 0 : sums[1]);
  } else {
    // A thread's second row continues the diagonals of its first, one pair of columns on. Step n takes the
    // diagonal that passes through column 8 n of the quad's first row. That crosses each later column in a
    // later quad, or, past the last quad, 8 columns earlier in one of the first.
    float earlier[2] = {};
#pragma unroll
    for (int n = -1; n <= kPairs; ++n) {
      float sum = 0;
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float own = (0 <= n && n < kPairs ? d_logits(0, 2 * n + odd) : 0) +
                          (n + 1 < kPairs ? d_logits(1, 2 * n + 2 + odd) : 0);
        const int source = quad + 2 * in_quad + odd;
        const float theirs = n < kPairs ? __shfl_sync(kWholeWarp, own, source % 8 * 4 + in_quad) : 0;
        sum += source < 8 ? theirs : earlier[odd];
        earlier[odd] = theirs;
      }
      sum = quad_sum(sum);
      const int distance = distances(0, 0) + 2 * in_quad - 8 * n;
      if (in_quad != (n & 3)) continue;
      if (abs(distance) < radius) add_atomically(gradient + radius + distance, sum);
      ends[0] += distance <= -radius ? sum : 0;
      ends[1] += distance > -radius && distance >= radius ? sum : 0;
    }
  }
  // Even lanes sum the first end, and odd lanes the other.
  float end = (lane % 2 ? ends[1] : ends[0]) + __shfl_xor_sync(kWholeWarp, lane % 2 ? ends[0] : ends[1], 1);
#pragma unroll
  for (int lanes = 2; lanes < kWarpThreads; lanes *= 2) end += __shfl_xor_sync(kWholeWarp, end, lanes);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (lane == side && end != 0) add_atomically(gradient + side * 2 * radius, end);
    __syncwarp();  // Orders the warp's additions to one entry.
  }
}

}  // namespace jfa::attention

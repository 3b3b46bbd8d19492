// A number for each token of a pair of chunks, and their running sums and products. A quad has them all, laid
// out as a row of a PairFragment.
#pragma once

#include "kda/sm90/pair.cuh"

namespace jfa::kda::sm90::by_head {

struct TokenRow {
  float values[2 * kRun];

  __device__ float& operator[](int c) { return values[c]; }
  __device__ float operator[](int c) const { return values[c]; }

  template <class F>
  __device__ __forceinline__ static TokenRow of(F f) {
    TokenRow row;
#pragma unroll
    for (int c = 0; c < 2 * kRun; ++c) row[c] = f(c);
    return row;
  }

  __device__ __forceinline__ static TokenRow load(const float* by_token) {
    return of([&](int c) { return by_token[token_of(c)]; });
  }

  // Over the tokens before each, or after it. None is a difference or a quotient. By a whole warp.
  __device__ __forceinline__ TokenRow sums_before() const { return scan<false>(0.f, cute::plus{}); }
  __device__ __forceinline__ TokenRow sums_after() const { return scan<true>(0.f, cute::plus{}); }
  __device__ __forceinline__ TokenRow products_before() const { return scan<false>(1.f, cute::multiplies{}); }
  __device__ __forceinline__ TokenRow products_after() const { return scan<true>(1.f, cute::multiplies{}); }

 private:
  template <bool Backwards, class Join>
  __device__ __forceinline__ TokenRow scan(float identity, Join join) const {
    const auto at = [](int n) { return Backwards ? 2 * kRun - 1 - n : n; };
    TokenRow result;
    float other_chunk = identity;
#pragma unroll
    for (int first = 0; first < 2 * kRun; first += kRun) {
      // `total` grows from the run to the chunk, and `running` gains what comes ahead of the run.
      float total = values[at(first)], running = other_chunk;
#pragma unroll
      for (int n = 1; n < kRun; ++n) total = join(total, values[at(first + n)]);
#pragma unroll
      for (int lanes = 1; lanes < 4; lanes *= 2) {
        const float other = __shfl_xor_sync(kWholeWarp, total, lanes);
        if (bool(lane_index() & lanes) != Backwards) running = join(running, other);
        total = join(total, other);
      }
#pragma unroll
      for (int n = first; n < first + kRun; ++n)
        result[at(n)] = running, running = join(running, values[at(n)]);
      other_chunk = total;
    }
    return result;
  }
};

}  // namespace jfa::kda::sm90::by_head

// The second half of gradients.cuh: takes the gradients of a pair of chunks through its decays.
//
// Everything is a sum over pairs of a writer and a reader. As in matrices.cuh, the 64 tokens are halved again
// and again. Each halving adds the pairs that its border parts, as products on the tensor cores. The pairs
// within a run of 8 tokens are left to its thread.
//
// A token's d_g sums the pairs whose decay spans it. It is built from such pairs alone, since a difference of
// larger sums would drown it under a steep decay.
#pragma once

#include "kda/sm90/pair.cuh"

namespace jfa::kda::sm90::by_channel {

// dP or dA, rounded to TF32. Outside the blocks of 8 x 8 on the diagonal, the lower triangle is mirrored.
struct alignas(16) PairMatrix {
  float entries[kPair][kPair + 4];

  struct Eight {
    float values[kRun];
  };

  __device__ __forceinline__ Eight eight(int row, int column) const {
    const float4* from = reinterpret_cast<const float4*>(&entries[row][column]);
    const float4 a = from[0], b = from[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  // Adds x times the block that joins the chunks which start at `from` and `to`. Within one chunk, only the
  // pairs count whose runs are parted by a border between spans of `runs` runs.
  __device__ __forceinline__ void add_product(Run& sums, const Run& x, int from, int to, int runs = 0) const {
    const int token = column_of(fragment_row(0)), apart = token / kRun ^ lane_index() % 4;
    const bool counts = runs == 0 || (apart >= runs && apart < 2 * runs);
#pragma unroll
    for (int c = 0; c < kRun; c += 2) {
      const Eight right = counts ? eight(to + token + c, from + first_of_run()) : Eight{};
#pragma unroll
      for (int d = 0; d < kRun; d += 2) {
        add_piece(sums.values + 2 * c, {x(0, d), x(0, d + 1)}, {x(1, d), x(1, d + 1)},
                  {right.values[d], right.values[d + 1]});
      }
    }
  }
};

struct PairMatrices {
  PairMatrix d_scores, d_a;
};

struct RunInputs {
  Run q, k, decay;  // q is scaled.
};

// The gradients of a run's operands, from all pairs that leave the span in which it lies so far.
struct alignas(16) RunGradients {
  Run q, k;       // Of those decayed from the span's start.
  Run write;      // Of k, decayed to the span's end.
  float over[2];  // The sum of the pairs that pass over the whole span.
};

// A run's operands, and the decays that take them to the ends of a longer span.
struct RunOperands {
  Run q, k, write;
  float decay[2];     // Over the run.
  float other[2][2];  // Over the other half of the span of 2 runs, and of 4.

  __device__ __forceinline__ explicit RunOperands(const RunInputs& x) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float from_start = 1.f, to_end = 1.f;
#pragma unroll
      for (int i = 0, j = kRun - 1; i < kRun; ++i, --j) {
        from_start *= x.decay(r, i);
        q(r, i) = x.q(r, i) * from_start, k(r, i) = x.k(r, i) * from_start, write(r, j) = x.k(r, j) * to_end;
        to_end *= x.decay(r, j);
      }
      decay[r] = from_start;
      other[r][0] = __shfl_xor_sync(kWholeWarp, from_start, 1);
      other[r][1] = __shfl_xor_sync(kWholeWarp, from_start * other[r][0], 2);
    }
  }

  __device__ float over_chunk(int r) const { return decay[r] * other[r][0] * other[r][1]; }

  // The decay between the run and the start, or else the end, of its span of 1, 2 or 4 runs.
  __device__ __forceinline__ float beyond(int r, int runs, bool to_start) const {
    float product = 1.f;
    if (runs >= 2 && bool(lane_index() & 1) == to_start) product *= other[r][0];
    if (runs >= 4 && bool(lane_index() & 2) == to_start) product *= other[r][1];
    return product;
  }

  // `x` as a left operand for such a span.
  __device__ __forceinline__ Run widened(Run x, int runs, bool to_start) const {
    const float factors[2] = {kRoundsToTf32 * beyond(0, runs, to_start),
                              kRoundsToTf32 * beyond(1, runs, to_start)};
    x.for_each([&](float& value, int r, int) { value *= factors[r]; });
    return x;
  }

  // The sum of the pairs that enter such a span and end in this run, or that start in the run and leave it.
  __device__ __forceinline__ float entering(const RunGradients& d, int r, int runs) const {
    return (dot(q, d.q, r) + dot(k, d.k, r)) * beyond(r, runs, true);
  }
  __device__ __forceinline__ float leaving(const RunGradients& d, int r, int runs) const {
    return dot(write, d.write, r) * beyond(r, runs, false);
  }

  __device__ __forceinline__ static float dot(const Run& a, const Run& b, int r) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum += a(r, i) * b(r, i);
    return sum;
  }
};

// From the pair of chunks to each. `through` has each row's sum over the values of S dS'.
__device__ __forceinline__ void halve_pair(RunGradients& d_early, RunGradients& d_late,
                                           const RunOperands& early, const RunOperands& late,
                                           const float* through, const PairMatrices& pairs) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float first = early.over_chunk(r), second = late.over_chunk(r);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      d_late.q(r, i) *= first, d_late.k(r, i) *= first, d_early.write(r, i) *= second;
    const float over = through[r] * first * second;
    d_early.over[r] = over + quad_sum(late.entering(d_late, r, 4));
    d_late.over[r] = over + quad_sum(early.leaving(d_early, r, 4));
  }
  const Run write = early.widened(early.write, 4, false);
  pairs.d_scores.add_product(d_late.q, write, 0, kChunk);
  pairs.d_a.add_product(d_late.k, write, 0, kChunk);
  pairs.d_scores.add_product(d_early.write, late.widened(late.q, 4, true), kChunk, 0);
  pairs.d_a.add_product(d_early.write, late.widened(late.k, 4, true), kChunk, 0);
}

// From spans of 2 or 4 runs to their halves of `runs`, in the chunk that starts at `first`. Since the
// matrices are mirrored, one product takes the earlier half's operands to the later half, and the later
// half's back.
__device__ __forceinline__ void halve_span(RunGradients& d, const RunOperands& x, const PairMatrices& pairs,
                                           int first, int runs) {
  const bool is_later = lane_index() & runs;
  const auto multiply = [&](const PairMatrix& matrix, Run left) {
    left.for_each([&](float& value, int r, int i) { value = is_later ? value : x.write(r, i); });
    Run sums{};
    matrix.add_product(sums, x.widened(left, runs, is_later), first, first, runs);
    return sums;
  };
  const Run by_scores = multiply(pairs.d_scores, x.q), by_a = multiply(pairs.d_a, x.k);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float other = runs == 1 ? x.other[r][0] : x.other[r][1], entering = x.entering(d, r, runs),
                leaving = x.leaving(d, r, runs);
    float passing = other * (is_later ? entering : leaving);
    const float neighbours = __shfl_xor_sync(kWholeWarp, passing, 1);
    if (runs == 2) passing += neighbours;
    d.over[r] += __shfl_xor_sync(kWholeWarp, passing, runs);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (is_later) {
        d.q(r, i) = fmaf(d.q(r, i), other, by_scores(r, i)), d.k(r, i) = fmaf(d.k(r, i), other, by_a(r, i));
      } else {
        d.write(r, i) = fmaf(d.write(r, i), other, by_scores(r, i)) + by_a(r, i);
      }
    }
  }
}

struct RunResults {
  Run d_q, d_k, d_g;
};

// Adds the pairs within the run.
//
// The next token's d_g gains the pairs that start at this one, and loses those that end here. A token's pair
// with itself stays out of both, or its rounding would drown the rest under a steep decay.
__device__ __forceinline__ RunResults finish_run(RunGradients d, const RunInputs& x,
                                                 const PairMatrices& pairs, int first, float scale) {
  first += first_of_run();
  float d_g[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float from_start = 1.f, to_end = 1.f;
    d_g[r] = d.over[r];
#pragma unroll
    for (int i = 0, j = kRun - 1; i < kRun; ++i, --j) {
      from_start *= x.decay(r, i);
      d.q(r, i) *= from_start, d.k(r, i) *= from_start, d.write(r, j) *= to_end;
      d_g[r] = fmaf(x.q(r, i), d.q(r, i), fmaf(x.k(r, i), d.k(r, i), d_g[r]));
      to_end *= x.decay(r, j);
    }
  }

  Run between;  // The decay from each earlier token to token i.
  float d_own[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const auto d_scores = pairs.d_scores.eight(first + i, first), d_a = pairs.d_a.eight(first + i, first);
    d_own[i] = d_scores.values[i];
    between.for_each([&](float& decay, int r, int j) {
      if (j >= i) return;
      decay = j == i - 1 ? x.decay(r, i) : decay * x.decay(r, i);
      const float key = x.k(r, j) * decay;
      d.q(r, i) += d_scores.values[j] * key, d.k(r, i) += d_a.values[j] * key;
      d.write(r, j) += decay * (d_scores.values[j] * x.q(r, i) + d_a.values[j] * x.k(r, i));
    });
  }

  RunResults results;
  results.d_g.for_each([&](float& result, int r, int i) {
    if (x.decay(r, i) == 0.f) d_g[r] = 0.f;  // Exactly, so that one segment's rounding stays out of the next.
    result = d_g[r];
    results.d_q(r, i) = scale * (d.q(r, i) + d_own[i] * x.k(r, i));
    results.d_k(r, i) = d.k(r, i) + d.write(r, i) + d_own[i] * x.q(r, i);
    d_g[r] += x.k(r, i) * (d.write(r, i) - d.k(r, i)) - x.q(r, i) * d.q(r, i);
  });
  return results;
}

}  // namespace jfa::kda::sm90::by_channel

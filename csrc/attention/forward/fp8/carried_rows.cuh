// Keeps long rows accurate. An 8-bit WGMMA drops what lies 14 bits below its running sum, and e4m3 drops a
// weight 16 bits below the row's highest. So a tile takes its keys in runs, each with a softmax of its own,
// and merges them as split-KV does. The runs of a sweep are merged in float16 in shared memory, and the
// sweeps in float32 in the workspace.
#pragma once

#include "attention/score/softmax.cuh"

namespace jfa::attention::fp8 {

// The statistics of a thread's two rows over some of their keys.
struct RowTotals {
  RowStatistics rows[2];

  struct Shares {
    float own, other;
  };

  // Takes in more keys of row r. Returns what part of the weight the old and the new ones have.
  __device__ Shares merge(int r, RowStatistics other) {
    const float max = fmaxf(rows[r].max, other.max);
    const float own_sum = rows[r].sum * fast_exp2((rows[r].max - max) * kLog2E);
    const float other_sum = other.sum * fast_exp2((other.max - max) * kLog2E);
    rows[r] = {max, own_sum + other_sum};
    return {own_sum * inverse_sum(r), other_sum * inverse_sum(r)};
  }

  // Finite for a row that has seen nothing.
  __device__ float inverse_sum(int r) const { return __fdividef(1, fmaxf(rows[r].sum, FLT_MIN)); }

  // As ForwardRows asks of a softmax.
  __device__ RowStatistics finish(int r) const { return rows[r]; }
};

// A warp's 16 rows over the keys so far: their weighted means as pairs of type `Pair`, and their statistics.
// A mean is of e4m3 numbers, so float16 has the range. A thread reads back only the means that it stored.
template <class Pair, int Dim>
class CarriedRows {
 public:
  __device__ __forceinline__ void store(const Fragment<Dim>& means, const RowTotals& totals) {
    const unsigned lane = fresh_lane_index();
    totals_[lane / 4] = totals;  // A quad agrees on them.
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      Vector vector;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float* pair = means.values + 2 * (i * kPairs + j);
        narrow(vector.pairs[j], {pair[0], pair[1]});
      }
      vectors_[i][lane] = reinterpret_cast<const uint4&>(vector);
    }
    __syncwarp();
  }

  // `factors` times `out` are the means over the keys of `totals`. Afterwards `out` itself is the means over
  // those and these.
  __device__ __forceinline__ void merge_into(Fragment<Dim>& out, PerRow factors, RowTotals& totals) const {
    const unsigned lane = fresh_lane_index();
    RowTotals::Shares shares[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      shares[r] = totals.merge(r, totals_[lane / 4].rows[r]);
      shares[r].own *= factors.values[r];
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 words = vectors_[i][lane];
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float2 carried = widen(reinterpret_cast<const Vector&>(words).pairs[j]);
        float* pair = out.values + 2 * (i * kPairs + j);
        pair[0] = fmaf(pair[0], shares[j % 2].own, carried.x * shares[j % 2].other);
        pair[1] = fmaf(pair[1], shares[j % 2].own, carried.y * shares[j % 2].other);
      }
    }
    __syncwarp();
  }

 private:
  // A fragment's pairs belong to its two rows in turn.
  static constexpr int kPairs = sizeof(uint4) / sizeof(Pair), kVectors = Dim / 4 / kPairs;

  struct alignas(uint4) Vector {
    Pair pairs[kPairs];
  };

  __device__ static void narrow(float2& to, float2 from) { to = from; }
  __device__ static void narrow(__half2& to, float2 from) { to = __float22half2_rn(from); }
  __device__ static float2 widen(float2 pair) { return pair; }
  __device__ static float2 widen(__half2 pair) { return __half22float2(pair); }

  uint4 vectors_[kVectors][kWarpThreads];
  RowTotals totals_[kWarpThreads / 4];
};

}  // namespace jfa::attention::fp8

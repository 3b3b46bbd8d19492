// Keeps long rows accurate. An 8-bit WGMMA drops what lies 14 bits below its running sum, and e4m3 drops a
// weight about as far below the row's highest. So a tile takes its keys in runs, each with a softmax of its
// own, and merges them as split-KV does. The runs of a sweep are merged in float16 in shared memory, and the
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
  __device__ float inverse_sum(int r) const { return __fdividef(1, rows[r].sum + FLT_MIN); }

  // As ForwardRows asks of a softmax.
  __device__ RowStatistics finish(int r) const { return rows[r]; }
};

// A warp's 16 rows over some of their keys: their weighted means and their statistics. Each thread keeps
// the values of its own fragment, 8 to a vector. `Pair` is the type of two.
template <class Pair, int Dim>
struct RowMeans {
  static constexpr int kVectors = Dim / 16;

  struct alignas(16) Vector {
    Pair pairs[4];  // Of the thread's two rows in turn.
  };

  Vector vectors[kVectors][kWarpThreads];
  RowTotals totals[kWarpThreads / 4];
};

// Over a tile's finished sweeps.
template <int Dim>
using SweptRows = RowMeans<float2, Dim>;

// Over the finished runs of a sweep. These are means of e4m3 numbers, so float16 has the range.
template <int Dim>
class CarriedRows {
  using Means = RowMeans<__half2, Dim>;

 public:
  // Takes in a run, whose means are `factors` times `sums`. `is_first` says that these rows hold nothing yet.
  __device__ __forceinline__ void add(const Fragment<Dim>& sums, PerRow factors, RowTotals totals,
                                      bool is_first) {
    const unsigned lane = fresh_lane_index();
    const RowTotals earlier = is_first ? RowTotals{} : means_.totals[lane / 4];
    __half2 kept[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto [own, other] = totals.merge(r, earlier.rows[r]);
      factors.values[r] *= own;
      kept[r] = __float2half2_rn(other);
    }
#pragma unroll
    for (int i = 0; i < Means::kVectors; ++i) {
      const uint4 vector = is_first ? uint4{} : words(i, lane);
      auto pair = [&](int j) {
        const float *values = sums.values + 8 * i + 2 * j, factor = factors.values[j % 2];
        const __half2 merged = __hfma2(reinterpret_cast<const __half2*>(&vector)[j], kept[j % 2],
                                       __floats2half2_rn(values[0] * factor, values[1] * factor));
        return reinterpret_cast<const uint32_t&>(merged);
      };
      words(i, lane) = {pair(0), pair(1), pair(2), pair(3)};
    }
    __syncwarp();
    means_.totals[lane / 4] = totals;  // A quad agrees on them.
    __syncwarp();
  }

  // For a tile's last run: its `sums`, `factors` and `totals` become those over that run and these rows.
  __device__ __forceinline__ void merge_into(Fragment<Dim>& sums, PerRow& factors, RowTotals& totals) {
    const unsigned lane = fresh_lane_index();
    RowTotals::Shares shares[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      shares[r] = totals.merge(r, means_.totals[lane / 4].rows[r]);
      shares[r].own *= factors.values[r];
      factors.values[r] = 1;
    }
#pragma unroll
    for (int i = 0; i < Means::kVectors; ++i) {
      const uint4 vector = words(i, lane);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float* values = sums.values + 8 * i + 2 * j;
        const float2 merged = mix({values[0], values[1]}, widen(vector, j), shares[j % 2]);
        values[0] = merged.x, values[1] = merged.y;
      }
    }
    __syncwarp();
  }

  // Both these rows and `swept` become the merge of the two. `is_first` says that `swept` holds nothing yet.
  __device__ __forceinline__ void merge_with(SweptRows<Dim>& swept, bool is_first) {
    const unsigned lane = fresh_lane_index();
    RowTotals totals = means_.totals[lane / 4];
    const RowTotals earlier = is_first ? RowTotals{} : swept.totals[lane / 4];
    const RowTotals::Shares shares[2] = {totals.merge(0, earlier.rows[0]), totals.merge(1, earlier.rows[1])};
    __syncwarp();
    means_.totals[lane / 4] = swept.totals[lane / 4] = totals;
#pragma unroll 2
    for (int i = 0; i < Means::kVectors; ++i) {
      auto wide = is_first ? typename SweptRows<Dim>::Vector{} : swept.vectors[i][lane];
      const uint4 vector = words(i, lane);
      auto pair = [&](int j) {
        wide.pairs[j] = mix(widen(vector, j), wide.pairs[j], shares[j % 2]);
        return pack_pair<cutlass::half_t>(wide.pairs[j].x, wide.pairs[j].y);
      };
      words(i, lane) = {pair(0), pair(1), pair(2), pair(3)};
      swept.vectors[i][lane] = wide;
    }
    __syncwarp();
  }

 private:
  __device__ uint4& words(int i, unsigned lane) { return reinterpret_cast<uint4&>(means_.vectors[i][lane]); }

  __device__ static float2 widen(const uint4& vector, int pair) {
    return __half22float2(reinterpret_cast<const __half2*>(&vector)[pair]);
  }

  __device__ static float2 mix(float2 own, float2 other, RowTotals::Shares shares) {
    return {fmaf(own.x, shares.own, other.x * shares.other), fmaf(own.y, shares.own, other.y * shares.other)};
  }

  Means means_;
};

}  // namespace jfa::attention::fp8

// A scan's producers, for one decay a head. The consumers multiply by q and k as they came, so only a chunk's
// scores and inverse are left to make. A warp makes both, with a lane for each of their columns.
#pragma once

#include <cutlass/array.h>

#include <cute/arch/copy_sm75.hpp>

#include "kda/sm90/columns.cuh"

namespace jfa::kda::sm90::by_head {

template <class Traits>
class Producer {
  static constexpr int kDim = Traits::kDim;
  static constexpr bool kReverse = Traits::kReverse, kHasQueries = Traits::kHasQueries;
  static_assert(std::is_same_v<typename Traits::Element, bfloat16_t>, "A state exceeds float16's range.");

 public:
  static constexpr int kTeamWarps = 1, kTeams = kWarpgroupWarps;
  static constexpr Registers kRegisters =
      Traits::kSummary ? Registers{168, 144, 32} : Registers{240, 208, 56};

  static constexpr int kInputStages = 7, kOperandStages = 6, kValueStages = kInputStages + 1;
  static constexpr bool kConsumersReadInputs = true;
  static constexpr int kCopiedChannels = kBoxWidth;  // Of q or k, by one copy.
  using Values = typename Traits::Values;

  struct Inputs {
    SharedMatrix<bfloat16_t, (1 + kHasQueries) * kChunk, kDim> keys;  // Q follows K.

    __device__ static int bytes(const Params&) { return sizeof(keys); }

    __device__ void start_copies(const ScanParams& p, int batch, int head, int index, uint64_t* barrier) {
#pragma unroll
      for (int channel = 0; channel < kDim; channel += kBoxWidth) {
        const int box = (head / p.group * kDim + channel) / kBoxWidth;
        start_loading(keys.vector(0, channel), p.k_map, batch, index, box, barrier);
        if constexpr (kHasQueries)
          start_loading(keys.vector(kChunk, channel), p.q_map, batch, index, box, barrier);
      }
    }
  };

  // Going back, both matrices are transposed.
  struct Operands {
    union {
      Inverse inverse;
      float columns[kChunk][kChunk + 4];  // The producer's, until it has the inverse.
    };
    Tile<kChunk> scores;
    alignas(16) float own_decay[kChunk];  // Each token's, for the producer.
    float from_start[kChunk], to_end[kChunk], beta[kChunk];
  };

  // A barrier's parity tells only two phases apart. But a warp that has acquired a stage of operands knows
  // that the chunks up to that stage's last are done, so no barrier is further behind than that.
  __device__ static void run(const Params& p, Stages<Producer>& stages, const Steps<kReverse>& steps,
                             int team, int) {
    static_assert(kTeams <= kOperandStages && kOperandStages <= kInputStages);
    Gates next = load_gates(p, steps, team);
    for (int step = team; step < steps.count; step += kTeams) {
      const Gates gates = next;
      next = load_gates(p, steps, step + kTeams);
      stages.operands_pipeline.acquire(step);
      stages.inputs_pipeline.wait(step);
      make_operands(stages.operands_of(step), stages.inputs_of(step), gates, p.scale);
      cutlass::arch::fence_view_async_shared();
      stages.operands_pipeline.commit_by_warp(step);
    }
  }

 private:
  // Of a lane's token.
  struct Gates {
    float g, beta;
  };

  __device__ static Gates load_gates(const Params& p, const Steps<kReverse>& steps, int step) {
    if (step >= steps.count) return {};
    const Chunk<typename Traits::Config> chunk(p, steps.batch, steps.head, steps.index(step));
    return {chunk.scalar(p.g, lane_index()), chunk.scalar(p.beta, lane_index())};
  }

  // Lane j has column j of a matrix.
  struct alignas(16) Column {
    float rows[kChunk];

    template <class F>
    __device__ __forceinline__ void for_each(F f) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) f(rows[i], i);
    }
  };

  __device__ static Column& column_in(Operands& to, int j) {
    return reinterpret_cast<Column&>(to.columns[j]);
  }

  __device__ __forceinline__ static void make_operands(Operands& to, Inputs& inputs, Gates gates,
                                                       float scale) {
    const int j = fresh_lane_index();
    to.own_decay[j] = __expf(gates.g), to.beta[j] = gates.beta;
    __syncwarp();

    // Decays are running products, so nothing overflows, and no token's rounding depends on a later one.
    Column since = reinterpret_cast<const Column&>(to.own_decay);
    float from_start = 1.f, to_end = 1.f;
    since.for_each([&](float& decay, int i) {
      if (i <= j) from_start *= decay;
      if (i > j) to_end *= decay;
      decay = to_end;
    });
    to.from_start[j] = from_start, to.to_end[j] = to_end;

    if constexpr (kHasQueries) {
      Column scores = multiply_by_keys(to, inputs, kChunk);
      scores.for_each([&](float& x, int i) { x = i >= j ? for_tf32(scale) * x * since.rows[i] : 0.f; });
      store(to.scores, 0, [&](int i) { return scores.rows[i]; });
    }
    Column a = multiply_by_keys(to, inputs, 0);
    a.for_each([&](float& x, int i) { x *= since.rows[i] * (kReverse ? to.beta[i] : gates.beta); });
    const Column inverse = invert(to, a, j);
    store(to.inverse, 0, [&](int i) { return tf32_part(inverse.rows[i]); });
    store(to.inverse, kChunk, [&](int i) { return inverse.rows[i] - tf32_part(inverse.rows[i]); });
  }

  // X K^T, for the chunk X that starts at this row of the keys. What lies above the diagonal may be anything,
  // NaN too.
  __device__ __forceinline__ static Column multiply_by_keys(Operands& to, Inputs& inputs, int first_row) {
    constexpr int kHalves = kChunk / kWarpRows;
    const unsigned lane = lane_index();
    Fragment<kChunk> sums[kHalves]{};
#pragma unroll 2
    for (int channel = 0; channel < kDim; channel += 16) {
      const auto load = [&](uint32_t (&words)[4], int row, int column) {
        const auto* from =
            reinterpret_cast<const cute::uint128_t*>(inputs.keys.vector(row, channel + column));
        cute::SM75_U32x4_LDSM_N::copy(*from, words[0], words[1], words[2], words[3]);
      };
      uint32_t k[kHalves][4], x[4];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        load(k[half], half * kWarpRows + lane / 16 * 8 + lane % 8, lane & 8);
        load(x, first_row + half * kWarpRows + lane % 16, lane / 16 * 8);
#pragma unroll
        for (int n = 0; n < 2 * (half + 1); ++n) {
          float* c = sums[half].values + 4 * n;
          const uint32_t* right = k[n / 2] + n % 2 * 2;
          cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], x[0], x[1], x[2], x[3], right[0],
                                                    right[1], c[0], c[1], c[2], c[3]);
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums[half].for_each([&](float x, int r, int c) {
        if (c < 4 * (half + 1)) to.columns[fragment_column(c)][half * kWarpRows + fragment_row(r)] = x;
      });
    }
    __syncwarp();
    return column_in(to, lane);
  }

  // (I + L)^-1 by forward substitution, for the L that lies below the diagonal of `lower`. A series in the
  // powers of L would explode when keys repeat. The result takes L's place, 8 rows at a time. Unrolled, this
  // would push the scan out of the instruction cache.
  __device__ __forceinline__ static Column invert(Operands& to, const Column& lower, int j) {
    using Eight = cutlass::AlignedArray<float, 8, 16>;
    const auto eight = [&](int column, int row) -> Eight& {
      return reinterpret_cast<Eight&>(to.columns[column][row]);
    };
    column_in(to, j) = lower;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kChunk; first += 8) {
      Eight own;
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] = first + i == j;
      // Takes out 8 known rows, which may be among those sought.
      const auto eliminate = [&](int start, const Eight& known, bool is_own) {
#pragma unroll
        for (int m = 0; m < 8; ++m) {
          const Eight entries = eight(start + m, first);
#pragma unroll
          for (int i = is_own ? m + 1 : 0; i < 8; ++i) own[i] -= entries[i] * known[m];
        }
      };
#pragma unroll 1
      for (int start = 0; start < first; start += 8) eliminate(start, Eight(eight(j, start)), false);
      eliminate(first, own, true);
      __syncwarp();
      eight(j, first) = own;
    }
    const Column inverse = column_in(to, j);
    __syncwarp();
    return inverse;
  }

  // Stores the matrix of which this lane's column has entry(i) in row i.
  template <int Rows, class Entry>
  __device__ __forceinline__ static void store(Tile<Rows>& tile, int first_row, Entry entry) {
#pragma unroll
    for (int i = 0; i < kChunk; i += kReverse ? 8 : 1) {
      if constexpr (kReverse) {
        tile.fill_depths(first_row + lane_index(), i, [&](int n) { return entry(i + n); });
      } else {
        tile.at_depth(first_row + i, lane_index()) = entry(i);
      }
    }
  }
};

}  // namespace jfa::kda::sm90::by_head

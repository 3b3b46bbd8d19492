// What feeds a scan: the copier moves each chunk with TMA, and the producers make its right operands.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "kda/sm90/copies.cuh"
#include "kda/sm90/tf32.cuh"

namespace jfa::kda::sm90 {

struct ScanParams : MappedParams {
  CUtensorMap values_map;   // v, or d_out going back.
  CUtensorMap results_map;  // out, or d_v going back.
  bool saves;               // False for a reverse summary, which is otherwise the reverse scan.
};

// The chunks of a piece, in the order of a scan.
template <bool Reverse>
struct Steps {
  int batch, head, first, count;

  __device__ Steps(const Piece& piece, bool whole_pairs)
      : batch(piece.batch), head(piece.head), first(piece.begin / kChunk) {
    count = divide_up(piece.end - piece.begin, kChunk);
    if (whole_pairs) count = round_up(count, 2);
  }

  __device__ int index(int step) const { return first + (Reverse ? count - 1 - step : step); }
};

// A scan reads the state through one kind of keys, and updates it with the other. Going forward, it reads
// through -K from the start and updates with K to the end. Going back swaps them, and transposes all else.
template <int Dim, ScanKind Which>
struct Operands {
  static constexpr bool kReverse = Which == ScanKind::kReverse, kHasOutput = Which == ScanKind::kForward;
  static constexpr bool kHasQueries = kReverse || kHasOutput;
  static constexpr int kReadRows = kHasOutput ? 2 * kChunk : kChunk;

  Tile<kReadRows> read[Dim / kWarpThreads];  // [token, channel]. For an output, Q follows the keys.
  Tile<Dim> update[kReverse ? 2 : 1];        // [channel, token]. Going back, Q follows the keys.
  // As a sum of two TF32 parts. When keys repeat, so do its entries, and rounding errors would add up.
  Tile<2 * kChunk> inverse;
  Tile<kChunk> scores;
  float decay[Dim];  // Over the chunk.
  float beta[kChunk];
};

template <class Config, ScanKind Which>
class Producer {
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kDim;
  using Operands = sm90::Operands<kDim, Which>;
  static constexpr bool kReverse = Operands::kReverse, kHasQueries = Operands::kHasQueries;

 public:
  static constexpr int kWarps = kDim / kWarpThreads, kStages = 2;

  // Values arrive with a chunk's inputs, wait through both pipelines, and are overwritten with its results.
  static constexpr int kValueStages = 2 * kStages + 1,
                       kValues = Which == ScanKind::kSummary ? kDim : kWgmmaRows;
  using Values = SharedMatrix<Element, kChunk, kValues>;

  struct Inputs {
    SharedMatrix<Element, kChunk, kDim> q, k;
    Tile<kChunk> g[kWarps];
    ChunkMatrices matrices;
  };

  struct Shared {
    Inputs inputs[kStages];
    Operands operands[kStages];
    Values values[kValueStages];
    Pipeline<kStages> inputs_pipeline, operands_pipeline;
    Pipeline<kValueStages> values_pipeline;  // Only released: values arrive with the inputs.
    Piece piece;                             // Here it takes no registers.
  };

  // By a thread for each channel. Two such teams take turns, each with stages of its own.
  template <int Teams>
  __device__ static void run(const Params& p, Shared& shared, int steps, int team, int warp) {
    static_assert(kStages % Teams == 0);
    for (int step = team; step < steps; step += Teams) {
      shared.inputs_pipeline.wait(step);
      Producer producer(p, shared.inputs[step % kStages], warp);
      shared.inputs_pipeline.release(step);

      shared.operands_pipeline.acquire(step);
      producer.store_decayed(shared.operands[step % kStages], p.scale);
      producer.store_matrices(shared.operands[step % kStages]);
      cutlass::arch::fence_view_async_shared();
      shared.operands_pipeline.commit_by_warp(step);
    }
  }

  // By one thread. After a chunk's loads it stores the results that lie where the next chunk's values go.
  __device__ static void copy(const ScanParams& p, Shared& shared, const Steps<kReverse>& steps) {
    constexpr int kBoxes = kDim / kBoxWidth;
    const int key_box = steps.head / p.group * kBoxes;
    const int value_box = steps.head * kBoxes + blockIdx.x % (kDim / kValues);
    const int bytes = (1 + kHasQueries) * sizeof(Inputs::k) + (p.one_decay ? 0 : sizeof(Inputs::g)) +
                      sizeof(ChunkMatrices) + sizeof(Values);
    for (int step = 0; step < steps.count + kValueStages - 1; ++step) {
      if (step < steps.count) {
        Inputs& to = shared.inputs[step % kStages];
        const int batch = steps.batch, index = steps.index(step);
        const ChunkMatrices* matrices = Chunk<Config>(p, batch, steps.head, index).matrices();
        uint64_t* barrier = shared.inputs_pipeline.acquire_for_copy(step, bytes);
        if (!p.one_decay) start_loading(to.g, p.g_map, batch, index, steps.head * kWarps, barrier);
        if constexpr (kHasQueries) start_loading(&to.q, p.q_map, batch, index, key_box, barrier);
        start_loading(&to.k, p.k_map, batch, index, key_box, barrier);
        cute::SM90_BULK_COPY_G2S::copy(matrices, barrier, &to.matrices, sizeof(to.matrices));
        if constexpr (kHasQueries) cute::tma_store_wait<0>();
        start_loading(&shared.values[step % kValueStages], p.values_map, batch, index, value_box, barrier);
      }
      shared.values_pipeline.acquire(step + 1);
      if (const int done = step + 1 - kValueStages; kHasQueries && p.saves && done >= 0) {
        start_storing(&shared.values[done % kValueStages], p.results_map, steps.batch, steps.index(done),
                      value_box);
      }
    }
    if constexpr (kHasQueries) cute::tma_store_wait<0>();
  }

 private:
  __device__ __forceinline__ Producer(const Params& p, Inputs& inputs, int warp) : warp_(warp) {
    const unsigned lane = lane_index(), channel = warp * kWarpThreads + lane;
    const ChunkMatrices& matrices = inputs.matrices;
    if (p.one_decay) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) decay_[i] = matrices.decay[i];
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) decay_[i] = __expf(inputs.g[warp].at(i, lane));
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if constexpr (kHasQueries) q_[i] = float(inputs.q.vector(i, channel / 8 * 8)[channel % 8]);
      k_[i] = float(inputs.k.vector(i, channel / 8 * 8)[channel % 8]);
    }
#pragma unroll
    for (int n = 0; n < kDepths; ++n) {
      const int depth = warp * kDepths + n, i = kReverse ? depth : lane, j = kReverse ? lane : depth;
      const float score = matrices.entries[i][j], inverse = -matrices.entries[j][i] * matrices.beta[depth];
      scores_[n] = j <= i ? score : 0.f;
      inverse_[n] = j < i ? inverse : j == i ? 1.f : 0.f;
    }
    beta_ = matrices.beta[lane];
  }

  // Decays are running products, so nothing overflows, a steep one costs the gentle ones after it no
  // accuracy, and no token's rounding depends on a later one.
  __device__ __forceinline__ void store_decayed(Operands& to, float scale) const {
    const unsigned lane = lane_index(), channel = warp_ * kWarpThreads + lane;
    const auto store = [&](bool is_read, int part, int first, const float (&x)[8]) {
      if (is_read) {
#pragma unroll
        for (int n = 0; n < 8; ++n) to.read[warp_].at_depth(part * kChunk + first + n, lane) = x[n];
      } else {
        to.update[part].fill_depths(channel, first, [&](int n) { return x[n]; });
      }
    };
    float from_start = 1.f, to_end = 1.f;
#pragma unroll
    for (int first = 0; first < kChunk; first += 8) {
      float queries[8], early_keys[8], late_keys[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int i = first + n, j = kChunk - 1 - i;
        from_start *= decay_[i];
        if constexpr (kHasQueries) queries[n] = for_tf32(scale) * q_[i] * from_start;
        early_keys[n] = -for_tf32(k_[i]) * from_start, late_keys[7 - n] = for_tf32(k_[j]) * to_end;
        to_end *= decay_[j];
      }
      if constexpr (kHasQueries) store(!kReverse, 1, first, queries);
      store(!kReverse, 0, first, early_keys);
      store(kReverse, 0, kChunk - 8 - first, late_keys);
    }
    to.decay[channel] = from_start;
  }

  __device__ __forceinline__ void store_matrices(Operands& to) const {
    const int row = lane_index();
#pragma unroll
    for (int first = 0; first < kDepths; first += 8) {
      const int depth = warp_ * kDepths + first;
      const float *scores = scores_ + first, *inverse = inverse_ + first;
      if constexpr (kHasQueries)
        to.scores.fill_depths(row, depth, [&](int n) { return for_tf32(scores[n]); });
      to.inverse.fill_depths(row, depth, [&](int n) { return tf32_part(inverse[n]); });
      to.inverse.fill_depths(kChunk + row, depth, [&](int n) { return inverse[n] - tf32_part(inverse[n]); });
    }
    if (warp_ == 0) to.beta[row] = beta_;
  }

  // Of the two matrices, a lane has one row and a warp these many depths.
  static constexpr int kDepths = kChunk / kWarps;

  int warp_;
  float q_[kChunk], k_[kChunk], decay_[kChunk];
  float scores_[kDepths], inverse_[kDepths], beta_;
};

}  // namespace jfa::kda::sm90

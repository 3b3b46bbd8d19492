// A scan's producers, for a decay in each channel. A thread takes one channel of q and k through a chunk's
// decays, and stores it in TF32. The chunk's matrices come from matrices.cuh.
#pragma once

#include "kda/sm90/columns.cuh"

namespace jfa::kda::sm90::by_channel {

template <class Traits>
class Producer {
  using Element = typename Traits::Element;
  static constexpr int kDim = Traits::kDim;
  static constexpr bool kReverse = Traits::kReverse, kHasQueries = Traits::kHasQueries;

 public:
  // A team makes one chunk's operands. The forward scan has most to make, and moves least memory.
  static constexpr int kTeamWarps = kDim / kWarpThreads;
  static constexpr int kTeams = kTeamWarps == kWarpgroupWarps && Traits::kHasOutput ? 2 : 1;
  static constexpr Registers kRegisters = Traits::kSummary ? Registers{176, 128, 32}
                                          : kTeams == 2    ? Registers{192, 144, 32}
                                                           : Registers{232, 232, 40};

  // Values wait through both pipelines.
  static constexpr int kInputStages = 2, kOperandStages = 2, kValueStages = kInputStages + kOperandStages + 1;
  static constexpr bool kConsumersReadInputs = false;
  static constexpr int kCopiedChannels = kDim;  // Of q or k, by one copy.
  using Values = typename Traits::Values;

  struct Inputs {
    SharedMatrix<Element, kChunk, kDim> q, k;
    Tile<kChunk> g[kTeamWarps];
    ChunkMatrices matrices;

    __device__ static int bytes(const Params& p) {
      return (1 + kHasQueries) * sizeof(k) + (p.one_decay ? 0 : sizeof(g)) + sizeof(matrices);
    }

    __device__ void start_copies(const ScanParams& p, int batch, int head, int index, uint64_t* barrier) {
      const int key_box = head / p.group * (kDim / kBoxWidth);
      const Chunk<typename Traits::Config> chunk(p, batch, head, index);
      if (!p.one_decay) start_loading(g, p.g_map, batch, index, head * kTeamWarps, barrier);
      if constexpr (kHasQueries) start_loading(&q, p.q_map, batch, index, key_box, barrier);
      start_loading(&k, p.k_map, batch, index, key_box, barrier);
      cute::SM90_BULK_COPY_G2S::copy(chunk.matrices(), barrier, &matrices, sizeof(matrices));
    }
  };

  // A scan reads the state through one kind of keys, and updates it with the other. Going forward, it reads
  // through -K from the start and updates with K to the end. Going back swaps them, and transposes all else.
  struct Operands {
    Tile<Traits::kReadRows> read[kTeamWarps];  // [token, channel]
    Tile<kDim> update[kReverse ? 2 : 1];       // [channel, token]. Going back, Q follows the keys.
    Inverse inverse;
    Tile<kChunk> scores;
    float decay[kDim];  // Over the chunk.
    float beta[kChunk];
  };

  // Teams take turns, each with stages of its own.
  __device__ static void run(const Params& p, Stages<Producer>& stages, const Steps<kReverse>& steps,
                             int team, int warp) {
    static_assert(kInputStages % kTeams == 0 && kOperandStages % kTeams == 0);
    for (int step = team; step < steps.count; step += kTeams) {
      stages.inputs_pipeline.wait(step);
      Producer producer(p, stages.inputs_of(step), warp);
      stages.inputs_pipeline.release(step);

      stages.operands_pipeline.acquire(step);
      producer.store_decayed(stages.operands_of(step), p.scale);
      producer.store_matrices(stages.operands_of(step));
      cutlass::arch::fence_view_async_shared();
      stages.operands_pipeline.commit_by_warp(step);
    }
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
  static constexpr int kDepths = kChunk / kTeamWarps;

  int warp_;
  float q_[kChunk], k_[kChunk], decay_[kChunk];
  float scores_[kDepths], inverse_[kDepths], beta_;
};

}  // namespace jfa::kda::sm90::by_channel

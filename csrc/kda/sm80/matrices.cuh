// The scores and the inverses of every chunk, a CTA for each.
//
// A pair's decay differs by channel, so these sums are no matrix products unless the decay is split in two
// factors, one of which can overflow. They are few enough for the CUDA cores, in float32.
#pragma once

#include "kda/sm80/channels.cuh"

namespace jfa::kda::sm80 {

template <class Config>
struct Matrices {
  static constexpr int kDim = Config::kDim;
  static constexpr int kWarps = 4, kThreads = kWarps * kWarpThreads;
  static constexpr int kMinCtas = 4;  // On an SM, which caps a thread at 128 registers.

  // Half a warp has 4 columns of P and A, and splits the channels among its lanes.
  static constexpr int kLanes = 16, kColumns = 4, kChannels = kDim / kLanes;
  static_assert(kWarps * 2 * kColumns == kChunk && kChannels % 4 == 0 && kDim <= kThreads);

  struct alignas(16) Shared {
    union {
      ChannelBuffer<Config> inputs;
      struct {
        float q[kChunk][kDim], k[kChunk][kDim], decay[kChunk][kDim];
      } rows;
    };
    float a[kChunk][kChunk];  // Only what lies below the diagonal has a meaning.
    float beta[kChunk];
  };

  __device__ static void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const auto chunk = Chunk<Config>::of_cta(p);
    const int channel = threadIdx.x;
    if (channel < kDim) shared.inputs.start_loading(p, chunk, channel);
    if (channel < kChunk) shared.beta[channel] = chunk.beta(channel);
    Channel x;
    if (channel < kDim) x = shared.inputs.take(p, channel);
    __syncthreads();
    if (channel < kDim) {
      auto& [q, k, decay] = shared.rows;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        q[i][channel] = x.q[i], k[i][channel] = x.k[i], decay[i][channel] = x.decay[i];
      }
    }
    __syncthreads();

    // Early columns of a lower triangle are longer. Rotating the warps' roles from CTA to CTA spreads that
    // work over an SM's four warp schedulers.
    const int role = (warp_index() + blockIdx.x + blockIdx.x / kWarps) % kWarps;
    sum_pairs(shared, role * 2 * kColumns, chunk.matrix(kScores));
    __syncthreads();
    if (role >= 2) {
      const Matrix which = role == 2 ? kForwardInverse : kBackwardInverse;
      invert(shared, which, chunk.matrix(which));
    }
  }

 private:
  // This lane's channels of a row.
  struct Share {
    float values[kChannels];

    __device__ void load(const float* row) {
#pragma unroll
      for (int c = 0; c < kChannels; c += 4) {
        const float4 four = reinterpret_cast<const float4*>(row + c * kLanes)[lane_index() % kLanes];
        values[c] = four.x, values[c + 1] = four.y, values[c + 2] = four.z, values[c + 3] = four.w;
      }
    }

    __device__ float dot(const Share& other) const {
      float sum = values[0] * other.values[0];
#pragma unroll
      for (int c = 1; c < kChannels; ++c) sum += values[c] * other.values[c];
      return sum;
    }
  };

  // A warp's 8 columns of P and A. It walks down the rows, and the columns' keys decay as it goes.
  __device__ static void sum_pairs(Shared& shared, int first_column, float* scores) {
    const int lane = lane_index(), first = first_column + lane / kLanes * kColumns;
    for (int i = lane / 8; i < first_column; i += 4) scores[i * kChunk + first_column + lane % 8] = 0.f;

    Share keys[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) keys[j].load(shared.rows.k[first + j]);

#pragma unroll 2
    for (int i = first_column; i < kChunk; ++i) {
      Share q, k, decay;
      q.load(shared.rows.q[i]), k.load(shared.rows.k[i]), decay.load(shared.rows.decay[i]);
      float sums[2 * kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          if (i > first + j) keys[j].values[c] *= decay.values[c];
        }
        sums[j] = q.dot(keys[j]), sums[kColumns + j] = k.dot(keys[j]);
      }
      const float sum = sum_over_lanes(sums);
      const int j = first + lane / 2 % kColumns;
      if (lane % 2 == 0 && lane % kLanes < kLanes / 2) scores[i * kChunk + j] = j <= i ? sum : 0.f;
      if (lane % 2 == 0 && lane % kLanes >= kLanes / 2) shared.a[i][j] = sum;
    }
  }

  // Lanes 2n and 2n + 1 of a half warp get its total of sums[n]. At each step a lane hands over half of
  // what it has, so this takes 8 shuffles and not 32.
  __device__ __forceinline__ static float sum_over_lanes(float (&sums)[2 * kColumns]) {
#pragma unroll
    for (int kept = kColumns; kept > 0; kept /= 2) {
      const bool upper = lane_index() & 2 * kept;
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        if (n >= kept) continue;
        const float low = sums[n], high = sums[kept + n];
        sums[n] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, 2 * kept);
      }
    }
    return sums[0] + __shfl_xor_sync(kWholeWarp, sums[0], 1);
  }

  // By forward substitution, a column for each lane. A series in the powers of A would explode when keys
  // repeat.
  __device__ static void invert(const Shared& shared, Matrix which, float* inverse) {
    const bool scales_rows = which == kBackwardInverse;
    float solved[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      float sum = 0.f;
#pragma unroll
      for (int j = 0; j < i; ++j) sum += shared.a[i][j] * solved[j];
      const float entry = (i == lane_index() ? 1.f : 0.f) - (scales_rows ? shared.beta[i] : 1.f) * sum;
      solved[i] = (scales_rows ? 1.f : shared.beta[i]) * entry;
      inverse[i * kChunk + lane_index()] = entry;
    }
  }
};

}  // namespace jfa::kda::sm80

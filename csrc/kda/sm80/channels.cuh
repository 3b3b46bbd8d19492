// How every kernel reads q, k and g: a thread gets one channel of all the tokens of a chunk.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kda/sm80/chunk.cuh"

namespace jfa::kda::sm80 {

struct Channel {
  float q[kChunk];  // Scaled.
  float k[kChunk];
  // exp(g). Longer decays are products of these, so nothing overflows, a steep decay costs the gentle ones
  // after it no accuracy, and no token's rounding depends on a later one.
  float decay[kChunk];
};

// A chunk's q, k and g in shared memory. Each warp copies its own channels, so it waits for no other.
template <class Config>
class alignas(16) ChannelBuffer {
  using Element = typename Config::Element;

 public:
  template <bool WithQueries = true>
  __device__ __forceinline__ void start_loading(const Params& p, const Chunk<Config>& chunk, int channel) {
    WarpInputs& inputs = warps_[channel / kWarpThreads];
    const int first = channel / kWarpThreads * kWarpThreads;
    if constexpr (WithQueries) start_copy(inputs.q, chunk, p.q, first);
    start_copy(inputs.k, chunk, p.k, first);
    if (p.one_decay) {
      start_broadcast(inputs.g, chunk, p.g);
    } else {
      start_copy(inputs.g, chunk, p.g, first);
    }
    cute::cp_async_fence();
  }

  // Afterwards the warp may start loading again.
  template <bool WithQueries = true>
  __device__ __forceinline__ Channel take(const Params& p, int channel) const {
    const WarpInputs& inputs = warps_[channel / kWarpThreads];
    cute::cp_async_wait<0>();
    __syncwarp();
    Channel x;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      x.q[i] = WithQueries ? p.scale * float(inputs.q[i][lane_index()]) : 0.f;
      x.k[i] = float(inputs.k[i][lane_index()]);
      x.decay[i] = __expf(inputs.g[i][lane_index()]);
    }
    __syncwarp();
    return x;
  }

 private:
  struct WarpInputs {
    Element q[kChunk][kWarpThreads], k[kChunk][kWarpThreads];
    float g[kChunk][kWarpThreads];
  };

  template <class T>
  __device__ __forceinline__ static void start_copy(T (&to)[kChunk][kWarpThreads], const Chunk<Config>& chunk,
                                                    const void* array, int first_channel) {
    using Vector = cute::uint128_t;
    constexpr int kVectorLength = sizeof(Vector) / sizeof(T), kLanes = kWarpThreads / kVectorLength;
    const int column = lane_index() % kLanes * kVectorLength;
#pragma unroll
    for (int first = 0; first < kChunk; first += kWarpThreads / kLanes) {
      const int i = first + lane_index() / kLanes;
      const T* from = kIs16Bit<T> ? chunk.template key_source<T>(array, i, first_channel + column)
                                  : chunk.template source<T>(array, i, first_channel + column);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Vector>::copy(
          *reinterpret_cast<const Vector*>(from), reinterpret_cast<Vector&>(to[i][column]), chunk.has(i));
    }
  }

  // Gives every channel a token's one decay.
  __device__ __forceinline__ static void start_broadcast(float (&to)[kChunk][kWarpThreads],
                                                         const Chunk<Config>& chunk, const float* g) {
#pragma unroll 4
    for (int i = 0; i < kChunk; ++i) {
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(*chunk.template source<float, 1>(g, i),
                                                         to[i][lane_index()], chunk.has(i));
    }
  }

  WarpInputs warps_[Config::kDim / kWarpThreads];
};

}  // namespace jfa::kda::sm80

// A few tokens, one after another, in float32 on the CUDA cores. The time goes into moving the state, so each
// entry is read once, stays in a register for all the tokens, and is written once by the thread that read it.
// `final_state` may therefore be `initial_state`.
#pragma once

#include "arch/element.cuh"
#include "kda/params.h"
#include "kda/rows.h"
#include "runtime/launch.h"

namespace jfa::kda::sm80 {

template <class Entry>
struct Decode {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr int kDim = Entry::kRow.key_dim, kValues = Entry::kRow.cta_values;
  // A thread has 4 values of the channels of one strip.
  static constexpr int kChannels = 16, kStrips = kDim / kChannels, kLanes = kValues / 4;
  static constexpr int kThreads = kStrips * kLanes, kCtasPerHead = kDim / kValues;
  static constexpr int kMinCtas = 512 / kThreads;  // On an SM, which caps a thread at 128 registers.

  struct alignas(16) Token {
    float q[kDim], k[kDim], decay[kDim], v[kValues], beta;
  };

  // Each strip's share of k S and of q S. A barrier a token is enough, since tokens take turns at two of
  // these.
  struct Sums {
    float4 recalled[kStrips][kLanes], out[kStrips][kLanes];
  };

  static size_t shared_bytes(int length) { return 2 * sizeof(Sums) + length * sizeof(Token); }

  __device__ static void run(const Params& p) {
    extern __shared__ __align__(16) char shared[];
    Sums* sums = reinterpret_cast<Sums*>(shared);
    Token* tokens = reinterpret_cast<Token*>(sums + 2);
    const int strip = threadIdx.x / kLanes, lane = threadIdx.x % kLanes, first = strip * kChannels;
    const int64_t offset =
        (int64_t{blockIdx.x / kCtasPerHead} * kDim + first) * kDim + first_value() + 4 * lane;

    float4 state[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float4* from = reinterpret_cast<const float4*>(p.initial_state + offset + i * kDim);
      state[i] = p.initial_state ? *from : float4{};
    }
    load_tokens(p, tokens);
    __syncthreads();

#pragma unroll 1
    for (int t = 0; t < p.length; ++t) {
      const Token& token = tokens[t];
      float4 recalled{}, out{};
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        state[i] = times(token.decay[first + i], state[i]);
        add_times(recalled, token.k[first + i], state[i]);
      }
      sums[t % 2].recalled[strip][lane] = recalled;
      __syncthreads();
      if (t > 0) store_out(p, t - 1, sums[(t - 1) % 2]);

      float4 error = reinterpret_cast<const float4*>(token.v)[lane];
      add_times(error, -1.f, over_strips(sums[t % 2].recalled));
      const float4 written = times(token.beta, error);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        add_times(state[i], token.k[first + i], written);
        add_times(out, token.q[first + i], state[i]);
      }
      sums[t % 2].out[strip][lane] = out;
    }

#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      __stwb(reinterpret_cast<float4*>(p.final_state + offset + i * kDim), state[i]);
    }
    __syncthreads();
    store_out(p, p.length - 1, sums[(p.length - 1) % 2]);
  }

 private:
  __device__ static float4 times(float a, float4 x) { return {a * x.x, a * x.y, a * x.z, a * x.w}; }

  __device__ static void add_times(float4& sum, float a, float4 x) {
    sum.x += a * x.x, sum.y += a * x.y, sum.z += a * x.z, sum.w += a * x.w;
  }

  __device__ static float4 over_strips(const float4 (&shares)[kStrips][kLanes]) {
    float4 sum{};
#pragma unroll 2
    for (int strip = 0; strip < kStrips; ++strip) add_times(sum, 1.f, shares[strip][threadIdx.x % kLanes]);
    return sum;
  }

  __device__ static int head(const Params& p) { return blockIdx.x / kCtasPerHead % p.heads; }
  __device__ static int first_value() { return blockIdx.x % kCtasPerHead * kValues; }

  // Counts [B, T].
  __device__ static int64_t row(const Params& p, int t) {
    return int64_t{blockIdx.x / kCtasPerHead / p.heads} * p.length + t;
  }

  __device__ static void load_tokens(const Params& p, Token* tokens) {
#pragma unroll 2
    for (int n = threadIdx.x; n < p.length * kDim; n += kThreads) {
      const int t = n / kDim, channel = n % kDim;
      const int64_t own = row(p, t) * p.heads + head(p);
      const int64_t key = (row(p, t) * p.key_heads + head(p) / p.group) * kDim + channel;
      const Element q = static_cast<const Element*>(p.q)[key], k = static_cast<const Element*>(p.k)[key];
      const Element v = static_cast<const Element*>(p.v)[own * kDim + first_value() + channel % kValues];
      const float g = p.g[p.one_decay ? own : own * kDim + channel], beta = p.beta[own];

      Token& token = tokens[t];
      token.q[channel] = p.scale * float(q), token.k[channel] = float(k), token.decay[channel] = expf(g);
      if (channel < kValues) token.v[channel] = float(v);
      if (channel == 0) token.beta = beta;
    }
  }

  __device__ static void store_out(const Params& p, int t, const Sums& sums) {
    if (threadIdx.x >= kLanes) return;
    const float4 out = over_strips(sums.out);
    Element* to = static_cast<Element*>(p.out) + (row(p, t) * p.heads + head(p)) * kDim + first_value();
    reinterpret_cast<uint2*>(to)[threadIdx.x] = {pack_pair<Element>(out.x, out.y),
                                                 pack_pair<Element>(out.z, out.w)};
  }
};

template <class Entry>
__global__ void __launch_bounds__(Decode<Entry>::kThreads, Decode<Entry>::kMinCtas)
    kda_decode_kernel(const __grid_constant__ Params p) {
  Decode<Entry>::run(p);
}

template <class Entry>
cudaError_t launch_decode(const Params& p, const Plan&, cudaStream_t stream) {
  using D = Decode<Entry>;
  static_assert(2 * sizeof(typename D::Sums) + Entry::kRow.max_tokens * sizeof(typename D::Token) <=
                kMaxSm80SharedBytes);
  const LaunchShape shape{p.batch * p.heads * D::kCtasPerHead, D::kThreads, D::shared_bytes(p.length)};
  return launch(kda_decode_kernel<Entry>, shape, stream, p);
}

}  // namespace jfa::kda::sm80

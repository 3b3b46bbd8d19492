// The gradients of q, k, v, g and beta, a CTA for each chunk, from what the two scans left.
//
// The tensor cores first make the gradients of the scans' operands. Then each thread takes one channel back
// through the decays, which needs no sum over threads.
#pragma once

#include <cute/arch/copy.hpp>

#include "kda/sm80/channels.cuh"
#include "kda/sm80/tf32.cuh"

namespace jfa::kda::sm80 {

template <class Config>
struct Gradients {
  using Element = typename Config::Element;
  using Chunk = sm80::Chunk<Config>;
  static constexpr int kDim = Config::kDim;
  static constexpr int kThreads = kDim, kWarps = kThreads / kWarpThreads, kMinCtas = 2;

  using TokenOperand = RightOperand<kChunk, kDim, Sum::kOverColumns>;
  using PairOperand = RightOperand<kChunk, kChunk, Sum::kOverColumns>;

  struct Shared {
    union {
      struct {
        TokenOperand d_out, minus_d_v, u;
      } by_value;
      // Of Q and K from the start, and of K to the end.
      struct {
        TokenOperand d_queries, d_w_keys, d_keys;
      } by_channel;
    };
    ChannelBuffer<Config> inputs;
    PairOperand d_scores, d_a;  // dP and dA, not masked.
    float d_decay[kDim];        // Of the decay over the chunk.
  };

  __device__ static void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const Chunk chunk = Chunk::of_cta(p);
    prefetch_state(chunk, p.states), prefetch_state(chunk, p.d_states);
    shared.inputs.start_loading(p, chunk, threadIdx.x);
    load_tokens(p, shared, chunk);
    __syncthreads();
    multiply_pairs(shared);
    multiply_states(p, shared, chunk);
    __syncthreads();
    const Channel x = shared.inputs.take(p, threadIdx.x);
    const float d_g = walk_back(shared, x);
    __syncwarp();  // Stops the compiler from keeping all of dP and dA in registers for the second walk.
    walk_forward(p, shared, chunk, x, d_g);
    if (p.one_decay) sum_channels(p, shared, chunk);
  }

 private:
  // Into L2, in steps of 64 bytes.
  __device__ __forceinline__ static void prefetch_state(const Chunk& chunk, uint32_t* array) {
#pragma unroll
    for (int first = 0; first < kDim * kDim / 4; first += 8 * kThreads) {
      cute::prefetch(chunk.state_words(array, 0, 0) + first + 8 * threadIdx.x);
    }
  }

  // Fills `by_value`, and writes d_v and d_beta on the way.
  __device__ __forceinline__ static void load_tokens(const Params& p, Shared& shared, const Chunk& chunk) {
    constexpr int kLanes = kDim / 4, kRowsAtOnce = kThreads / kLanes, kSteps = kChunk / kRowsAtOnce;
    const int first = threadIdx.x / kLanes, value = threadIdx.x % kLanes * 4;

    // All loads come before the first store, which the compiler would not move them across.
    float4 errors[kSteps], solved_d_u[kSteps];
    uint2 d_out[kSteps];
    float beta[kSteps];
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      const int i = first + n * kRowsAtOnce;
      errors[n] = reinterpret_cast<const float4&>(chunk.workspace_row(p.errors, i)[value]);
      solved_d_u[n] = reinterpret_cast<const float4&>(chunk.workspace_row(p.solved_d_u, i)[value]);
      d_out[n] = *reinterpret_cast<const uint2*>(chunk.template source<Element>(p.d_out, i, value));
      beta[n] = chunk.beta(i);
    }
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      const int i = first + n * kRowsAtOnce;
      const float4 e = errors[n], y = solved_d_u[n];
      const float b = beta[n];
      const auto operand = [](float factor, float4 x) -> float4 {
        return {for_tf32(factor * x.x), for_tf32(factor * x.y), for_tf32(factor * x.z),
                for_tf32(factor * x.w)};
      };
      const float2 low = unpack_pair<Element>(chunk.has(i) ? d_out[n].x : 0);
      const float2 high = unpack_pair<Element>(chunk.has(i) ? d_out[n].y : 0);
      shared.by_value.d_out.template at<float4>(i, value) = {low.x, low.y, high.x, high.y};
      shared.by_value.minus_d_v.template at<float4>(i, value) = operand(-b, y);
      shared.by_value.u.template at<float4>(i, value) = operand(b, e);

      float d_beta = e.x * y.x + e.y * y.y + e.z * y.z + e.w * y.w;
#pragma unroll
      for (int distance = kLanes / 2; distance > 0; distance /= 2) {
        d_beta += __shfl_xor_sync(kWholeWarp, d_beta, distance);
      }
      const uint2 d_v{pack_pair<Element>(b * y.x, b * y.y), pack_pair<Element>(b * y.z, b * y.w)};
      chunk.template store<Element>(p.d_v, i, value, d_v);
      if (value == 0) chunk.template store<float, 1>(p.d_beta, i, 0, d_beta);
    }
  }

  // dP and dA, in four strips of 16 rows.
  __device__ __forceinline__ static void multiply_pairs(Shared& shared) {
#pragma unroll 1
    for (int strip = warp_index(); strip < 4; strip += kWarps) {
      const int first = strip % 2 * kWarpRows;
      const TokenOperand& from = strip < 2 ? shared.by_value.d_out : shared.by_value.minus_d_v;
      PairOperand& to = strip < 2 ? shared.d_scores : shared.d_a;
      Fragment<kChunk> sums{};
#pragma unroll
      for (int value = 0; value < kDim; value += 8) {
        const LeftPiece left{from.piece(first, value), from.piece(first + 8, value)};
        add_product(sums, left, shared.by_value.u, value);
      }
      sums.for_each(
          [&](float sum, int r, int c) { to.at(first + fragment_row(r), fragment_column(c)) = sum; });
    }
  }

  // A warp has 32 channels, in two strips of 16 rows. A thread's two rows are adjacent channels.
  static constexpr int kStrips = kWarpThreads / kWarpRows;
  __device__ static int first_channel(int strip) {
    return threadIdx.x / kWarpThreads * kWarpThreads + strip * kWarpRows + 2 * fragment_row(0);
  }

  // Those channels of a saved state, for a range of values.
  struct StateSlice {
    static constexpr int kValues = 32;
    uint2 words[kStrips][kValues / 8];

    __device__ __forceinline__ StateSlice(const Chunk& chunk, uint32_t* array, int first_value) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const uint2* first = chunk.state_words(array, first_channel(strip), first_value + fragment_column(0));
#pragma unroll
        for (int value = 0; value < kValues; value += 8) words[strip][value / 8] = first[2 * value];
      }
    }

    __device__ LeftPiece piece(int strip, int value) const {
      const auto [upper, lower] = words[strip][value / 8];
      return {unpack_pair<cutlass::bfloat16_t>(upper), unpack_pair<cutlass::bfloat16_t>(lower)};
    }
  };

  // Replaces `by_value` with `by_channel`, and fills `d_decay`. Each entry of a state serves one warp, so it
  // goes straight to registers.
  __device__ __forceinline__ static void multiply_states(const Params& p, Shared& shared,
                                                         const Chunk& chunk) {
    Fragment<kChunk> d_queries[kStrips]{}, d_w_keys[kStrips]{}, d_keys[kStrips]{};
    float d_decay[kStrips][2]{};
    StateSlice next(chunk, p.states, 0), d_next(chunk, p.d_states, 0);
#pragma unroll 1
    for (int first = 0; first < kDim; first += StateSlice::kValues) {
      const StateSlice slice = next, d_slice = d_next;
      if (const int later = first + StateSlice::kValues; later < kDim) {
        next = StateSlice(chunk, p.states, later), d_next = StateSlice(chunk, p.d_states, later);
      }
#pragma unroll
      for (int value = 0; value < StateSlice::kValues; value += 8) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          const LeftPiece state = slice.piece(strip, value), d_state = d_slice.piece(strip, value);
          add_product(d_queries[strip], state, shared.by_value.d_out, first + value);
          add_product(d_w_keys[strip], state, shared.by_value.minus_d_v, first + value);
          add_product(d_keys[strip], d_state, shared.by_value.u, first + value);
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            d_decay[strip][r] += state.rows[r].x * d_state.rows[r].x;
            d_decay[strip][r] += state.rows[r].y * d_state.rows[r].y;
          }
        }
      }
    }
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const float2 sums{quad_sum(d_decay[strip][0]), quad_sum(d_decay[strip][1])};
      if (fragment_column(0) == 0) reinterpret_cast<float2&>(shared.d_decay[first_channel(strip)]) = sums;
#pragma unroll
      for (int c = 0; c < kChunk / 4; ++c) {
        const auto store = [&](TokenOperand& to, const Fragment<kChunk>& from) {
          to.template at<float2>(fragment_column(c), first_channel(strip)) = {from(0, c), from(1, c)};
        };
        store(shared.by_channel.d_queries, d_queries[strip]);
        store(shared.by_channel.d_w_keys, d_w_keys[strip]);
        store(shared.by_channel.d_keys, d_keys[strip]);
      }
    }
  }

  // Gathers in `d_keys` each key's gradient through the later tokens and the outgoing state. The incoming
  // state acts as a key before the first, and the same sum for it is the first token's d_g, which is
  // returned.
  __device__ __forceinline__ static float walk_back(Shared& shared, const Channel& x) {
    auto& [d_queries, d_w_keys, d_keys] = shared.by_channel;
    const int channel = threadIdx.x;
    float d_later[kChunk], d_g = shared.d_decay[channel];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) d_later[j] = d_keys.at(j, channel);
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) {
      const auto pass_token = [&](float sum, float by_query, float by_key) {
        return fmaf(by_key, x.k[i], fmaf(by_query, x.q[i], sum)) * x.decay[i];
      };
      d_keys.at(i, channel) = d_later[i];
      d_g = pass_token(d_g, d_queries.at(i, channel), d_w_keys.at(i, channel));
#pragma unroll
      for (int j = 0; j < i; ++j) {
        d_later[j] = pass_token(d_later[j], shared.d_scores.at(i, j), shared.d_a.at(i, j));
      }
    }
    return d_g;
  }

  // Adds each token's gradient through the earlier keys and the incoming state, and writes the results.
  //
  // A token's d_g sums the pairs whose decay spans it. The next token's gains the pairs that start here and
  // loses those that end here. A token's pair with itself stays out of both, or its rounding would drown the
  // rest under a steep decay.
  __device__ __forceinline__ static void walk_forward(const Params& p, Shared& shared, const Chunk& chunk,
                                                      const Channel& x, float d_g) {
    auto& [d_queries, d_w_keys, d_keys] = shared.by_channel;
    const int channel = threadIdx.x;
    float keys[kChunk], from_start = 1.f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (!chunk.has(i)) return;
      from_start *= x.decay[i];
      float d_q = d_queries.at(i, channel) * from_start, d_k = d_w_keys.at(i, channel) * from_start;
#pragma unroll
      for (int j = 0; j < i; ++j) {
        keys[j] *= x.decay[i];
        d_q += shared.d_scores.at(i, j) * keys[j];
        d_k += shared.d_a.at(i, j) * keys[j];
      }
      keys[i] = x.k[i];
      if (x.decay[i] == 0.f) d_g = 0.f;  // Exactly, so that one segment's rounding stays out of the next.

      const float d_later = d_keys.at(i, channel), d_own = shared.d_scores.at(i, i);
      chunk.template store<Element>(p.d_q, i, channel, Element(p.scale * (d_q + d_own * x.k[i])));
      chunk.template store<Element>(p.d_k, i, channel, Element(d_k + d_later + d_own * x.q[i]));
      if (p.one_decay) {
        d_queries.at(i, channel) = d_g;
      } else {
        chunk.template store<float>(p.d_g, i, channel, d_g);
      }
      d_g += x.k[i] * (d_later - d_k) - x.q[i] * d_q;
    }
  }

  // The gradient of a head's one decay, from its channels' in `d_queries`.
  __device__ __forceinline__ static void sum_channels(const Params& p, Shared& shared, const Chunk& chunk) {
    __syncthreads();
    const int i = threadIdx.x / kWarps;
    float sum = 0.f;
#pragma unroll 8
    for (int channel = threadIdx.x % kWarps; channel < kDim; channel += kWarps) {
      sum += shared.by_channel.d_queries.at(i, channel);
    }
#pragma unroll
    for (int distance = kWarps / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    if (threadIdx.x % kWarps == 0) chunk.template store<float, 1>(p.d_g, i, 0, sum);
  }
};

}  // namespace jfa::kda::sm80

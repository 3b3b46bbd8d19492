// The gradients of q, k, g and beta, from what the two scans left. A CTA is one warpgroup, and has 64
// channels of a pair of chunks. Two share an SM, so that one loads while the other works.
//
// WGMMA first makes all sums over the values. Then decays.cuh takes them through the decays, in registers.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kda/sm90/decays.cuh"

namespace jfa::kda::sm90 {

template <class Config>
struct Gradients {
  using Element = typename Config::Element;
  using Chunk = sm90::Chunk<Config>;  // The pair's first.
  static constexpr int kDim = Config::kDim, kChannels = kWgmmaRows, kCtasPerPair = kDim / kChannels;
  static constexpr int kThreads = kWarpgroupThreads, kMinCtas = 2;

  // The CTA's channels of q, k or g. The swizzle keeps the four runs of a chunk in different banks.
  template <class T>
  struct alignas(16) Channels {
    static constexpr int kVector = 16 / sizeof(T);
    T values[kPair][kChannels];

    __device__ T& at(unsigned token, unsigned channel) {
      return values[token][channel ^ token / kRun % 4 * (2 * kVector)];
    }
  };

  using Values = SharedMatrix<bfloat16_t, kPair, kDim>;

  struct Shared {
    union {
      struct {
        Values d_out, errors[2], solved_d_u[2];
      } by_value;
      struct {
        PairMatrices matrices;
        RunGradients waiting[kThreads];     // The second chunk's, while the first needs the registers.
        float d_g[kWarpgroupWarps][kPair];  // With one decay a head: each warp's share.
      } by_pair;
    };
    Channels<Element> q, k;
    Channels<float> g;
    float beta[kPair];
    float decay[kPair];  // With one decay a head.
    cutlass::arch::ClusterTransactionBarrier saved_tokens_arrived;
  };

  __device__ static void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const Chunk chunk = chunk_of(p, blockIdx.x);

    start_copies(p, shared, chunk);
    State state = load_state(chunk, p.states), d_state = load_state(chunk, p.d_states);
    load_tokens(p, shared, chunk);
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    float through[2];
    multiply_rows(through, state, d_state);
    shared.saved_tokens_arrived.wait(0);

    RunGradients d[2];
    multiply_states(d, shared, state, d_state);
    multiply_pairs(p, shared, chunk);
    cute::cp_async_wait<0>();
    __syncthreads();

    const PairMatrices& matrices = shared.by_pair.matrices;
    halve_pair(d[0], d[1], RunOperands(load_run(p, shared, 0)), RunOperands(load_run(p, shared, kChunk)),
               through, matrices);
    shared.by_pair.waiting[threadIdx.x] = d[1];
#pragma unroll 1
    for (int first = 0; first < kPair; first += kChunk) {
      if (first > 0) prefetch_successor(p);
      const RunOperands operands(load_run(p, shared, first));
#pragma unroll 1
      for (int runs = 2; runs > 0; --runs) halve_span(d[0], operands, matrices, first, runs);
      store_results(p, shared, chunk, first,
                    finish_run(d[0], load_run(p, shared, first), matrices, first, p.scale));
      if (first == 0) d[0] = shared.by_pair.waiting[threadIdx.x];
    }
    if (p.one_decay) add_d_g(p, shared, chunk);
  }

 private:
  // Heads come first, as they do in memory.
  __device__ static Chunk chunk_of(const Params& p, unsigned cta) {
    const int head = cta / kCtasPerPair, row = head / p.heads;
    return {p, row / pairs(p), head % p.heads, row % pairs(p) * 2};
  }

  // Brings into L2 what the CTA that takes this one's place will need first. Those of a pair share the work.
  __device__ __forceinline__ static void prefetch_successor(const Params& p) {
    unsigned multiprocessors;
    asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
    const unsigned cta = blockIdx.x + kMinCtas * multiprocessors, part = cta % kCtasPerPair;
    if (cta >= gridDim.x) return;
    const Chunk chunk = chunk_of(p, cta);
    const auto prefetch = [&](const void* array, int bytes) {
      cute::SM90_BULK_COPY_G2S::PREFETCH::copy(static_cast<const char*>(array) + part * bytes, bytes);
    };
    constexpr int kTokenBytes = 2 * sizeof(Values) / kCtasPerPair, kStateBytes = 2 * kChannels * kDim;
    if (warp_index() == 0 && cute::elect_one_sync()) {
      prefetch(chunk.state_words(p.states, 0, 0), kStateBytes),
          prefetch(chunk.state_words(p.d_states, 0, 0), kStateBytes);
      prefetch(chunk.saved_tokens(p.errors), kTokenBytes),
          prefetch(chunk.saved_tokens(p.solved_d_u), kTokenBytes);
    }
    const int token = threadIdx.x / 2;
    if (chunk.has(token))
      cute::prefetch(chunk.template at<Element>(p.d_out, token, part * kChannels + threadIdx.x % 2 * 32));
  }

  __device__ static int first_channel() { return blockIdx.x % kCtasPerPair * kChannels; }

  // Among the CTA's. A thread's two rows are this channel and the next.
  __device__ static int own_channel() { return threadIdx.x / kWarpThreads * kWarpRows + 2 * fragment_row(0); }

  __device__ __forceinline__ static void start_copies(const Params& p, Shared& shared, const Chunk& chunk) {
    if (threadIdx.x == 0) {
      auto& [d_out, errors, solved_d_u] = shared.by_value;
      shared.saved_tokens_arrived.init(1);
      cutlass::arch::fence_view_async_shared();
      shared.saved_tokens_arrived.arrive_and_expect_tx(sizeof(errors) + sizeof(solved_d_u));
      auto* barrier = reinterpret_cast<uint64_t*>(&shared.saved_tokens_arrived);
      cute::SM90_BULK_COPY_G2S::copy(chunk.saved_tokens(p.errors), barrier, errors, sizeof(errors));
      cute::SM90_BULK_COPY_G2S::copy(chunk.saved_tokens(p.solved_d_u), barrier, solved_d_u,
                                     sizeof(solved_d_u));
    }
  }

  template <class T, class Address>
  __device__ __forceinline__ static void start_copy(Channels<T>& to, const Chunk& chunk, Address address) {
    using Vector = cute::uint128_t;
    constexpr int kLanes = kChannels / Channels<T>::kVector;
    const int channel = threadIdx.x % kLanes * Channels<T>::kVector;
#pragma unroll
    for (int first = 0; first < kPair; first += kThreads / kLanes) {
      const int token = first + threadIdx.x / kLanes;
      const T* from = address(chunk.has(token) ? token : 0, first_channel() + channel);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Vector>::copy(*reinterpret_cast<const Vector*>(from),
                                                          reinterpret_cast<Vector&>(to.at(token, channel)),
                                                          chunk.has(token));
    }
  }

  // Stores d_out, beta and a head's one decay, and starts the copies of q, k and g, which are needed last.
  __device__ __forceinline__ static void load_tokens(const Params& p, Shared& shared, const Chunk& chunk) {
    constexpr int kLanes = kDim / 8, kRowsAtOnce = kThreads / kLanes;
    const int first = threadIdx.x / kLanes, value = threadIdx.x % kLanes * 8, own = threadIdx.x % kPair;
    uint4 d_out[kPair / kRowsAtOnce];
#pragma unroll
    for (int n = 0; n < kPair / kRowsAtOnce; ++n) {
      const int token = first + n * kRowsAtOnce;
      d_out[n] = chunk.template load<uint4>(chunk.template at<Element>(p.d_out, token, value), token);
    }
    const float beta = chunk.scalar(p.beta, own), g = p.one_decay ? chunk.scalar(p.g, own) : 0.f;

    start_copy(shared.q, chunk, [&](int i, int c) { return chunk.template key_at<Element>(p.q, i, c); });
    start_copy(shared.k, chunk, [&](int i, int c) { return chunk.template key_at<Element>(p.k, i, c); });
    if (!p.one_decay)
      start_copy(shared.g, chunk, [&](int i, int c) { return chunk.template at<float>(p.g, i, c); });
    cute::cp_async_fence();

    const auto convert = [](uint32_t word) {
      const float2 pair = unpack_pair<Element>(word);
      return std::is_same_v<Element, bfloat16_t> ? word : pack_pair<bfloat16_t>(pair.x, pair.y);
    };
#pragma unroll
    for (int n = 0; n < kPair / kRowsAtOnce; ++n) {
      const uint4 x = d_out[n];
      store_whole(shared.by_value.d_out.vector(column_of(first + n * kRowsAtOnce), value),
                  uint4{convert(x.x), convert(x.y), convert(x.z), convert(x.w)});
    }
    if (threadIdx.x < kPair) shared.beta[own] = beta, shared.decay[own] = __expf(g);
  }

  using State = PackedFragment<bfloat16_t, kDim>;  // [channel, value]

  __device__ __forceinline__ static State load_state(const Chunk& chunk, uint32_t* array) {
    const uint2* first = chunk.state_words(array, first_channel() + own_channel(), fragment_column(0));
    State state;
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const uint2 words = __ldg(first + 16 * j);
      state.words[2 * j] = words.x, state.words[2 * j + 1] = words.y;
    }
    return state;
  }

  // The diagonal of a b^T, for this thread's two rows.
  __device__ __forceinline__ static void multiply_rows(float (&sums)[2], const State& a, const State& b) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Fragment<8> block{};
      float* c = block.values;
#pragma unroll
      for (int n = 0; n < kDim / 4; n += 4) {
        const uint32_t *left = a.words + n, *right = b.words + n + r;
        cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], left[0], left[1], left[2], left[3],
                                                  right[0], right[2], c[0], c[1], c[2], c[3]);
      }
      const int row = fragment_row(0);
      sums[r] = __shfl_sync(kWholeWarp, row % 2 ? block(r, 1) : block(r, 0), 4 * row + row / 2);
    }
  }

  // The token of column c in a fragment of the pair.
  __device__ static int token_of(int c) { return c / kRun * kChunk + first_of_run() + c % kRun; }

  // The pairs that start in the incoming state, or end in the outgoing one.
  __device__ __forceinline__ static void multiply_states(RunGradients (&d)[2], Shared& shared, State& state,
                                                         State& d_state) {
    auto& [d_out, errors, solved_d_u] = shared.by_value;
    Fragment<kPair> q, k, write;
    issue_wgmma(q, state, d_out.rows());
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      issue_wgmma(k, state, solved_d_u[part].rows(), part > 0);
      issue_wgmma(write, d_state, errors[part].rows(), part > 0);
    }
    wait_wgmma<0>(q, k, write);
    q.for_each([&](float value, int r, int c) {
      const float beta = shared.beta[token_of(c)];
      RunGradients& to = d[c / kRun];
      to.q(r, c % kRun) = value, to.k(r, c % kRun) = -beta * k(r, c),
                  to.write(r, c % kRun) = beta * write(r, c);
    });
  }

  // Replaces `by_value` with dP and dA. The diagonal of Y E^T is d_beta.
  __device__ __forceinline__ static void multiply_pairs(const Params& p, Shared& shared, const Chunk& chunk) {
    auto& [d_out, errors, solved_d_u] = shared.by_value;
    Fragment<kPair> d_scores, d_a;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      issue_wgmma(d_scores, d_out.rows(), errors[part].rows(), part > 0);
      issue_wgmma(d_a, solved_d_u[0].rows(), errors[part].rows(), part > 0);
    }
    issue_wgmma(d_a, solved_d_u[1].rows(), errors[0].rows(), true);
    wait_wgmma<0>(d_scores, d_a);
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int i = column_of(threadIdx.x / kWarpThreads * kWarpRows + fragment_row(r));
      store_row(shared.by_pair.matrices.d_scores, shared, i, d_scores, r, 1.f);
      store_row(shared.by_pair.matrices.d_a, shared, i, d_a, r, -shared.beta[i]);
      float d_beta = 0.f;
#pragma unroll
      for (int c = 0; c < 2 * kRun; ++c) d_beta = token_of(c) == i ? d_a(r, c) : d_beta;
      if (first_channel() == 0 && i / kRun % 4 == lane_index() % 4) {
        chunk.template store<float, 1>(p.d_beta, i, 0, d_beta);
      }
    }
  }

  __device__ __forceinline__ static void store_row(PairMatrix& to, const Shared& shared, int i,
                                                   const Fragment<kPair>& from, int r, float factor) {
#pragma unroll
    for (int first = 0; first < 2 * kRun; first += kRun) {
      const int j = token_of(first);
      if (j > i) continue;
      float x[kRun];
#pragma unroll
      for (int c = 0; c < kRun; ++c)
        x[c] = tf32_part(for_tf32(factor * shared.beta[j + c] * from(r, first + c)));
      store_whole(&to.entries[i][j], float4{x[0], x[1], x[2], x[3]});
      store_whole(&to.entries[i][j + 4], float4{x[4], x[5], x[6], x[7]});
      if (j + kRun > i) continue;
#pragma unroll
      for (int c = 0; c < kRun; ++c) to.entries[j + c][i] = x[c];
    }
  }

  __device__ __forceinline__ static RunInputs load_run(const Params& p, Shared& shared, int first) {
    first += first_of_run();
    const int channel = own_channel();
    RunInputs x;
    if (p.one_decay) {
      x.decay.for_each([&](float& decay, int, int i) { decay = shared.decay[first + i]; });
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float2 g = reinterpret_cast<const float2&>((&shared.g.at(first, channel))[i * kChannels]);
        x.decay(0, i) = __expf(g.x), x.decay(1, i) = __expf(g.y);
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto load = [&](Channels<Element>& from) {
        return unpack_pair<Element>(
            reinterpret_cast<const uint32_t&>((&from.at(first, channel))[i * kChannels]));
      };
      const float2 q = load(shared.q), k = load(shared.k);
      x.q(0, i) = p.scale * q.x, x.q(1, i) = p.scale * q.y, x.k(0, i) = k.x, x.k(1, i) = k.y;
    }
    return x;
  }

  __device__ __forceinline__ static void store_results(const Params& p, Shared& shared, const Chunk& chunk,
                                                       int first, const RunResults& results) {
    first += first_of_run();
    const auto store = [&]<class T>(T* array, const Run& run) {
      T* to = chunk.template at<T>(array, first, first_channel() + own_channel());
#pragma unroll
      for (int i = 0; i < kRun; ++i, to += p.heads * kDim) {
        const float2 pair{run(0, i), run(1, i)};
        if (!chunk.has(first + i)) continue;
        if constexpr (std::is_same_v<T, float>) {
          store_whole(to, pair);
        } else {
          store_whole(to, pack_pair<T>(pair.x, pair.y));
        }
      }
    };
    store(static_cast<Element*>(p.d_q), results.d_q);
    store(static_cast<Element*>(p.d_k), results.d_k);
    if (!p.one_decay) return store(p.d_g, results.d_g);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float sum = results.d_g(0, i) + results.d_g(1, i);
#pragma unroll
      for (int lanes = 4; lanes < kWarpThreads; lanes *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
      if (fragment_row(0) == i) shared.by_pair.d_g[threadIdx.x / kWarpThreads][first + i] = sum;
    }
  }

  // At most two CTAs add to a zero, so their order leaves the bits alone.
  __device__ __forceinline__ static void add_d_g(const Params& p, Shared& shared, const Chunk& chunk) {
    static_assert(kCtasPerPair <= 2);
    __syncthreads();
    const int token = threadIdx.x;
    if (token >= kPair || !chunk.has(token)) return;
    float sum = 0.f;
    for (const auto& share : shared.by_pair.d_g) sum += share[token];
    add_atomically(chunk.template at<float, 1>(p.d_g, token), sum);
  }
};

}  // namespace jfa::kda::sm90

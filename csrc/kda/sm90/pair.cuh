// What both kernels for the gradients of q, k, g and beta start with: their loads, and all sums over the
// values, by WGMMA. A CTA is one warpgroup, and has 64 channels of a pair of chunks. Two share an SM, so that
// one loads while the other works.
//
// The gradients are sums over pairs of another kind: a token or the incoming state writes, and a later token
// or the outgoing state reads.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kda/sm90/tf32.cuh"

namespace jfa::kda::sm90 {

// A thread's rows are two adjacent channels, and its columns are its run of one chunk's tokens.
using Run = Fragment<kChunk>;
constexpr int kRun = Run::kColumns;

__device__ inline int first_of_run() { return lane_index() % 4 * kRun; }

// Its columns are the thread's runs of both chunks. Its rows are channels likewise, or tokens.
using PairFragment = Fragment<kPair>;

__device__ inline int token_of(int c) { return c / kRun * kChunk + first_of_run() + c % kRun; }
__device__ inline int row_of(int r) { return threadIdx.x / kWarpThreads * kWarpRows + fragment_row(r); }

template <class Config>
struct Pair {
  using Element = typename Config::Element;
  using Chunk = sm90::Chunk<Config>;  // The pair's first.
  static constexpr int kDim = Config::kDim, kChannels = kWgmmaRows, kCtasPerPair = kDim / kChannels;
  static constexpr int kThreads = kWarpgroupThreads, kMinCtas = 2;

  // In these a token's row is its column_of().
  using Values = SharedMatrix<bfloat16_t, kPair, kDim>;
  using Keys = SharedMatrix<Element, kPair, kChannels>;

  using State = PackedFragment<bfloat16_t, kDim>;  // [channel, value]
  using SavedState = uint32_t[kChannels * kDim / 2];

  // The second member of each union takes the first one's place once that has been used.
  template <class ByPair, class Decays>
  struct Shared {
    union {
      struct {
        Values d_out, errors[2], solved_d_u[2];
      } by_value;
      ByPair by_pair;
    };
    union {
      SavedState states[2];
      struct {
        Keys q, k;
        Decays decays;
      } by_token;
    };
    float beta[kPair];
    float through[kChannels];  // The pairs that have a state at both ends: the sum of S dS' over the values.
    cutlass::arch::ClusterTransactionBarrier saved_arrived;
  };

  // Heads come first, as they do in memory.
  __device__ static Chunk chunk_of(const Params& p, unsigned cta) {
    const int head = cta / kCtasPerPair, row = head / p.heads;
    return {p, row / pairs(p), head % p.heads, row % pairs(p) * 2};
  }

  __device__ static int first_channel() { return blockIdx.x % kCtasPerPair * kChannels; }

  // Among the CTA's. A thread's two rows are this channel and the next.
  __device__ static int own_channel() { return threadIdx.x / kWarpThreads * kWarpRows + 2 * fragment_row(0); }

  // Returns when all has arrived but q and k, whose copies it starts. The caller adds the decays.
  template <class Shared>
  __device__ __forceinline__ static void load(const Params& p, Shared& to, const Chunk& chunk, State& state,
                                              State& d_state) {
    auto& [d_out, errors, solved_d_u] = to.by_value;
    if (threadIdx.x == 0) {
      to.saved_arrived.init(1);
      cutlass::arch::fence_view_async_shared();
      to.saved_arrived.arrive_and_expect_tx(sizeof(to.states) + sizeof(errors) + sizeof(solved_d_u));
      const auto copy = [&](const uint32_t* from, auto& target) {
        cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(&to.saved_arrived), target,
                                       sizeof(target));
      };
      copy(chunk.saved_state(p.states) + state_word<kDim>(first_channel(), 0), to.states[0]);
      copy(chunk.saved_state(p.d_states) + state_word<kDim>(first_channel(), 0), to.states[1]);
      copy(chunk.saved_tokens(p.errors), errors), copy(chunk.saved_tokens(p.solved_d_u), solved_d_u);
    }
    const auto d_out_at = [&](int token, int value) { return d_out.vector(column_of(token), value); };
    start_copy<Element, kDim>(
        chunk, [&](int i, int value) { return chunk.template at<Element>(p.d_out, i, value); }, d_out_at);
    if (threadIdx.x < kPair) to.beta[threadIdx.x] = chunk.scalar(p.beta, threadIdx.x);
    cute::cp_async_wait<0>();
    if constexpr (!std::is_same_v<Element, bfloat16_t>) {
      __syncwarp();  // The compiler may move a read across the wait alone.
      for_each_vector<Element, kDim>([&](int token, int value) { convert(d_out_at(token, value)); });
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();

    to.saved_arrived.wait(0);
    state = load_state(to.states[0]), d_state = load_state(to.states[1]);
    multiply_rows(to.through + own_channel(), state, d_state);
    __syncthreads();
    start_copy(to.by_token.q, chunk, p.q), start_copy(to.by_token.k, chunk, p.k);
  }

  // Copies `Width` columns of every token with cp.async. `from` and `to` take a token and a column.
  template <class T, int Width, class From, class To>
  __device__ __forceinline__ static void start_copy(const Chunk& chunk, From from, To to) {
    for_each_vector<T, Width>([&](int token, int column) {
      const T* source = from(chunk.has(token) ? token : 0, column);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(source),
                                                         *reinterpret_cast<uint4*>(to(token, column)),
                                                         chunk.has(token));
    });
  }

  // The gradients of q and k from the pairs that start in the incoming state, and of the k that writes from
  // those that end in the outgoing one. They still lack their decays, and the first the scale.
  struct StateSums {
    PairFragment q, k, write;
  };

  template <class Shared>
  __device__ __forceinline__ static StateSums multiply_states(Shared& shared, State& state, State& d_state) {
    auto& [d_out, errors, solved_d_u] = shared.by_value;
    StateSums d;
    issue_wgmma(d.q, state, d_out.rows());
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      issue_wgmma(d.k, state, solved_d_u[part].rows(), part > 0);
      issue_wgmma(d.write, d_state, errors[part].rows(), part > 0);
    }
    wait_wgmma<0>(d.q, d.k, d.write);
    d.k.for_each([&](float& x, int r, int c) {
      const float beta = shared.beta[token_of(c)];
      x *= -beta, d.write(r, c) *= beta;
    });
    return d;
  }

  // Gives dO E^T and Y E^T, which are dP and -dA but for their factors of beta. The second's diagonal is
  // d_beta. It returns when `by_value` is free.
  template <class Shared>
  __device__ __forceinline__ static void multiply_pairs(const Params& p, Shared& shared, const Chunk& chunk,
                                                        PairFragment& d_scores, PairFragment& d_a) {
    // The index is 0. Not knowing that, the compiler does not hold on to every descriptor of the last
    // products.
    auto& [d_out, errors, solved_d_u] = (&shared)[blockIdx.y].by_value;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      issue_wgmma(d_scores, d_out.rows(), errors[part].rows(), part > 0);
      issue_wgmma(d_a, solved_d_u[0].rows(), errors[part].rows(), part > 0);
    }
    issue_wgmma(d_a, solved_d_u[1].rows(), errors[0].rows(), true);
    wait_wgmma<0>(d_scores, d_a);
    __syncthreads();
    if (first_channel() > 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int i = column_of(row_of(r));
      float d_beta = 0.f;
#pragma unroll
      for (int c = 0; c < 2 * kRun; ++c) d_beta = token_of(c) == i ? d_a(r, c) : d_beta;
      if (i / kRun % 4 == lane_index() % 4) chunk.template store<float, 1>(p.d_beta, i, 0, d_beta);
    }
  }

  // Of q or k, in the chunk that starts at `first`.
  __device__ __forceinline__ static Run load_run(Keys& keys, int first) {
    const unsigned channel = own_channel();
    Run run;
#pragma unroll
    for (int c = 0; c < kRun; ++c) {
      // The swizzle repeats every 8 rows.
      const Element* from = keys.vector(fragment_column(c % 2), channel / 8 * 8) + channel % 8;
      const float2 pair =
          unpack_pair<Element>(reinterpret_cast<const uint32_t&>(from[(first + c / 2 * 8) * kBoxWidth]));
      run(0, c) = pair.x, run(1, c) = pair.y;
    }
    return run;
  }

  // Into an array [B, T, H, D] of T.
  template <class T>
  __device__ __forceinline__ static void store_run(const Params& p, const Chunk& chunk, void* array,
                                                   int first, const Run& run) {
    first += first_of_run();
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
  }

 private:
  // Calls f(token, column) for this thread's runs of 16 bytes.
  template <class T, int Width, class F>
  __device__ __forceinline__ static void for_each_vector(F f) {
    constexpr int kVector = 16 / sizeof(T), kLanes = Width / kVector;
#pragma unroll
    for (int first = 0; first < kPair; first += kThreads / kLanes)
      f(first + threadIdx.x / kLanes, threadIdx.x % kLanes * kVector);
  }

  __device__ __forceinline__ static void start_copy(Keys& to, const Chunk& chunk, const void* array) {
    start_copy<Element, kChannels>(
        chunk,
        [&](int i, int channel) {
          return chunk.template key_at<Element>(array, i, first_channel() + channel);
        },
        [&](int i, int channel) { return to.vector(column_of(i), channel); });
  }

  // Eight numbers from the inputs' type, in place.
  __device__ __forceinline__ static void convert(bfloat16_t* vector) {
    const auto converted = [](uint32_t word) {
      const float2 pair = unpack_pair<Element>(word);
      return pack_pair<bfloat16_t>(pair.x, pair.y);
    };
    const uint4 x = *reinterpret_cast<const uint4*>(vector);
    store_whole(vector, uint4{converted(x.x), converted(x.y), converted(x.z), converted(x.w)});
  }

  __device__ __forceinline__ static State load_state(const SavedState& saved) {
    const uint32_t* first = saved + state_word<kDim>(own_channel(), fragment_column(0));
    State state;
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const uint2 words = reinterpret_cast<const uint2&>(first[state_word<kDim>(0, 8 * j)]);
      state.words[2 * j] = words.x, state.words[2 * j + 1] = words.y;
    }
    return state;
  }

  // The diagonal of a b^T, for this thread's two rows.
  __device__ __forceinline__ static void multiply_rows(float* sums, const State& a, const State& b) {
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
      if (lane_index() % 4 == row / 2) sums[r] = row % 2 ? block(r, 1) : block(r, 0);
    }
  }
};

}  // namespace jfa::kda::sm90

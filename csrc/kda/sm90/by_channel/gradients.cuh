// The gradients of q, k, g and beta, for a decay in each channel. pair.cuh makes all sums over the values.
// Then decays.cuh takes them through the decays, in registers.
#pragma once

#include "kda/sm90/by_channel/decays.cuh"

namespace jfa::kda::sm90::by_channel {

template <class Config>
struct Gradients {
  using Pair = sm90::Pair<Config>;
  using Element = typename Config::Element;
  using Chunk = typename Pair::Chunk;
  static constexpr int kThreads = Pair::kThreads, kMinCtas = Pair::kMinCtas, kChannels = Pair::kChannels;

  struct ByPair {
    PairMatrices matrices;
    RunGradients waiting[kThreads];  // The second chunk's, while the first needs the registers.
  };

  struct alignas(16) LogDecays {
    float values[kPair][kChannels];

    // The swizzle keeps the four runs of a chunk in different banks.
    __device__ float* at(unsigned token, unsigned channel) {
      return &values[token][channel ^ token / kRun % 4 * 8];
    }
  };

  using Shared = typename Pair::template Shared<ByPair, LogDecays>;

  __device__ static void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const Chunk chunk = Pair::chunk_of(p, blockIdx.x);
    typename Pair::State state, d_state;
    Pair::load(p, shared, chunk, state, d_state);
    Pair::template start_copy<float, kChannels>(
        chunk,
        [&](int i, int channel) { return chunk.template at<float>(p.g, i, Pair::first_channel() + channel); },
        [&](int i, int channel) { return shared.by_token.decays.at(i, channel); });

    RunGradients d[2];
    auto sums = Pair::multiply_states(shared, state, d_state);
    sums.q.for_each([&](float q, int r, int c) {
      RunGradients& to = d[c / kRun];
      to.q(r, c % kRun) = q, to.k(r, c % kRun) = sums.k(r, c), to.write(r, c % kRun) = sums.write(r, c);
    });
    store_pair_matrices(p, shared, chunk);
    cute::cp_async_wait<0>();
    __syncthreads();

    const PairMatrices& matrices = shared.by_pair.matrices;
    halve_pair(d[0], d[1], RunOperands(load_run(p, shared, 0)), RunOperands(load_run(p, shared, kChunk)),
               shared.through + Pair::own_channel(), matrices);
    shared.by_pair.waiting[threadIdx.x] = d[1];
#pragma unroll 1
    for (int first = 0; first < kPair; first += kChunk) {
      const RunOperands operands(load_run(p, shared, first));
#pragma unroll 1
      for (int runs = 2; runs > 0; --runs) halve_span(d[0], operands, matrices, first, runs);
      const RunResults results = finish_run(d[0], load_run(p, shared, first), matrices, first, p.scale);
      Pair::template store_run<Element>(p, chunk, p.d_q, first, results.d_q);
      Pair::template store_run<Element>(p, chunk, p.d_k, first, results.d_k);
      Pair::template store_run<float>(p, chunk, p.d_g, first, results.d_g);
      if (first == 0) d[0] = shared.by_pair.waiting[threadIdx.x];
    }
  }

 private:
  __device__ __forceinline__ static void store_pair_matrices(const Params& p, Shared& shared,
                                                             const Chunk& chunk) {
    PairFragment d_scores, d_a;
    Pair::multiply_pairs(p, shared, chunk, d_scores, d_a);
    const float own_beta[2] = {shared.beta[column_of(row_of(0))], shared.beta[column_of(row_of(1))]};
    d_scores.for_each([&](float& x, int r, int c) {
      const float beta = for_tf32(shared.beta[token_of(c)]);
      x = tf32_part(beta * x), d_a(r, c) = tf32_part(-own_beta[r] * beta * d_a(r, c));
    });
    store(shared.by_pair.matrices.d_scores, d_scores), store(shared.by_pair.matrices.d_a, d_a);
  }

  // A thread's two rows are tokens of one run.
  __device__ __forceinline__ static void store(PairMatrix& to, const PairFragment& x) {
#pragma unroll
    for (int first = 0; first < 2 * kRun; first += kRun) {
      const int j = token_of(first), run = column_of(row_of(0)) / kRun;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int i = column_of(row_of(r));
#pragma unroll
        for (int c = first; c < first + kRun; c += 4) {
          if (j / kRun <= run)
            store_whole(&to.entries[i][j + c % kRun], float4{x(r, c), x(r, c + 1), x(r, c + 2), x(r, c + 3)});
        }
#pragma unroll
        for (int c = 0; c < kRun; ++c) {
          if (j / kRun < run) to.entries[j + c][i] = x(r, first + c);
        }
      }
    }
  }

  __device__ __forceinline__ static RunInputs load_run(const Params& p, Shared& shared, int first) {
    RunInputs x;
    const float* decays = shared.by_token.decays.at(first + first_of_run(), Pair::own_channel());
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float2 g = reinterpret_cast<const float2&>(decays[i * kChannels]);
      x.decay(0, i) = __expf(g.x), x.decay(1, i) = __expf(g.y);
    }
    x.q = Pair::load_run(shared.by_token.q, first), x.k = Pair::load_run(shared.by_token.k, first);
    x.q.for_each([&](float& q, int, int) { q *= p.scale; });
    return x;
  }
};

}  // namespace jfa::kda::sm90::by_channel

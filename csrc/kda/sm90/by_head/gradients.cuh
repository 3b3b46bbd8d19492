// The gradients of q, k, g and beta, for one decay a head. pair.cuh makes all sums over the values. The decay
// between two tokens is then a factor of one entry of dP and dA, and the sums over tokens are plain products.
//
// A token's d_g sums the pairs whose decay spans it: an earlier token or the incoming state writes, and this
// token, a later one or the outgoing state reads. It is built from such pairs alone, since a difference of
// larger sums would drown it under a steep decay.
#pragma once

#include "kda/sm90/by_head/token_row.cuh"

namespace jfa::kda::sm90::by_head {

template <class Config>
struct Gradients {
  using Pair = sm90::Pair<Config>;
  using Element = typename Config::Element;
  using Chunk = typename Pair::Chunk;
  static constexpr int kThreads = Pair::kThreads, kMinCtas = Pair::kMinCtas;

  // A right operand [token, token], with a tile for each chunk of its depth. Tokens lie at their column_of().
  struct PairMatrix {
    Tile<kPair> tiles[2];

    // The place of this thread's entry (r, c) of a PairFragment, and its mirror. The swizzle repeats every 8
    // rows.
    __device__ float& at(int r, int c) {
      return (&tiles[c / kRun].at_depth(row_of(0), fragment_column(c % kRun)))[8 * r * kChunk];
    }
    __device__ float& mirror_of(int r, int c) {
      const unsigned depth = row_of(r);
      return (&tiles[depth / kChunk].at_depth(fragment_column(c % 2), depth % kChunk))[c / 2 * 8 * kChunk];
    }
  };

  // With their decays.
  struct ByPair {
    PairMatrix d_scores, d_scores_transposed;
    PairMatrix d_a;  // Plus its transpose, since k is both its factors.
    float d_g[kWarpgroupWarps][kPair];
  };

  using Shared = typename Pair::template Shared<ByPair, float[kPair]>;

  __device__ static void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const Chunk chunk = Pair::chunk_of(p, blockIdx.x);
    const float g = chunk.scalar(p.g, threadIdx.x % kPair);
    typename Pair::State state, d_state;
    Pair::load(p, shared, chunk, state, d_state);
    if (threadIdx.x < kPair) shared.by_token.decays[threadIdx.x] = __expf(g);

    auto sums = Pair::multiply_states(shared, state, d_state);
    PairFragment d_scores, d_a;
    Pair::multiply_pairs(p, shared, chunk, d_scores, d_a);
    decay_and_store(shared, d_scores, d_a, p.scale);
    cute::cp_async_wait<0>();
    cutlass::arch::fence_view_async_shared();
    __syncthreads();

    TokenRow d_g = decay_state_sums(shared, sums, p.scale);
    add_token_pairs(shared, d_scores, d_a, d_g);
    store_warps_share(shared, d_g);
    __syncthreads();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      LeftOperand k(Pair::load_run(shared.by_token.k, half * kChunk));
      issue_tf32(sums.q, k, shared.by_pair.d_scores.tiles[half], true);
      issue_tf32(sums.k, k, shared.by_pair.d_a.tiles[half], true);
      LeftOperand q(Pair::load_run(shared.by_token.q, half * kChunk));
      issue_tf32(sums.k, q, shared.by_pair.d_scores_transposed.tiles[half], true);
    }
    add_d_g(p, shared, chunk);
    wait_wgmma<0>(sums.q, sums.k);
    store(p, chunk, p.d_q, sums.q), store(p, chunk, p.d_k, sums.k);
  }

 private:
  __device__ __forceinline__ static void decay_and_store(Shared& shared, PairFragment& d_scores,
                                                         PairFragment& d_a, float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int i = column_of(row_of(r));
      const TokenRow decay = TokenRow::load(shared.by_token.decays);
      const TokenRow since =
          TokenRow::of([&](int c) { return token_of(c) <= i ? decay[c] : 1.f; }).products_after();
      const float own_beta = shared.beta[i];
#pragma unroll
      for (int c = 0; c < 2 * kRun; ++c) {
        const float weight = shared.beta[token_of(c)] * since[c];
        d_scores(r, c) = token_of(c) <= i ? scale * weight * d_scores(r, c) : 0.f;
        d_a(r, c) = token_of(c) < i ? -own_beta * weight * d_a(r, c) : 0.f;
      }
    }
    fence_operand(d_scores), fence_operand(d_a);  // Or the stores' addresses would compete for registers.
    ByPair& to = shared.by_pair;
    d_scores.for_each([&](float x, int r, int c) {
      to.d_scores.at(r, c) = to.d_scores_transposed.mirror_of(r, c) = for_tf32(x);
      if (token_of(c) <= column_of(row_of(r))) to.d_a.at(r, c) = to.d_a.mirror_of(r, c) = for_tf32(d_a(r, c));
    });
  }

  // Adds `write` to `k`, and gives this thread's share of d_g from the pairs that have a state at one end.
  __device__ __forceinline__ static TokenRow decay_state_sums(Shared& shared, typename Pair::StateSums& d,
                                                              float scale) {
    const TokenRow decay = TokenRow::load(shared.by_token.decays);
    const TokenRow before = decay.products_before(), to_end = decay.products_after();
    TokenRow entering{}, leaving{};
#pragma unroll
    for (int first = 0; first < kPair; first += kChunk) {
      const Run q = Pair::load_run(shared.by_token.q, first);
      Pair::load_run(shared.by_token.k, first).for_each([&](float k, int r, int i) {
        const int c = first / 4 + i;
        const float from_start = before[c] * decay[c], write = to_end[c] * d.write(r, c);
        d.q(r, c) *= scale * from_start, d.k(r, c) *= from_start;
        entering[c] += q(r, i) * d.q(r, c) + k * d.k(r, c), leaving[c] += k * write;
        d.k(r, c) += write;
      });
    }
    const TokenRow entering_later = entering.sums_after(), left = leaving.sums_before();
    const float* through = shared.through + Pair::own_channel();
    const float passing = (through[0] + through[1]) * (before[0] * decay[0] * to_end[0]);
    return TokenRow::of([&](int c) { return passing + left[c] + entering[c] + entering_later[c]; });
  }

  // Adds this thread's share of the pairs of two tokens.
  __device__ __forceinline__ static void add_token_pairs(Shared& shared, const PairFragment& d_scores,
                                                         const PairFragment& d_a, TokenRow& d_g) {
    PairFragment scores, a;  // Over the CTA's channels, without decays.
    issue_wgmma(scores, shared.by_token.q.rows(), shared.by_token.k.rows());
    issue_wgmma(a, shared.by_token.k.rows(), shared.by_token.k.rows());
    wait_wgmma<0>(scores, a);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto pair = [&](int c) { return d_scores(r, c) * scores(r, c) + d_a(r, c) * a(r, c); };
      const TokenRow spanning = TokenRow::of(pair).sums_before();
      const int i = column_of(row_of(r));
      d_g = TokenRow::of([&](int c) { return token_of(c) <= i ? d_g[c] + spanning[c] : d_g[c]; });
    }
  }

  __device__ __forceinline__ static void store_warps_share(Shared& shared, const TokenRow& d_g) {
#pragma unroll
    for (int c = 0; c < 2 * kRun; ++c) {
      float sum = d_g[c];
#pragma unroll
      for (int lanes = 4; lanes < kWarpThreads; lanes *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
      if (fragment_row(0) == c % kRun) shared.by_pair.d_g[threadIdx.x / kWarpThreads][token_of(c)] = sum;
    }
  }

  // At most two CTAs add to a zero, so their order leaves the bits alone.
  __device__ __forceinline__ static void add_d_g(const Params& p, const Shared& shared, const Chunk& chunk) {
    static_assert(Pair::kCtasPerPair <= 2);
    const int token = threadIdx.x % kPair;
    float sum = 0.f;
#pragma unroll
    for (const auto& share : shared.by_pair.d_g) sum += share[token];
    add_atomically_if(threadIdx.x < kPair && chunk.has(token), chunk.template at<float, 1>(p.d_g, token),
                      sum);
  }

  __device__ __forceinline__ static void store(const Params& p, const Chunk& chunk, void* array,
                                               const PairFragment& x) {
#pragma unroll
    for (int first = 0; first < kPair; first += kChunk) {
      Run run;
      run.for_each([&](float& value, int r, int i) { value = x(r, first / 4 + i); });
      Pair::template store_run<Element>(p, chunk, array, first, run);
    }
  }
};

}  // namespace jfa::kda::sm90::by_head

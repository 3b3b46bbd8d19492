// The state's passage through the chunks of a row, and its gradient's passage back. params.h has the
// formulas.
//
// The state's columns are independent. Each of four warps keeps 16 of them in registers, transposed, so every
// product has its left operand in registers and no warp needs another's result. Meanwhile other warps, with a
// thread for each channel, make the right operands of the next chunk.
#pragma once

#include "kda/sm80/channels.cuh"
#include "kda/sm80/tf32.cuh"

namespace jfa::kda::sm80 {

enum class Pass {
  kForward,  // Writes `out` and `final_state`.
  kReplay,   // The same states again, for the backward pass. Writes `errors` and `states`.
  kReverse,  // Writes `d_writes`, `d_states` and `d_initial_state`.
};

template <class Config, Pass Which>
struct Scan {
  using Element = typename Config::Element;
  using Chunk = sm80::Chunk<Config>;
  static constexpr int kDim = Config::kDim;
  static constexpr bool kReverse = Which == Pass::kReverse, kHasQueries = Which != Pass::kReplay;
  static constexpr Matrix kInverse = kReverse ? kBackwardInverse : kForwardInverse;

  static constexpr int kBlockValues = 64, kBlocksPerHead = kDim / kBlockValues;
  static constexpr int kStateThreads = kBlockValues / kWarpRows * kWarpThreads;
  static constexpr int kThreads = kStateThreads + kDim, kMinBlocks = 1;

  // Going back transposes every product.
  static constexpr Sum kReads = kReverse ? Sum::kOverRows : Sum::kOverColumns;
  static constexpr Sum kWrites = kReverse ? Sum::kOverColumns : Sum::kOverRows;

  // One chunk's operands, since two would not fit on every GPU. The next chunk's wait in registers, and the
  // inputs of the one after that are on their way.
  struct Shared {
    ChannelBuffer<Config> inputs;
    Tile<kChunk, kDim, kReads> queries;  // From the start.
    Tile<kChunk, kDim, kReads> erasers;  // Minus the keys from the start.
    Tile<kChunk, kDim, kWrites> keys;    // To the end.
    Tile<kChunk, kChunk, kReads> scores;
    // In two parts. When keys repeat, so do its entries, and their rounding errors would add up.
    Tile<kChunk, kChunk, kReads> inverse, inverse_rest;
    float decay[kDim];  // Over the chunk.
    float beta[kChunk];
  };

  __device__ static void run(const Params& p) {
    if (warp_index() < kStateThreads / kWarpThreads) {
      carry_state(p, shared_memory<Shared>());
    } else {
      make_operands(p, shared_memory<Shared>());
    }
  }

 private:
  // Twice a chunk: when its operands may be written, and when they may be read. The two roles come from
  // different places, which neither __syncthreads() nor any other aligned barrier allows.
  __device__ static void meet() { asm volatile("barrier.sync 1, %0;" : : "n"(kThreads) : "memory"); }

  __device__ static Chunk chunk_at(const Params& p, int step) {
    const int head = blockIdx.x / kBlocksPerHead;
    return {p, head / p.heads, head % p.heads, kReverse ? p.chunks() - 1 - step : step};
  }

  // A thread's share of a chunk's operands.
  struct Operands {
    static constexpr int kRuns = kChunk * kChunk / 4 / kDim;

    float queries[kChunk], erasers[kChunk], keys[kChunk], decay, beta;
    float4 scores[kRuns], inverse[kRuns];

    __device__ __forceinline__ void load_matrices(const Chunk& chunk, int channel) {
      beta = chunk.beta(lane_index());
#pragma unroll
      for (int n = 0; n < kRuns; ++n) {
        scores[n] = reinterpret_cast<const float4*>(chunk.matrix(kScores))[n * kDim + channel];
        inverse[n] = reinterpret_cast<const float4*>(chunk.matrix(kInverse))[n * kDim + channel];
      }
    }

    __device__ __forceinline__ void apply_decays(const Channel& x) {
      float from_start = 1.f, to_end = 1.f;
#pragma unroll
      for (int i = 0, j = kChunk - 1; i < kChunk; ++i, --j) {
        from_start *= x.decay[i];
        queries[i] = for_tf32(x.q[i] * from_start), erasers[i] = for_tf32(-x.k[i] * from_start);
        keys[j] = for_tf32(x.k[j] * to_end);
        to_end *= x.decay[j];
      }
      decay = from_start;
    }

    __device__ __forceinline__ void store(Shared& shared, int channel) const {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if constexpr (kHasQueries) shared.queries.at(i, channel) = queries[i];
        shared.erasers.at(i, channel) = erasers[i], shared.keys.at(i, channel) = keys[i];
      }
#pragma unroll
      for (int n = 0; n < kRuns; ++n) {
        const unsigned entry = 4 * (n * kDim + channel);
        const auto put = [&](auto& tile, float4 run, auto f) {
          tile.template at<float4>(entry / kChunk, entry % kChunk) = {f(run.x), f(run.y), f(run.z), f(run.w)};
        };
        if constexpr (kHasQueries) put(shared.scores, scores[n], [](float x) { return for_tf32(x); });
        put(shared.inverse, inverse[n], [](float x) { return tf32_part(x); });
        put(shared.inverse_rest, inverse[n], [](float x) { return x - tf32_part(x); });
      }
      shared.decay[channel] = decay;
      if (channel < kChunk) shared.beta[channel] = beta;
    }
  };

  // The loop turns between making and storing, or the compiler would move the one into the other, during
  // which the state's warps wait.
  __device__ static void make_operands(const Params& p, Shared& shared) {
    const int channel = threadIdx.x - kStateThreads;
    const auto start_loading = [&](int step) {
      shared.inputs.template start_loading<kHasQueries>(p, chunk_at(p, step), channel);
    };
    start_loading(0);
    Operands operands{};
    for (int step = 0; step <= p.chunks(); ++step) {
      if (step > 0) {
        meet();
        operands.store(shared, channel);
        meet();
      }
      if (step == p.chunks()) break;
      operands.load_matrices(chunk_at(p, step), channel);
      const Channel x = shared.inputs.template take<kHasQueries>(p, channel);
      if (step + 1 < p.chunks()) start_loading(step + 1);
      operands.apply_decays(x);
    }
  }

  // In the fragments below, a row is a value and a column is a channel or a token. A thread's two rows stand
  // for adjacent values, which it moves as one.
  using State = Fragment<kDim>;
  using Tokens = Fragment<kChunk>;
  struct PackedTokens {
    uint32_t columns[Tokens::kColumns];
  };

  __device__ static int first_value() {
    return blockIdx.x % kBlocksPerHead * kBlockValues + threadIdx.x / kWarpThreads * kWarpRows +
           2 * fragment_row(0);
  }

  // Calls f(first row's value, second row's value, column).
  template <int Columns, class F>
  __device__ __forceinline__ static void for_each_column(Fragment<Columns>& x, F f) {
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c) f(x(0, c), x(1, c), fragment_column(c));
  }

  template <int Columns>
  __device__ __forceinline__ static void scale_columns(Fragment<Columns>& x, const float* factors) {
    x.for_each([&](float& value, int, int c) { value *= factors[fragment_column(c)]; });
  }

  __device__ static void carry_state(const Params& p, Shared& shared) {
    const float* first = kReverse ? p.d_final_state : p.initial_state;
    float* last = kReverse ? p.d_initial_state : p.final_state;
    const int64_t offset = int64_t{blockIdx.x / kBlocksPerHead} * (kDim * kDim) + first_value();

    State state{};
    if (first) {
      for_each_column(state, [&](float& low, float& high, int channel) {
        const float2 pair = reinterpret_cast<const float2&>(first[offset + channel * kDim]);
        low = pair.x, high = pair.y;
      });
    }
    PackedTokens next = load_tokens(p, chunk_at(p, 0));
    for (int step = 0; step < p.chunks(); ++step) {
      const Chunk chunk = chunk_at(p, step);
      meet();
      const Tokens tokens = unpack(chunk, next);
      next = load_tokens(p, chunk_at(p, smaller(step + 1, p.chunks() - 1)));
      if constexpr (Which != Pass::kForward) save_state(chunk, state, kReverse ? p.d_states : p.states);
      meet();
      if constexpr (kReverse) {
        step_back(p, shared, chunk, tokens, state);
      } else {
        step_forward(p, shared, chunk, tokens, state);
      }
    }
    if (last) {
      for_each_column(state, [&](float low, float high, int channel) {
        store_whole(last + offset + channel * kDim, float2{low, high});
      });
    }
  }

  __device__ __forceinline__ static void step_forward(const Params& p, const Shared& shared,
                                                      const Chunk& chunk, const Tokens& values,
                                                      State& state) {
    const State rounded = for_tf32(state);
    Tokens residual{}, out{};
    add_product(residual, rounded, shared.erasers);
    if constexpr (kHasQueries) add_product(out, rounded, shared.queries);
    residual.for_each([&](float& value, int r, int c) { value += values(r, c); });
    const Tokens writes = solve(shared, chunk, residual, p.errors);

    if constexpr (kHasQueries) {
      add_product(out, writes, shared.scores);
      for_each_column(out, [&](float low, float high, int i) {
        chunk.template store<Element>(p.out, i, first_value(), pack_pair<Element>(low, high));
      });
    }
    scale_columns(state, shared.decay);
    add_product(state, writes, shared.keys);
  }

  __device__ __forceinline__ static void step_back(const Params& p, const Shared& shared, const Chunk& chunk,
                                                   const Tokens& d_out, State& d_state) {
    Tokens d_writes{};
    add_product(d_writes, for_tf32(d_state), shared.keys);
    add_product(d_writes, d_out, shared.scores);
    const Tokens d_values = solve(shared, chunk, d_writes, p.d_writes);
    scale_columns(d_state, shared.decay);
    add_product(d_state, d_out, shared.queries);
    add_product(d_state, d_values, shared.erasers);
  }

  // Applies the inverse, which gives E or Y, and returns beta times that as an operand.
  __device__ __forceinline__ static Tokens solve(const Shared& shared, const Chunk& chunk, const Tokens& x,
                                                 float* scratch) {
    const Tokens rounded = for_tf32(x);
    Tokens solved{};
    add_product(solved, rounded, shared.inverse_rest);
    add_product(solved, rounded, shared.inverse);
    if constexpr (Which != Pass::kForward) {
      for_each_column(solved, [&](float low, float high, int i) {
        store_whole(chunk.scratch_row(scratch, i) + first_value(), float2{low, high});
      });
    }
    scale_columns(solved, shared.beta);
    return for_tf32(solved);
  }

  // Of v, or of d_out going back.
  __device__ __forceinline__ static PackedTokens load_tokens(const Params& p, const Chunk& chunk) {
    PackedTokens packed;
#pragma unroll
    for (int c = 0; c < Tokens::kColumns; ++c) {
      const Element* from =
          chunk.template source<Element>(kReverse ? p.d_out : p.v, fragment_column(c), first_value());
      packed.columns[c] = *reinterpret_cast<const uint32_t*>(from);
    }
    return packed;
  }

  // Both 16-bit types are exact in TF32.
  __device__ __forceinline__ static Tokens unpack(const Chunk& chunk, const PackedTokens& packed) {
    Tokens tokens;
#pragma unroll
    for (int c = 0; c < Tokens::kColumns; ++c) {
      const float2 pair = unpack_pair<Element>(chunk.has(fragment_column(c)) ? packed.columns[c] : 0);
      tokens(0, c) = pair.x, tokens(1, c) = pair.y;
    }
    return tokens;
  }

  // In bfloat16 whatever the inputs are, for its range. These enter no sum that cancels.
  __device__ __forceinline__ static void save_state(const Chunk& chunk, const State& state, uint32_t* array) {
    const auto word = [&](int c) { return pack_pair<cutlass::bfloat16_t>(state(0, c), state(1, c)); };
#pragma unroll
    for (int c = 0; c < State::kColumns; c += 2) {
      *chunk.state_words(array, fragment_column(c), first_value()) = {word(c), word(c + 1)};
    }
  }
};

}  // namespace jfa::kda::sm80

// The scan of the state over the chunks of a piece, and of its gradient in reverse. params.h has the
// formulas. The kernel is warp-specialised:
//
//   role       who                    does                               waits for
//   consumers  warps 0 to 3           carry the state through a chunk    the producers to store its operands
//   producers  the rest: a thread     make the next chunk's right        their own cp.async; the consumers to
//              for each channel       operands, and store them           finish with the chunk before
//
// The state's columns are independent. Each consumer warp keeps 16 of them in registers, transposed, so every
// product has its left operand in registers and no warp needs another's result. A summary has four
// more consumer warps, which take the same columns of the transition through the same operands.
#pragma once

#include "kda/pieces.h"
#include "kda/sm80/channels.cuh"
#include "kda/sm80/tf32.cuh"

namespace jfa::kda::sm80 {

template <class Config, ScanKind Which>
struct Scan {
  using Element = typename Config::Element;
  using Chunk = sm80::Chunk<Config>;
  static constexpr int kDim = Config::kDim;
  static constexpr bool kReverse = Which == ScanKind::kReverse || Which == ScanKind::kReverseSummary;
  static constexpr bool kHasQueries = kReverse || Which == ScanKind::kForward;
  static constexpr bool kSaves = Which == ScanKind::kReplay || Which == ScanKind::kReverse;
  static constexpr bool kSummarises = !kSaves && Which != ScanKind::kForward;
  static constexpr Matrix kInverse = kReverse ? kBackwardInverse : kForwardInverse;

  static constexpr int kCtaValues = 64, kCtasPerPiece = kDim / kCtaValues;
  static constexpr int kStateThreads = kCtaValues / kWarpRows * kWarpThreads;
  static constexpr int kConsumerThreads = (Which == ScanKind::kSummary ? 2 : 1) * kStateThreads;
  static constexpr int kThreads = kConsumerThreads + kDim, kMinCtas = 1;

  // Going back transposes every product.
  static constexpr Sum kReadSum = kReverse ? Sum::kOverRows : Sum::kOverColumns;
  static constexpr Sum kUpdateSum = kReverse ? Sum::kOverColumns : Sum::kOverRows;

  // One chunk's operands, since two would not fit on every GPU. The next chunk's wait in registers, and the
  // inputs of the one after that are on their way.
  struct Shared {
    ChannelBuffer<Config> inputs;
    RightOperand<kChunk, kDim, kReadSum> queries;  // Decayed from the start.
    RightOperand<kChunk, kDim, kReadSum> w_keys;   // Decayed from the start, and negated.
    RightOperand<kChunk, kDim, kUpdateSum> keys;   // Decayed to the end.
    RightOperand<kChunk, kChunk, kReadSum> scores;
    // As a sum of two TF32 parts. When keys repeat, so do its entries, and rounding errors would add up.
    RightOperand<kChunk, kChunk, kReadSum> inverse, inverse_rest;
    float decay[kDim];  // Over the chunk.
    float beta[kChunk];
  };

  __device__ static void run(const Params& p) {
    constexpr Direction kDirection = kReverse ? Direction::kReverse : Direction::kForward;
    const int index = blockIdx.x / kCtasPerPiece;
    const Piece piece =
        kSummarises ? summary_piece<kDim>(p, index, kDirection) : scan_piece<kDim>(p, index, kDirection);
    if (kSummarises && !piece.last && !piece.transition) return;
    if (warp_index() < kConsumerThreads / kWarpThreads) {
      carry_state(p, piece, shared_memory<Shared>());
    } else {
      make_operands(p, piece, shared_memory<Shared>());
    }
  }

 private:
  enum Barrier { kOperandsBarrier = 1 };  // __syncthreads() has barrier 0.

  // Twice a chunk: when its operands may be written, and when they may be read. The two roles arrive from
  // different instructions, which neither __syncthreads() nor any other aligned barrier allows.
  __device__ static void sync_roles() {
    asm volatile("barrier.sync %0, %1;" : : "n"(int{kOperandsBarrier}), "n"(kThreads) : "memory");
  }

  __device__ static int steps_in(const Piece& piece) { return divide_up(piece.end - piece.begin, kChunk); }

  __device__ static Chunk chunk_at(const Params& p, const Piece& piece, int step) {
    return {p, piece.batch, piece.head,
            piece.begin / kChunk + (kReverse ? steps_in(piece) - 1 - step : step)};
  }

  // A thread's share of a chunk's operands.
  struct Operands {
    static constexpr int kVectors = kChunk * kChunk / 4 / kDim;

    float queries[kChunk], w_keys[kChunk], keys[kChunk], decay, beta;
    float4 scores[kVectors], inverse[kVectors];

    __device__ __forceinline__ void load_matrices(const Chunk& chunk, int channel) {
      beta = chunk.beta(lane_index());
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        scores[n] = reinterpret_cast<const float4*>(chunk.matrix(kScores))[n * kDim + channel];
        inverse[n] = reinterpret_cast<const float4*>(chunk.matrix(kInverse))[n * kDim + channel];
      }
    }

    __device__ __forceinline__ void apply_decays(const Channel& x) {
      float from_start = 1.f, to_end = 1.f;
#pragma unroll
      for (int i = 0, j = kChunk - 1; i < kChunk; ++i, --j) {
        from_start *= x.decay[i];
        queries[i] = for_tf32(x.q[i] * from_start), w_keys[i] = for_tf32(-x.k[i] * from_start);
        keys[j] = for_tf32(x.k[j] * to_end);
        to_end *= x.decay[j];
      }
      decay = from_start;
    }

    __device__ __forceinline__ void store(Shared& shared, int channel) const {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if constexpr (kHasQueries) shared.queries.at(i, channel) = queries[i];
        shared.w_keys.at(i, channel) = w_keys[i], shared.keys.at(i, channel) = keys[i];
      }
#pragma unroll
      for (int n = 0; n < kVectors; ++n) {
        const unsigned entry = 4 * (n * kDim + channel);
        const auto put = [&](auto& operand, float4 four, auto f) {
          operand.template at<float4>(entry / kChunk, entry % kChunk) = {f(four.x), f(four.y), f(four.z),
                                                                         f(four.w)};
        };
        if constexpr (kHasQueries) put(shared.scores, scores[n], [](float x) { return for_tf32(x); });
        put(shared.inverse, inverse[n], [](float x) { return tf32_part(x); });
        put(shared.inverse_rest, inverse[n], [](float x) { return x - tf32_part(x); });
      }
      shared.decay[channel] = decay;
      if (channel < kChunk) shared.beta[channel] = beta;
    }
  };

  // An iteration stores the operands that the one before made. If it did both for one chunk, the compiler
  // would move the arithmetic between the two barriers, where the consumers wait for it.
  __device__ static void make_operands(const Params& p, const Piece& piece, Shared& shared) {
    const int channel = threadIdx.x - kConsumerThreads, steps = steps_in(piece);
    if (steps == 0) return;
    const auto start_loading = [&](int step) {
      shared.inputs.template start_loading<kHasQueries>(p, chunk_at(p, piece, step), channel);
    };
    start_loading(0);
    Operands operands{};
    for (int step = 0; step <= steps; ++step) {
      if (step > 0) {
        sync_roles();
        operands.store(shared, channel);
        sync_roles();
      }
      if (step == steps) break;
      operands.load_matrices(chunk_at(p, piece, step), channel);
      const Channel x = shared.inputs.template take<kHasQueries>(p, channel);
      if (step + 1 < steps) start_loading(step + 1);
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
    return blockIdx.x % kCtasPerPiece * kCtaValues + threadIdx.x % kStateThreads / kWarpThreads * kWarpRows +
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

  __device__ static void carry_state(const Params& p, const Piece& piece, Shared& shared) {
    const bool is_transition = Which == ScanKind::kSummary && threadIdx.x >= kStateThreads;
    const float* first = piece.first;
    float* last = is_transition ? piece.transition : piece.last;
    const int offset = first_value(), steps = steps_in(piece);

    State state{};
    if (is_transition) {
      state.for_each([&](float& value, int r, int c) { value = fragment_column(c) == offset + r; });
    } else if (first) {
      for_each_column(state, [&](float& low, float& high, int channel) {
        const float2 pair = reinterpret_cast<const float2&>(first[offset + channel * kDim]);
        low = pair.x, high = pair.y;
      });
    }
    PackedTokens next{};
    if (steps > 0 && !is_transition) next = load_tokens(p, chunk_at(p, piece, 0));
    for (int step = 0; step < steps; ++step) {
      const Chunk chunk = chunk_at(p, piece, step);
      sync_roles();
      const Tokens tokens = unpack(chunk, next);
      if (!is_transition) next = load_tokens(p, chunk_at(p, piece, smaller(step + 1, steps - 1)));
      if constexpr (kSaves) save_state(chunk, state, kReverse ? p.d_states : p.states);
      sync_roles();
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
    add_product(residual, rounded, shared.w_keys);
    if constexpr (kHasQueries) add_product(out, rounded, shared.queries);
    residual.for_each([&](float& value, int r, int c) { value += values(r, c); });
    const Tokens u = solve(shared, chunk, residual, p.errors);

    if constexpr (kHasQueries) {
      add_product(out, u, shared.scores);
      for_each_column(out, [&](float low, float high, int i) {
        chunk.template store<Element>(p.out, i, first_value(), pack_pair<Element>(low, high));
      });
    }
    scale_columns(state, shared.decay);
    add_product(state, u, shared.keys);
  }

  __device__ __forceinline__ static void step_back(const Params& p, const Shared& shared, const Chunk& chunk,
                                                   const Tokens& d_out, State& d_state) {
    Tokens d_u{};
    add_product(d_u, for_tf32(d_state), shared.keys);
    add_product(d_u, d_out, shared.scores);
    const Tokens d_values = solve(shared, chunk, d_u, p.solved_d_u);
    scale_columns(d_state, shared.decay);
    add_product(d_state, d_out, shared.queries);
    add_product(d_state, d_values, shared.w_keys);
  }

  // Applies the inverse, which gives E or Y, and returns beta times that as an operand.
  __device__ __forceinline__ static Tokens solve(const Shared& shared, const Chunk& chunk, const Tokens& x,
                                                 float* saved) {
    const Tokens rounded = for_tf32(x);
    Tokens solved{};
    add_product(solved, rounded, shared.inverse_rest);
    add_product(solved, rounded, shared.inverse);
    if constexpr (kSaves) {
      for_each_column(solved, [&](float low, float high, int i) {
        store_whole(chunk.workspace_row(saved, i) + first_value(), float2{low, high});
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

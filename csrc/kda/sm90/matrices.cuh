// The scores and the inverse of every chunk, a warp for each.
//
// With a decay for each channel, A and P are matrix products only once a pair's decay is split in two factors.
// So the chunk is halved again and again, down to single tokens. Every pair of tokens is parted by one of
// these borders, and is split there: both factors are at most 1, and neither depends on a later token.
#pragma once

#include "kda/sm90/tf32.cuh"

namespace jfa::kda::sm90 {

template <class Config, bool OneDecay>
struct Matrices {
  using Element = typename Config::Element;
  using Chunk = sm90::Chunk<Config>;
  static constexpr int kDim = Config::kDim;
  static constexpr int kWarps = 2, kThreads = kWarps * kWarpThreads, kMinCtas = 6;

  struct WarpShared {
    ChunkMatrices result;
    float a[kChunk][kChunk + 4];  // Only what lies below the diagonal has a meaning.
  };
  using Shared = WarpShared[kWarps];

  // A CTA for each pair of chunks. Heads come first, as they do in memory.
  __device__ static void run(const Params& p) {
    WarpShared& shared = shared_memory<Shared>()[warp_index()];
    const int row = blockIdx.x / p.heads, lane = lane_index();
    const Chunk chunk(p, row / pairs(p), blockIdx.x % p.heads, row % pairs(p) * 2 + warp_index());
    const float beta = chunk.scalar(p.beta, lane), g = OneDecay ? chunk.scalar(p.g, lane) : 0.f;
    if (OneDecay && p.d_g) chunk.template store<float, 1>(p.d_g, lane, 0, 0.f);  // gradients.cuh adds to it.

    Blocks blocks{};
    if constexpr (OneDecay) {
      multiply_undecayed(p, chunk, blocks);
    } else {
      multiply_decayed(p, chunk, blocks);
    }
    shared.result.beta[lane] = beta, shared.result.decay[lane] = __expf(g);
    store_blocks(shared, blocks, p.scale);
    __syncwarp();
    if constexpr (OneDecay) apply_decays(shared);
    solve(shared);
    __syncwarp();
    for (int n = lane; n < sizeof(ChunkMatrices) / sizeof(uint4); n += kWarpThreads) {
      reinterpret_cast<uint4*>(chunk.matrices())[n] = reinterpret_cast<const uint4*>(&shared.result)[n];
    }
  }

 private:
  // A block is 8 tokens. A thread has one token of each, and 8 channels of every 32. Padding repeats the row's
  // last token, to no effect, since its beta is 0.
  static constexpr int kBlocks = kChunk / 8, kStep = 32;
  __device__ static int token_of(int block) { return 8 * block + fragment_row(0); }

  // Blocks of 8 x 8 pairs. A thread's upper row belongs to P, and its lower row to A.
  using Block = Fragment<8>;
  using Blocks = Block[kBlocks][kBlocks];

  struct Keys {
    uint32_t q[kBlocks][4], k[kBlocks][4];

    __device__ __forceinline__ Keys(const Params& p, const Chunk& chunk, int first_channel) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        const int token = chunk.nearest(token_of(b)), channel = first_channel + lane_index() % 4 * 8;
        const auto load = [&](uint32_t(&to)[4], const void* array) {
          const uint4 x = __ldg(reinterpret_cast<uint4*>(chunk.template key_at<Element>(array, token, channel)));
          to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
        };
        load(q[b], p.q), load(k[b], p.k);
      }
    }
  };

  // With one decay a head, the inputs are the operands, and the products are exact.
  __device__ __forceinline__ static void multiply_undecayed(const Params& p, const Chunk& chunk, Blocks& blocks) {
    using Mma = std::conditional_t<std::is_same_v<Element, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
#pragma unroll 2
    for (int first = 0; first < kDim; first += kStep) {
      const Keys x(p, chunk, first);
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
#pragma unroll
        for (int n = 0; n < kBlocks * kBlocks; ++n) {
          const int i = n / kBlocks, j = n % kBlocks;
          float* c = blocks[i][j].values;
          if (j > i) continue;
          Mma::fma(c[0], c[1], c[2], c[3], x.q[i][w], x.k[i][w], x.q[i][w + 1], x.k[i][w + 1], x.k[j][w],
                   x.k[j][w + 1], c[0], c[1], c[2], c[3]);
        }
      }
    }
  }

  // Goes down a column for each lane.
  __device__ __forceinline__ static void apply_decays(WarpShared& shared) {
    const int j = lane_index();
    float decay = 1.f;
#pragma unroll
    for (int i = 1; i < kChunk; ++i) {
      if (i > j) decay *= shared.result.decay[i];
      shared.result.entries[i][j] *= decay, shared.a[i][j] *= decay;
    }
    __syncwarp();
  }

  // Two channels of a token, which lies in a span of 1, 2, 4, 8 or 16 tokens.
  struct Token {
    float2 q, k;   // Decayed from the span's start.
    float2 write;  // k, decayed to the span's end.
    float2 decay;  // Over the span.

    __device__ static void scale(float2& x, float2 by) { x.x *= by.x, x.y *= by.y; }

    // Doubles the span, given the decay over the other half.
    __device__ __forceinline__ void widen(float2 other, bool is_later) {
      const float2 one{1.f, 1.f}, before = is_later ? other : one, after = is_later ? one : other;
      scale(q, before), scale(k, before), scale(write, after), scale(decay, other);
    }
  };

  __device__ __forceinline__ static void add_pairs(Block& sums, const Token& later, const Token& earlier) {
    add_piece(sums.values, later.q, later.k, earlier.write);
  }

  // The blocks on the diagonal. Each product serves the pairs that one kind of border parts.
  struct Diagonal {
    static constexpr int kLevels = 3;
    Block by_level[kLevels];
    float own;  // A token's q k.

    __device__ __forceinline__ Token add(float2 q, float2 k, float2 g) {
      own = fmaf(q.x, k.x, fmaf(q.y, k.y, own));
      const float2 rounding{kRoundsToTf32, kRoundsToTf32}, decay{__expf(g.x), __expf(g.y)};
      Token::scale(q, rounding), Token::scale(k, rounding);
      Token token{q, k, k, decay};
      Token::scale(token.q, decay), Token::scale(token.k, decay);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        add_pairs(by_level[level], token, token);
        const int distance = 4 << level;
        token.widen({__shfl_xor_sync(kWholeWarp, token.decay.x, distance),
                     __shfl_xor_sync(kWholeWarp, token.decay.y, distance)},
                    lane_index() & distance);
      }
      return token;
    }

    __device__ __forceinline__ void gather(Block& block) const {
      const float total = quad_sum(own);
      block.for_each([&](float& value, int r, int c) {
        const int apart = fragment_row(0) ^ fragment_column(c);
        value = apart >= 4 ? by_level[2](r, c) : apart >= 2 ? by_level[1](r, c) : by_level[0](r, c);
        if (apart == 0) value = total;
      });
    }
  };

  __device__ __forceinline__ static void multiply_decayed(const Params& p, const Chunk& chunk, Blocks& blocks) {
    Diagonal diagonals[kBlocks]{};
#pragma unroll 1
    for (int first = 0; first < kDim; first += kStep) {
      const Keys x(p, chunk, first);
      float4 g[kBlocks][2];
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        const int token = chunk.nearest(token_of(b)), channel = first + lane_index() % 4 * 8;
        const auto* from = reinterpret_cast<float4*>(chunk.template at<float>(p.g, token, channel));
        g[b][0] = __ldg(from), g[b][1] = __ldg(from + 1);
      }
      if (first + kStep < kDim) prefetch(p, chunk, first + kStep);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        Token tokens[kBlocks];
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const float4 four = g[b][w / 2];
          tokens[b] = diagonals[b].add(unpack_pair<Element>(x.q[b][w]), unpack_pair<Element>(x.k[b][w]),
                                       w % 2 ? float2{four.z, four.w} : float2{four.x, four.y});
        }
        add_pairs(blocks[1][0], tokens[1], tokens[0]), add_pairs(blocks[3][2], tokens[3], tokens[2]);
        tokens[0].widen(tokens[1].decay, false), tokens[3].widen(tokens[2].decay, true);
#pragma unroll
        for (int i = 2; i < 4; ++i) {
          add_pairs(blocks[i][0], tokens[i], tokens[0]), add_pairs(blocks[i][1], tokens[i], tokens[1]);
        }
      }
    }
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) diagonals[b].gather(blocks[b][b]);
  }

  // Brings a step's channels into L2, 64 bytes at a time.
  __device__ __forceinline__ static void prefetch(const Params& p, const Chunk& chunk, int channel) {
    const int token = chunk.nearest(fresh_lane_index());
    cute::prefetch(chunk.template key_at<Element>(p.q, token, channel));
    cute::prefetch(chunk.template key_at<Element>(p.k, token, channel));
    cute::prefetch(chunk.template at<float>(p.g, token, channel));
    cute::prefetch(chunk.template at<float>(p.g, token, channel + kStep / 2));
  }

  __device__ __forceinline__ static void store_blocks(WarpShared& shared, const Blocks& blocks, float scale) {
#pragma unroll
    for (int n = 0; n < kBlocks * kBlocks; ++n) {
      const Block& block = blocks[n / kBlocks][n % kBlocks];
      const int i = token_of(n / kBlocks), j = n % kBlocks * 8 + fragment_column(0);
      shared.result.entries[i][j] = scale * block(0, 0), shared.result.entries[i][j + 1] = scale * block(0, 1);
      store_whole(&shared.a[i][j], float2{block(1, 0), block(1, 1)});
    }
  }

  // N by forward substitution, a column for each lane. A series in the powers of A would explode when keys
  // repeat.
  __device__ __forceinline__ static void solve(WarpShared& shared) {
    const int j = lane_index();
    float written[kChunk]{};  // beta N
#pragma unroll
    for (int i = 1; i < kChunk; ++i) {
      float entry = i > j ? shared.a[i][j] : 0.f;
#pragma unroll
      for (int m = 1; m < i; ++m) entry -= shared.a[i][m] * written[m];
      written[i] = shared.result.beta[i] * entry;
      if (i > j) shared.result.entries[j][i] = entry;
    }
  }
};

}  // namespace jfa::kda::sm90

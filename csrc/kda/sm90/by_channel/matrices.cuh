// The scores and the inverse of every chunk, a warp for each.
//
// With a decay for each channel, A and P are matrix products only once a pair's decay is split in two
// factors. So the chunk is halved again and again, down to single tokens. Every pair of tokens is parted by
// one of these borders, and is split there: both factors are at most 1, and neither depends on a later token.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kda/sm90/copies.cuh"
#include "kda/sm90/tf32.cuh"

namespace jfa::kda::sm90::by_channel {

template <class Config, bool OneDecay>
struct Matrices {
  using Element = typename Config::Element;
  using Chunk = sm90::Chunk<Config>;
  static constexpr int kDim = Config::kDim;
  static constexpr int kWarps = 2, kThreads = kWarps * kWarpThreads, kMinCtas = 6;
  static constexpr int kChannels = kBoxWidth;  // That a warp holds at once. Other warps hide its waits.

  struct Inputs {
    SharedMatrix<Element, kChunk, kChannels> q, k;
    Tile<kChunk> g[kChannels / kWarpThreads];
  };

  struct Sums {
    ChunkMatrices result;
    float a[kChunk][kChunk + 4];  // Only what lies below the diagonal has a meaning.
  };

  struct Shared {
    union {
      Inputs inputs;
      Sums sums;
    } by_warp[kWarps];
    cutlass::arch::ClusterTransactionBarrier inputs_arrived[kWarps];
  };

  // A CTA for each pair of chunks. Heads come first, as they do in memory.
  __device__ static void run(const MappedParams& p) {
    const int warp = warp_index(), lane = lane_index(), row = blockIdx.x / p.heads;
    const int batch = row / pairs(p), head = blockIdx.x % p.heads, index = row % pairs(p) * 2 + warp;
    auto& own = shared_memory<Shared>().by_warp[warp];
    auto& arrived = shared_memory<Shared>().inputs_arrived[warp];
    const Chunk chunk(p, batch, head, index);
    const float beta = chunk.scalar(p.beta, lane), g = OneDecay ? chunk.scalar(p.g, lane) : 0.f;
    if (lane == 0) arrived.init(1);
    cutlass::arch::fence_view_async_shared();

    Blocks blocks{};
    Diagonal diagonals[kBlocks]{};
    constexpr int kParts = kDim / kChannels;
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      __syncwarp();
      if (cute::elect_one_sync()) {
        auto& [q, k, decays] = own.inputs;
        auto* barrier = reinterpret_cast<uint64_t*>(&arrived);
        arrived.arrive_and_expect_tx(sizeof(q) + sizeof(k) + (OneDecay ? 0 : sizeof(decays)));
        start_loading(&q, p.q_map, batch, index, head / p.group * kParts + part, barrier);
        start_loading(&k, p.k_map, batch, index, head / p.group * kParts + part, barrier);
        if constexpr (!OneDecay)
          start_loading(decays, p.g_map, batch, index, 2 * (head * kParts + part), barrier);
      }
      arrived.wait(part);
      if constexpr (OneDecay) {
        multiply_undecayed(own.inputs, blocks);
      } else {
        multiply_decayed(own.inputs, blocks, diagonals);
      }
    }
    if constexpr (!OneDecay) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) diagonals[b].gather(blocks[b][b]);
    }
    __syncwarp();

    Sums& shared = own.sums;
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
  // A block is 8 tokens. A thread has one token of each, and 8 channels of every 32.
  static constexpr int kBlocks = kChunk / 8;
  __device__ static int token_of(int block) { return 8 * block + fragment_row(0); }

  // Blocks of 8 x 8 pairs. A thread's upper row belongs to P, and its lower row to A.
  using Block = Fragment<8>;
  using Blocks = Block[kBlocks][kBlocks];

  // The first of a thread's four channels in a step.
  __device__ static int channel_of(int step) { return step / 2 * 32 + lane_index() % 4 * 8 + step % 2 * 4; }

  struct Keys {
    uint2 q[kBlocks], k[kBlocks];

    __device__ __forceinline__ Keys(Inputs& inputs, int step) {
      const unsigned channel = channel_of(step);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        q[b] = reinterpret_cast<const uint2&>(inputs.q.vector(token_of(b), channel / 8 * 8)[channel % 8]);
        k[b] = reinterpret_cast<const uint2&>(inputs.k.vector(token_of(b), channel / 8 * 8)[channel % 8]);
      }
    }
  };

  // With one decay a head, which comes here in float16, the inputs are the operands, and the products are
  // exact.
  __device__ __forceinline__ static void multiply_undecayed(Inputs& inputs, Blocks& blocks) {
    using Mma = std::conditional_t<std::is_same_v<Element, cutlass::half_t>,
                                   cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      const Keys x(inputs, step);
#pragma unroll
      for (int n = 0; n < kBlocks * kBlocks; ++n) {
        const int i = n / kBlocks, j = n % kBlocks;
        float* c = blocks[i][j].values;
        if (j > i) continue;
        Mma::fma(c[0], c[1], c[2], c[3], x.q[i].x, x.k[i].x, x.q[i].y, x.k[i].y, x.k[j].x, x.k[j].y, c[0],
                 c[1], c[2], c[3]);
      }
    }
  }

  // Goes down a column for each lane.
  __device__ __forceinline__ static void apply_decays(Sums& shared) {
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

  __device__ __forceinline__ static void multiply_decayed(Inputs& inputs, Blocks& blocks,
                                                          Diagonal (&diagonals)[kBlocks]) {
#pragma unroll 1
    for (int step = 0; step < kChannels / 16; ++step) {
      const Keys x(inputs, step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pair = [&](uint2 words) { return unpack_pair<Element>(half ? words.y : words.x); };
        Token tokens[kBlocks];
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const float4 g =
              reinterpret_cast<const float4&>(inputs.g[step / 2].at(token_of(b), channel_of(step % 2)));
          tokens[b] =
              diagonals[b].add(pair(x.q[b]), pair(x.k[b]), half ? float2{g.z, g.w} : float2{g.x, g.y});
        }
        add_pairs(blocks[1][0], tokens[1], tokens[0]), add_pairs(blocks[3][2], tokens[3], tokens[2]);
        tokens[0].widen(tokens[1].decay, false), tokens[3].widen(tokens[2].decay, true);
#pragma unroll
        for (int i = 2; i < 4; ++i) {
          add_pairs(blocks[i][0], tokens[i], tokens[0]), add_pairs(blocks[i][1], tokens[i], tokens[1]);
        }
      }
    }
  }

  __device__ __forceinline__ static void store_blocks(Sums& shared, const Blocks& blocks, float scale) {
#pragma unroll
    for (int n = 0; n < kBlocks * kBlocks; ++n) {
      const Block& block = blocks[n / kBlocks][n % kBlocks];
      const int i = token_of(n / kBlocks), j = n % kBlocks * 8 + fragment_column(0);
      shared.result.entries[i][j] = scale * block(0, 0),
      shared.result.entries[i][j + 1] = scale * block(0, 1);
      store_whole(&shared.a[i][j], float2{block(1, 0), block(1, 1)});
    }
  }

  // N by forward substitution, a column for each lane. A series in the powers of A would explode when keys
  // repeat.
  __device__ __forceinline__ static void solve(Sums& shared) {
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

}  // namespace jfa::kda::sm90::by_channel

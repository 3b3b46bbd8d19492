// What the wide kernel takes from its row of kernels.cmake, and how its roles divide shared memory.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/decode/workspace.h"
#include "attention/score/softmax.cuh"

namespace jfa::attention::wide {

using namespace jfa::sm90;

constexpr int kTileRows = kWgmmaRows, kBlockKeys = 64;
constexpr int kHalfColumns = 256;  // Keys and values are loaded, and the output is summed, in two halves.
constexpr int kHalves = 2;
constexpr int kValueDim = kHalves * kHalfColumns;
constexpr int kHeldColumns = 320;  // Of the queries, in the scorer's registers. The rest is in shared memory.

// So many 8-bit columns are copied into the last boxes of the matrix that will hold them in 16 bits.
JFA_HOST_DEVICE constexpr int first_narrow_box(int columns) { return columns / kBoxWidth / 2; }

struct Arguments {
  DecodeParams params;
  Shares shares;
  DecodeWorkspace workspace;
  int cluster_ctas;  // 2 where neighbours walk over the same keys, and each loads half of them for both.
  CUtensorMap key, value;

  // Those of all the tiles of the piece's sequence and KV head.
  __device__ int rows_sharing_keys(const Piece& piece) const {
    return piece.band.rows.end * params.problem.heads_per_kv;
  }
};

// Named barriers, each for one warpgroup.
enum Barrier { kScorerBarrier, kFirstSummerBarrier };

__device__ inline void sync_warpgroup(int barrier) {
  cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, barrier);
}

template <class Entry>
struct Shared {
  static constexpr DecodeRow kRow = Entry::kRow;
  using Element = ElementOf<kRow.dtype>;
  using Half = SharedMatrix<Element, kBlockKeys, kHalfColumns>;
  using Rotary = SharedMatrix<Element, kBlockKeys, kBoxWidth>;

  // In MLA a key has a third, rotary part, and its two halves are the value too.
  static constexpr bool kLatent = kRow.values_in_keys;
  static constexpr bool kWidens = kRow.cache_bits == 8;
  static constexpr int kHalvesPerBlock = kLatent ? kHalves : 2 * kHalves;
  static constexpr int kStages = kRow.stages;  // Each holds a half.
  static constexpr int kWeightStages = 2, kPieceStages = 4;
  // A block's rotary part is loaded with its second half, whose stage comes free only after the scores of
  // the block so many steps before.
  static constexpr int kRotaryStages = kStages / kHalves;
  static_assert(kRow.tile_rows == kTileRows && kRow.block_keys == kBlockKeys && kRow.value_dim == kValueDim);
  static_assert(kRow.key_dim == kValueDim + (kLatent ? kBoxWidth : 0) && kStages >= 2 * kHalves);

  Half halves[kStages];
  SharedMatrix<Element, kTileRows, kRow.key_dim - kHeldColumns> queries;
  SharedMatrix<Element, kTileRows, kBlockKeys> weights[kWeightStages];
  Rotary rotary[kLatent ? kRotaryStages : 1];
  // These travel with the weights: what to multiply each row of the output by before they are added and,
  // with a piece's last ones, afterwards.
  float corrections[kWeightStages][kTileRows], factors[kWeightStages][kTileRows];
  Piece pieces[kPieceStages];

  Pipeline<kStages> half_pipeline;
  Pipeline<kStages> widened_pipeline;  // Its stages are released through half_pipeline.
  Pipeline<kWeightStages> weight_pipelines[kHalves];
  Pipeline<kPieceStages> piece_pipeline;

  __device__ void init(int cluster_ctas) {
    half_pipeline.init(kWarpgroupWarps * cluster_ctas);
    for (auto& pipeline : weight_pipelines) pipeline.init(kWarpgroupWarps, kWarpgroupWarps);
    widened_pipeline.init(1, kWarpgroupWarps);
    piece_pipeline.init(1 + (1 + kHalves) * kWarpgroupWarps);
  }

  // The items of half_pipeline. A step is a block, counted over the CTA's life.
  __device__ static uint32_t key_item(uint32_t step, int half) { return step * kHalvesPerBlock + half; }
  __device__ static uint32_t value_item(uint32_t step, int half) {
    return key_item(step, half) + kHalvesPerBlock - kHalves;
  }
  __device__ Half& half(uint32_t item) { return halves[half_pipeline.stage(item)]; }
  __device__ Rotary& rotary_of(uint32_t step) { return rotary[step % kRotaryStages]; }
  __device__ void wait_for_half(uint32_t item) { (kWidens ? widened_pipeline : half_pipeline).wait(item); }

  // By a whole warp: calls f(piece) for each of the CTA's pieces. One of no blocks follows the last.
  template <class F>
  __device__ __forceinline__ void for_each_piece(F f) {
    for (uint32_t item = 0;; ++item) {
      if (item > 0) piece_pipeline.release(item - 1);
      piece_pipeline.wait(item);
      const Piece& piece = pieces[piece_pipeline.stage(item)];
      if (warp_uniform(piece.blocks) == 0) return;
      f(piece);
    }
  }
};

// `Count` columns of a matrix, from a multiple of 64.
template <int Count, class Element, int Rows, int Columns>
__device__ auto& slice(SharedMatrix<Element, Rows, Columns>& matrix, int first) {
  return *reinterpret_cast<SharedMatrix<Element, Rows, Count>*>(matrix.boxes[first / kBoxWidth]);
}

}  // namespace jfa::attention::wide

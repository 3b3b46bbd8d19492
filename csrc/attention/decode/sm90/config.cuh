// What Hopper's decoding kernel takes from its row of kernels.cmake, its arguments, and its shared memory.
#pragma once

#include <variant>

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/decode/sm90/source.cuh"
#include "attention/decode/workspace.h"

namespace jfa::attention::sm90 {

using namespace jfa::sm90;

struct DecodeArguments {
  DecodeParams params;
  Shares shares;
  DecodeWorkspace workspace;
  int consumers;  // Those that have rows.
  CUtensorMap key, value;
};

// Carries a CTA's pieces from its scheduler to the other warps, which all read every piece.
class PieceQueue {
 public:
  __device__ void init(int reading_warps) { pipeline_.init(reading_warps); }

  // By one thread. A piece with no blocks ends the queue.
  __device__ void push(uint32_t number, const Piece& piece) {
    pipeline_.acquire(number);
    pieces_[pipeline_.stage(number)] = piece;
    pipeline_.commit(number);
  }

  // By a whole warp: calls visit(piece, number) for each.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    for (uint32_t number = 0;; ++number) {
      pipeline_.wait(number);
      const Piece& piece = pieces_[pipeline_.stage(number)];
      if (warp_uniform(piece.blocks) == 0) return;
      visit(piece, number);
      pipeline_.release(number);
    }
  }

 private:
  static constexpr int kStages = 4;

  Piece pieces_[kStages];
  Pipeline<kStages> pipeline_;
};

template <class Entry>
struct DecodeConfig {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr int kDim = Entry::kRow.key_dim, kKeys = Entry::kRow.block_keys;
  static constexpr int kConsumers = Entry::kRow.tile_rows / kWgmmaRows;
  static constexpr int kCacheBytes = Entry::kRow.cache_bits / 8;
  static constexpr bool kWidens = kCacheBytes == 1;
  static constexpr int kStages = Entry::kRow.stages, kNarrowStages = Entry::kRow.narrow_stages;
  static constexpr int kLoadedBoxes = divide_up(kDim * kCacheBytes, kBoxBytes);

  static_assert(Entry::kRow.value_dim == kDim, "Keys and values take turns in the same stages.");
  static_assert(kStages >= 3, "A step holds its own keys and the values of the step before.");
  static_assert(kConsumers + kWidens == 2, "The last warpgroup is a consumer or the widener.");
  static_assert(kKeys / 16 * kLoadedBoxes <= kWarpThreads, "A lane copies one box of one page.");

  // Where a piece's queries lie. A lone consumer uses both stages in turn, so that the next piece's arrive
  // early.
  struct QueryPlace {
    int stage;
    uint32_t item;

    __device__ QueryPlace(const DecodeArguments& args, int consumer, uint32_t piece_number)
        : stage(args.consumers == 1 ? piece_number % kConsumers : consumer),
          item(args.consumers == 1 ? piece_number / kConsumers : piece_number) {}
  };

  // As TMA writes it: each row's vectors of 16 bytes are swizzled.
  struct alignas(1024) NarrowBlock {
    uint4 boxes[kLoadedBoxes][kKeys * kBoxBytes / 16];
  };

  struct Shared {
    SharedMatrix<Element, kWgmmaRows, kDim> queries[kConsumers];
    // Blocks pass through the stages in the order keys, values, keys, values...
    SharedMatrix<Element, kKeys, kDim> blocks[kStages];
    std::conditional_t<kWidens, NarrowBlock[larger(kNarrowStages, 1)], std::monostate> narrow_blocks;
    Pipeline<1> query_pipelines[kConsumers];
    Pipeline<kStages> pipeline;
    Pipeline<larger(kNarrowStages, 1)> narrow_pipeline;
    PieceQueue pieces;

    __device__ void init(int consumers) {
      for (auto& query_pipeline : query_pipelines) query_pipeline.init(kWarpgroupWarps);
      pipeline.init(consumers * kWarpgroupWarps, kWidens ? kWarpgroupWarps : 1);
      if (kWidens) narrow_pipeline.init(kWarpgroupWarps);
      pieces.init(1 + kConsumers + (consumers + kWidens) * kWarpgroupWarps);
    }
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
};

}  // namespace jfa::attention::sm90

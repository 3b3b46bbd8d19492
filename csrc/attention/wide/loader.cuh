// The wide kernel's loader: one warp, which copies each block of keys and values in halves.
#pragma once

#include "attention/decode/sm90/source.cuh"
#include "attention/wide/shared.cuh"

namespace jfa::attention::wide {

template <class Shared>
class Loader {
  using BlockCopy = sm90::BlockCopy;
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr int kFirstBox = Shared::kWidens ? first_narrow_box(kHalfColumns) : 0;
  static constexpr int kBoxes = Shared::Half::kBoxes - kFirstBox, kBoxColumns = kHalfColumns / kBoxes;

 public:
  __device__ Loader(const Arguments& args, Shared& shared) : args_(args), shared_(shared) {}

  __device__ __forceinline__ void run() {
    shared_.for_each_piece([&](const Piece& piece) {
      const int blocks = warp_uniform(piece.blocks), kv_head = piece.tile.kv_head;
      const int rows = args_.rows_sharing_keys(piece);
      // Keys that no other CTA will read should not push the partial results out of L2.
      const Hint hint = rows <= args_.cluster_ctas * kTileRows ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
      // With one tile, memory is the limit, and it delivers whole keys faster than halves.
      const bool joins_halves = !Shared::kWidens && rows <= kTileRows;
      BlockCopy next(args_.params, args_.shares, piece, 0);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step_) {
        const BlockCopy copy = next;
#pragma unroll 1
        for (int part = 0; part < Shared::kHalvesPerBlock; ++part) {
          if (joins_halves) shared_.half_pipeline.acquire(Shared::key_item(step_, part | 1));
          load_half(copy, kv_head, part, hint);
          if (part == Shared::kHalvesPerBlock - 2) next = {args_.params, args_.shares, piece, block + 1};
        }
      }
    });
    // The neighbour's releases must all arrive before this CTA ends.
    for (int i = 0; i < Shared::kStages; ++i) shared_.half_pipeline.acquire(Shared::key_item(step_, i));
  }

 private:
  // The parts of a block are the halves of its keys, and then any of its values.
  __device__ __forceinline__ void load_half(const BlockCopy& copy, int kv_head, int part, Hint hint) {
    const uint32_t item = Shared::key_item(step_, part);
    const int boxes = kBoxes + (Shared::kLatent && part == 1);  // With the rotary part.
    const uint32_t bytes = boxes * copy.bytes_per_box(args_.shares);
    if (lane_index() == 0) shared_.half_pipeline.acquire_for_copy(item, bytes);
    __syncwarp();
    if (!copy.is_needed) return;

    const CUtensorMap* map = part < kHalves ? &args_.key : &args_.value;
    uint64_t* barrier = shared_.half_pipeline.full_barrier(item);
#pragma unroll 1
    for (int box = cute::block_rank_in_cluster(); box < boxes; box += args_.cluster_ctas) {
      auto* to = box < kBoxes ? shared_.half(item).boxes[kFirstBox + box] : shared_.rotary_of(step_).boxes[0];
      to += lane_index() * args_.shares.copy_keys * kBoxWidth;
      const int column = part % kHalves * kHalfColumns + box * kBoxColumns;
      if (args_.cluster_ctas == 1) {
        cute::SM90_TMA_LOAD_4D::copy(map, barrier, uint64_t(hint), to, column, kv_head, copy.first_slot,
                                     copy.page);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(map, barrier, /*both CTAs=*/0b11, uint64_t(hint), to, column,
                                               kv_head, copy.first_slot, copy.page);
      }
    }
  }

  const Arguments& args_;
  Shared& shared_;
  uint32_t step_ = 0;
};

}  // namespace jfa::attention::wide

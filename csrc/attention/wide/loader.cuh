// The wide kernel's loader: one warp, which copies each block of keys and values in halves.
#pragma once

#include "attention/decode/sm90/source.cuh"
#include "attention/wide/shared.cuh"

namespace jfa::attention::wide {

template <class Shared>
class Loader {
  using BlockCopy = sm90::BlockCopy;
  static constexpr int kFirstBox = Shared::kWidens ? first_narrow_box(kHalfColumns) : 0;
  static constexpr int kBoxes = Shared::Half::kBoxes - kFirstBox, kBoxColumns = kHalfColumns / kBoxes;

 public:
  __device__ Loader(const Arguments& args, Shared& shared) : args_(args), shared_(shared) {}

  __device__ __forceinline__ void run() {
    shared_.for_each_piece([&](const Piece& piece) {
      const int blocks = warp_uniform(piece.blocks);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step_) {
        const BlockCopy copy(args_.params, args_.shares, piece, block);
#pragma unroll 1
        for (int part = 0; part < Shared::kHalvesPerBlock; ++part) load_half(copy, piece.tile.kv_head, part);
        if (args_.prefetch && block + args_.prefetch < blocks) {
          const BlockCopy ahead(args_.params, args_.shares, piece, block + args_.prefetch);
          if (ahead.is_needed)
#pragma unroll 1
            for (int box = args_.cluster_ctas == 2 ? cute::block_rank_in_cluster() : 0; box * kBoxColumns < Shared::kRow.key_dim; box += args_.cluster_ctas) {
              cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&args_.key, box * kBoxColumns, piece.tile.kv_head, ahead.first_slot, ahead.page);
              if (!Shared::kLatent) cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&args_.value, box * kBoxColumns, piece.tile.kv_head, ahead.first_slot, ahead.page);
            }
        }
      }
    });
    // The neighbour's releases must all arrive before this CTA ends.
    for (int i = 0; i < Shared::kStages; ++i) shared_.half_pipeline.acquire(Shared::key_item(step_, i));
  }

 private:
  // The parts of a block are the halves of its keys, and then any of its values.
  __device__ __forceinline__ void load_half(const BlockCopy& copy, int kv_head, int part) {
    const uint32_t item = Shared::key_item(step_, part);
    const int boxes = kBoxes + (Shared::kLatent && part == 1);  // With the rotary part.
    const uint32_t bytes = boxes * copy.bytes_per_box(args_.shares);
    if (lane_index() == 0) shared_.half_pipeline.acquire_for_copy(item, bytes);
    __syncwarp();
    if (!copy.is_needed) return;

    const CUtensorMap* map = part < kHalves ? &args_.key : &args_.value;
    uint64_t* barrier = shared_.half_pipeline.full_barrier(item);
    const uint64_t kHint = args_.evict ? uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST) : uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll 1
    for (int box = cute::block_rank_in_cluster(); box < boxes; box += args_.cluster_ctas) {
      auto* to = box < kBoxes ? shared_.half(item).boxes[kFirstBox + box]
                              : shared_.rotary_of(step_).boxes[0];
      to += lane_index() * args_.shares.copy_keys * kBoxWidth;
      const int column = part % kHalves * kHalfColumns + box * kBoxColumns;
      if (args_.cluster_ctas == 1) {
        cute::SM90_TMA_LOAD_4D::copy(map, barrier, kHint, to, column, kv_head, copy.first_slot, copy.page);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(map, barrier, 0b11, kHint, to, column, kv_head,
                                               copy.first_slot, copy.page);
      }
    }
  }

  const Arguments& args_;
  Shared& shared_;
  uint32_t step_ = 0;
};

}  // namespace jfa::attention::wide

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
      const int rows = piece.band.rows.end * args_.params.problem.heads_per_kv;
      // Keys that no other CTA will read should not push the partial results out of L2.
      const Hint hint = rows <= args_.cluster_ctas * kTileRows ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
      // Where memory is the limit, it is faster if it is asked for whole keys.
      const bool joins_halves = !Shared::kWidens && rows <= kTileRows && args_.y != 2;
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
        if (args_.prefetch) shared_.progress = step_ + 1;
      }
    });
    // The neighbour's releases must all arrive before this CTA ends.
    for (int i = 0; i < Shared::kStages; ++i) shared_.half_pipeline.acquire(Shared::key_item(step_, i));
  }

  __device__ __forceinline__ void prefetch() {
    const Problem& p = args_.params.problem;
    const Paging& paging = args_.params.paging;
    const int row_bytes = p.key_dim * (Shared::kRow.cache_bits / 8);
    shared_.for_each_piece([&](const Piece& piece) {
      const int blocks = warp_uniform(piece.blocks);
      if (!paging.table || !args_.prefetch) return;
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step_) {
#pragma unroll 1
        for (int row = cute::block_rank_in_cluster() * kWarpThreads; row < kBlockKeys; row += args_.cluster_ctas * kWarpThreads) {
          const int key = piece.first_key + block * kBlockKeys + row + lane_index();
          const unsigned page = key >= piece.keys.end ? -1 : paging.table[int64_t{piece.tile.sequence} * paging.pages_per_sequence + key / paging.page_size];
          const int64_t slot = int64_t{page} * paging.page_size + key % paging.page_size;
          const char* from = static_cast<const char*>(p.key) + (slot * p.kv_heads + piece.tile.kv_head) * row_bytes;
          while (int(step_ - shared_.progress) >= args_.prefetch) __nanosleep(100);
          if (page >= paging.pages || step_ < 3) continue;
          if (args_.y == 3) {
            if (lane_index() % 16 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(16 * row_bytes));
          } else {
#pragma unroll 1
            for (int byte = 0; byte < row_bytes; byte += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + byte));
          }
        }
        __syncwarp();
      }
    });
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

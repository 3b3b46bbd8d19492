// Where a block of keys or values comes from: a dense cache or pages. A dense cache counts as one page a
// sequence, so that one kind of TMA descriptor serves both.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "arch/fragment.cuh"
#include "arch/sm90/tma.h"
#include "attention/decode/shares.h"

namespace jfa::attention::sm90 {

constexpr int kBoxBytes = 128;  // Of one row.

template <int ElementBytes>
cudaError_t make_cache_map(CUtensorMap& map, const void* cache, int64_t dim, const DecodeParams& params,
                           const Shares& shares) {
  const Problem& p = params.problem;
  const int64_t pages = params.paging.table ? params.paging.pages : p.batch;
  const int64_t page_size = params.paging.table ? params.paging.page_size : p.keys;
  return jfa::sm90::make_tensor_map<ElementBytes>(map, cache,
                                                  {{dim, 1, kBoxBytes / ElementBytes},
                                                   {p.kv_heads, dim, 1},
                                                   {page_size, p.kv_heads * dim, shares.copy_keys},
                                                   {pages, page_size * p.kv_heads * dim, 1}});
}

// The index-th copy of a block. Those wholly outside the piece's keys are not made, and their table entries
// are not read. A page number out of range reads zeros.
struct BlockCopy {
  bool is_needed;
  int first_row;  // In the block.
  int page, first_slot;

  __device__ BlockCopy(const DecodeParams& params, const Shares& shares, const Piece& piece, int block,
                       int index = lane_index()) {
    const Paging& paging = params.paging;
    first_row = index * shares.copy_keys;
    const int key = piece.first_key + block * shares.block_keys + first_row;
    is_needed = first_row < shares.block_keys && key < piece.keys.end;
    page = piece.tile.sequence;
    first_slot = key;
    if (paging.table && is_needed) {
      page = paging.table[int64_t{piece.tile.sequence} * paging.pages_per_sequence + key / paging.page_size];
      first_slot = key % paging.page_size;
    }
  }

  // By the whole warp: what its lanes bring, with one box each.
  __device__ uint32_t bytes_per_box(const Shares& shares) const {
    return __popc(__ballot_sync(kWholeWarp, is_needed)) * shares.copy_keys * kBoxBytes;
  }

  // `box` is [block_keys, 128 bytes], and gets the columns from `column` on.
  __device__ void issue(void* box, const CUtensorMap& map, int column, int kv_head, const Shares& shares,
                        uint64_t* barrier, cute::TMA::CacheHintSm90 hint) const {
    if (!is_needed) return;
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(hint),
                                 static_cast<char*>(box) + first_row * kBoxBytes, column, kv_head, first_slot,
                                 page);
  }
};

}  // namespace jfa::attention::sm90

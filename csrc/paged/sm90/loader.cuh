// A warp that brings blocks of keys, or of values, from their pages into shared memory.
//
// A block arrives in TMA copies of 16 to 64 keys, and each lane looks up the page of one. A copy that no row
// sees names a page outside the array, and so reads zeros. One that the sequence's first or last key cuts in
// two may bring NaN, which a weight of 0 would not cancel, so those rows are cleared once they have landed.
#pragma once

#include "attention/sm90/head_rows.cuh"
#include "paged/tile_rows.cuh"

namespace jfa::paged::sm90 {

using namespace jfa::sm90;

constexpr int kBoxBytes = 128;  // Of one row.

template <int ElementBytes>
cudaError_t make_pages_map(CUtensorMap& map, const void* pages, int64_t dim, const Work& work) {
  const Params& p = work.params;
  return make_tensor_map<ElementBytes>(map, pages,
                                       {{dim, 1, kBoxBytes / ElementBytes},
                                        {p.kv_heads, dim, 1},
                                        {p.page_size, p.kv_heads * dim, work.schedule.copy_keys},
                                        {p.pages, int64_t{p.page_size} * p.kv_heads * dim, 1}});
}

// The rows of a block that hold keys of the sequence. Any other may hold anything.
__device__ inline Range written_rows(const Tile& tile, int first_key) {
  return {tile.of.first_key() - first_key, tile.of.keys - first_key};
}

// This lane's copy of a block.
template <int Keys>
class BlockSource {
 public:
  __device__ BlockSource(const Work& work, const Tile& tile, int first_key)
      : kv_head_(tile.kv_head), row_(lane_index() * work.schedule.copy_keys) {
    const Params& p = work.params;
    const int key = first_key + row_, copy_keys = work.schedule.copy_keys;
    const unsigned entry = unsigned(key) / p.page_size;
    const bool is_seen = row_ < Keys && !(tile.keys & Range{key, key + copy_keys}).empty();
    page_ = is_seen ? p.page_table[int64_t{tile.sequence} * p.table_width + entry] : -1;
    first_slot_ = key - entry * p.page_size;
    is_cut_ = is_seen && !written_rows(tile, key).contains(Range{0, copy_keys});
  }

  __device__ bool has_cut_copy() const { return __any_sync(kWholeWarp, is_cut_); }

  // `to` is boxes of [Keys, 128 bytes]. The copies report to `barrier`, which counts this as its one arrival.
  template <int ElementBytes, class Boxes>
  __device__ __forceinline__ void copy(Boxes& to, const CUtensorMap& map, uint64_t* barrier) const {
    __syncwarp();
    if (row_ == 0) cutlass::arch::ClusterTransactionBarrier::arrive_and_expect_tx(barrier, sizeof(to));
    __syncwarp();
    if (row_ >= Keys) return;
#pragma unroll
    for (int box = 0; box < int(sizeof(to)) / (Keys * kBoxBytes); ++box) {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   reinterpret_cast<char*>(&to) + (box * Keys + row_) * kBoxBytes,
                                   box * kBoxBytes / ElementBytes, kv_head_, first_slot_, page_);
    }
  }

 private:
  int kv_head_, row_, page_, first_slot_;
  bool is_cut_;
};

// By a whole warp.
template <class Element, int Keys, int Dim>
__device__ __forceinline__ void clear_other_rows(SharedMatrix<Element, Keys, Dim>& block, Range kept) {
#pragma unroll 1
  for (int row = lane_index() / 8; row < Keys; row += kWarpThreads / 8) {
    if (kept.contains(row)) continue;
    for (auto& box : block.boxes) reinterpret_cast<uint4*>(box)[row * 8 + lane_index() % 8] = {};
  }
  cutlass::arch::fence_view_async_shared();
}

}  // namespace jfa::paged::sm90

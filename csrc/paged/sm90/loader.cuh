// A warp that brings blocks of keys, or of values, from their pages into the stages of a pipeline.
//
// A block arrives in TMA copies of 16 to 64 keys, and each lane looks up the page of one. A copy that no row
// sees names a page outside the array, and so reads zeros. One that the sequence's first or last key cuts in
// two may bring NaN, which a weight of 0 would not cancel, so the warp clears those rows once they have
// landed.
#pragma once

#include "arch/float8.cuh"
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

// One block, and this lane's copy of it.
template <int Keys>
struct BlockSource {
  int kv_head, page, first_slot;
  Range trusted_rows;  // The others must be cleared.

  __device__ BlockSource(const Work& work, const Tile& tile, int first_key) : kv_head(tile.kv_head) {
    const Params& p = work.params;
    const int copy_keys = work.schedule.copy_keys, key = first_key + lane_index() * copy_keys;
    const unsigned entry = unsigned(key) / p.page_size;
    const bool is_seen = key < first_key + Keys && !(tile.keys & Range{key, key + copy_keys}).empty();
    page = is_seen ? p.page_table[int64_t{tile.sequence} * p.table_width + entry] : -1;
    first_slot = key - entry * p.page_size;
    const Range written{tile.of.first_key(), tile.of.keys};
    const bool is_cut = __any_sync(kWholeWarp, is_seen && !written.contains(Range{key, key + copy_keys}));
    trusted_rows = is_cut ? Range{written.begin - first_key, written.end - first_key} : Range{0, Keys};
  }

  // `to` is `Boxes` boxes of [Keys, 128 bytes].
  template <int Boxes, int ElementBytes>
  __device__ __forceinline__ void copy(void* to, const CUtensorMap& map, int copy_keys,
                                       uint64_t* barrier) const {
    const int row = lane_index() * copy_keys;
    if (row < Keys) {
#pragma unroll
      for (int box = 0; box < Boxes; ++box) {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                     static_cast<char*>(to) + (box * Keys + row) * kBoxBytes,
                                     box * kBoxBytes / ElementBytes, kv_head, first_slot, page);
      }
    }
    __syncwarp();
  }
};

// The blocks of keys, or of values, in shared memory. 8-bit ones land in `narrow`, and are widened from
// there.
template <class Element, int Keys, int Dim, int Stages, bool Widens>
struct Blocks {
  static constexpr int kNarrowStages = 2, kNarrowBoxes = divide_up(Dim, kBoxBytes);

  struct Data {
    SharedMatrix<Element, Keys, Dim> stages[Stages];
  };
  struct NarrowData : Data {
    uint4 narrow[kNarrowStages][kNarrowBoxes][Keys * kBoxBytes / sizeof(uint4)];
  };
  using Memory = std::conditional_t<Widens, NarrowData, Data>;

  struct Barriers {
    Pipeline<Stages> pipeline;
    cutlass::arch::ClusterTransactionBarrier
        landed[kNarrowStages];  // For the copies that the warp waits for.
    Range trusted_rows[kNarrowStages];

    __device__ void init(int consumer_warps) {
      pipeline.init(consumer_warps);
      for (auto& barrier : landed) barrier.init(1);
    }
  };

  class Loader {
   public:
    __device__ Loader(Memory& memory, Barriers& barriers) : memory_(memory), barriers_(barriers) {}

    __device__ __forceinline__ void load(const BlockSource<Keys>& source, const CUtensorMap& map,
                                         int copy_keys) {
      if constexpr (Widens) {
        if (step_ >= kNarrowStages) widen(step_ - kNarrowStages);
        auto& to = memory_.narrow[step_ % kNarrowStages];
        barriers_.trusted_rows[step_ % kNarrowStages] = source.trusted_rows;
        source.template copy<kNarrowBoxes, 1>(to, map, copy_keys, expect(landing(step_), sizeof(to)));
      } else {
        auto& to = memory_.stages[barriers_.pipeline.stage(step_)];
        const bool is_cut = !source.trusted_rows.contains(Range{0, Keys});
        barriers_.pipeline.acquire(step_);
        uint64_t* barrier = is_cut ? landing(cuts_) : barriers_.pipeline.full_barrier(step_);
        source.template copy<Dim / kBoxWidth, 2>(&to, map, copy_keys, expect(barrier, sizeof(to)));
        if (is_cut) {
          wait_for_landing(cuts_++);
          hand_over(step_, source.trusted_rows);
        }
      }
      ++step_;
    }

    // After the last block.
    __device__ __forceinline__ void finish() {
      if constexpr (Widens) {
#pragma unroll 1
        for (uint32_t step = larger<uint32_t>(step_, kNarrowStages) - kNarrowStages; step < step_; ++step)
          widen(step);
      }
    }

   private:
    __device__ uint64_t* landing(uint32_t number) {
      return reinterpret_cast<uint64_t*>(&barriers_.landed[number % kNarrowStages]);
    }
    __device__ void wait_for_landing(uint32_t number) {
      barriers_.landed[number % kNarrowStages].wait(number / kNarrowStages % 2);
    }
    __device__ static uint64_t* expect(uint64_t* barrier, uint32_t bytes) {
      __syncwarp();
      if (lane_index() == 0) cutlass::arch::ClusterTransactionBarrier::arrive_and_expect_tx(barrier, bytes);
      __syncwarp();
      return barrier;
    }

    // Neighbouring lanes take neighbouring rows, which the swizzle puts in different banks.
    __device__ __forceinline__ void widen(uint32_t step) {
      const auto& from = memory_.narrow[step % kNarrowStages];
      auto& to = memory_.stages[barriers_.pipeline.stage(step)];
      const unsigned lane = lane_index(), first_row = lane % 8, first_vector = lane / 8;
      wait_for_landing(step);
      barriers_.pipeline.acquire(step);
#pragma unroll 1
      for (int down = 0; down < Keys; down += 16) {
        uint4 words[2][Dim / 64];
        auto for_each_vector = [&](auto visit) {
#pragma unroll
          for (int i = 0; i < 2 * Dim / 64; ++i) visit(words[i % 2][i / 2], down + i % 2 * 8, i / 2);
        };
        for_each_vector([&](uint4& vector, int row, int box) {
          vector = from[box / 2][(row + first_row) * 8 + ((box % 2 * 4 + first_vector) ^ first_row)];
        });
        for_each_vector([&](uint4 vector, int row, int box) {
          uint4* wide = reinterpret_cast<uint4*>(to.boxes[box]) + (row + first_row) * 8;
          const uint2 parts[4] = {e4m3::widen<Element>(vector.x), e4m3::widen<Element>(vector.y),
                                  e4m3::widen<Element>(vector.z), e4m3::widen<Element>(vector.w)};
          wide[2 * first_vector ^ first_row] = {parts[0].x, parts[0].y, parts[1].x, parts[1].y};
          wide[(2 * first_vector + 1) ^ first_row] = {parts[2].x, parts[2].y, parts[3].x, parts[3].y};
        });
      }
      __syncwarp();
      hand_over(step, barriers_.trusted_rows[step % kNarrowStages]);
    }

    __device__ __forceinline__ void hand_over(uint32_t step, Range trusted_rows) {
      auto& block = memory_.stages[barriers_.pipeline.stage(step)];
      if (!trusted_rows.contains(Range{0, Keys})) {
#pragma unroll 1
        for (int row = lane_index() / 8; row < Keys; row += kWarpThreads / 8) {
          if (trusted_rows.contains(row)) continue;
          for (auto& box : block.boxes) reinterpret_cast<uint4*>(box)[row * 8 + lane_index() % 8] = {};
        }
      }
      cutlass::arch::fence_view_async_shared();
      barriers_.pipeline.commit_by_warp(step);
    }

    Memory& memory_;
    Barriers& barriers_;
    uint32_t step_ = 0, cuts_ = 0;  // Counted over the CTA's life.
  };
};

}  // namespace jfa::paged::sm90

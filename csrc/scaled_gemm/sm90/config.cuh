// Tile sizes, and what lies in shared memory.
//
// A consumer works on subtiles of 64 rows by 128 columns, which is one WGMMA's result. A subtile has two panels
// of 64 columns, each with a scale of its own, since with SwiGLU one holds gates and the other their values.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma8.cuh"
#include "grouped_gemm/sm90/cluster_tile_queue.cuh"
#include "grouped_gemm/tile.cuh"
#include "scaled_gemm/rows.h"

namespace jfa::scaled::sm90 {

using namespace jfa::sm90;
using grouped::kPanels;
using grouped::Tile;

constexpr int kPanelColumns = 64;
constexpr int kSubtileColumns = kPanels * kPanelColumns;
using Panels = grouped::PanelPair<kPanelColumns>;

// A thread's share of a subtile. The rows of rhs are permuted as they are loaded, so that value (r, c) of a
// panel lies in its column c / 8 * 32 + lane % 4 * 8 + c % 8: the thread has runs of 8 adjacent columns.
using Subtile = Fragment<kPanelColumns>[kPanels];
constexpr int kRun = 8;

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  static constexpr int kMaxRows = Entry::kRow.tile_rows;
  static constexpr int kHeights = kMaxRows / kRowUnit;
  static constexpr int kColumns = Entry::kRow.tile_columns / kClusterCtas;  // Of one CTA.
  static constexpr int kConsumers = Entry::kRow.consumers;
  static constexpr int kStages = Entry::kRow.stages;
  static constexpr bool kLooksAhead = Entry::kRow.looks_ahead, kStagesOut = Entry::kRow.stages_out;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

  // How many subtiles a consumer has, down the tile and across it.
  static constexpr int kDown = kHeights / kConsumers;
  static constexpr int kAcross = kColumns / kSubtileColumns;

  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  static_assert(kDown * kConsumers * kRowUnit == kMaxRows && kAcross * kSubtileColumns == kColumns);
  static_assert((kDown * kAcross + 1) * kSubtileColumns / 2 < kConsumerRegisters,
                "A thread holds its subtiles, and one step's product.");

  // With all of a stage in one place, a step's addresses follow from one offset.
  struct Stage {
    SharedMatrix8<kMaxRows, kBlock> lhs;
    SharedMatrix8<kColumns, kBlock> rhs;
    float2 row_scales[kMaxRows / kWarpRows][kWarpRows / 2];  // Rows i and i + 8 of each warp's.
    float2 panel_scales[kWarpgroupWarps][kAcross];  // A subtile's two, once for each warp.
    Pipeline<1> pipeline;                                    // Its items are the laps of a `Cursor`.
  };
};

// A warp's rows of a subtile, in 16 bits, on their way to global memory.
using StagedRows = SharedMatrix<cutlass::bfloat16_t, kWarpRows, kSubtileColumns>;

template <class C>
struct Shared {
  typename C::Stage stages[C::kStages];
  StagedRows staging[C::kStagesOut ? C::kConsumers * kWarpgroupWarps : 1];
  grouped::sm90::ClusterTileQueue<kClusterCtas> queue;
  cutlass::arch::ClusterBarrier next_tile_wanted;

  // The most tiles between the scheduler and the slowest consumer: one in each stage, and three in hand.
  static_assert(decltype(queue)::kCapacity >= C::kStages + 3);
};

// Goes round the stages. A consumer's step is short, and dividing by their number would show.
template <class C>
struct Cursor {
  uint32_t first;       // The first stage's address.
  uint32_t offset = 0;  // In bytes.
  uint32_t lap = 0;

  // By a whole warp. Without the shuffle, the compiler would work the address out again in each step.
  __device__ explicit Cursor(Shared<C>& shared) : first(warp_uniform(cute::cast_smem_ptr_to_uint(shared.stages))) {}

  __device__ auto& stage() const {
    return *static_cast<typename C::Stage*>(__cvta_shared_to_generic(first + offset));
  }

  __device__ void advance() {
    offset += sizeof(typename C::Stage);
    if (offset == sizeof(Shared<C>::stages)) offset = 0, ++lap;
  }
};

// A step takes one stage, and sums one block. An empty group's wgrad takes one step, over zeros.
__device__ inline int count_steps(const Tile& tile) { return larger(tile.gemm_k, 1); }

// Of the subtiles that are `across`-th in this CTA's part of a tile.
template <class C>
__device__ Panels panels_of(const Params& params, const Tile& tile, int across) {
  return Panels(params, tile.n_tile * C::kAcross + across);
}

}  // namespace jfa::scaled::sm90

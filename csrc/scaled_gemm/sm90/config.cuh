// Tile sizes, and what lies in shared memory.
//
// A consumer's subtile is 64 rows by 128 columns, which is one WGMMA's result. It has two panels of 64
// columns, each with a scale of its own, since with SwiGLU one holds gates and the other their values.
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

constexpr int kCtaColumns = kTileColumns / kClusterCtas;
constexpr int kPanelColumns = kCtaColumns / kPanels;
using Panels = grouped::PanelPair<kPanelColumns>;

// A thread's share of a subtile. The rows of rhs are permuted as they are loaded, so that value (r, c) of a
// panel lies in its column c / 8 * 32 + lane % 4 * 8 + c % 8: the thread has runs of 8 adjacent columns.
using Subtile = Fragment<kPanelColumns>[kPanels];
constexpr int kRun = 8;

// What the consumers need to know of a tile.
struct alignas(16) Work {
  int rows;  // 0 after the last tile.
  int steps;
  int first_row;  // In `out`, where wgrad's groups lie one below another.
  int n_tile;
  int group;  // Or -1 for an empty group's wgrad, which is 0 whatever its alpha.
};

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr Features kFeatures = Entry::kRow.features;
  static constexpr int kMaxRows = Entry::kRow.tile_rows;
  static constexpr int kConsumers = kMaxRows / kRowUnit;
  static constexpr int kStages = Entry::kRow.stages;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = 32, kConsumerRegisters = 160;

  static_assert(kMaxRows % kRowUnit == 0);
  static_assert((kProducerRegisters + kConsumers * kConsumerRegisters) * kWarpgroupThreads <= 64 * 1024);

  // With all of a stage in one place, a step's addresses follow from one offset.
  struct Stage {
    SharedMatrix8<kMaxRows, kBlock> lhs;
    SharedMatrix8<kCtaColumns, kBlock> rhs;
    float2 row_scales[kMaxRows / kWarpRows][kWarpRows / 2];  // Rows i and i + 8 of each warp's.
    float2 panel_scales;
    Work work;             // In a tile's first step. It spares the consumers a wait for the queue.
    Pipeline<1> pipeline;  // Its items are the laps of a `Cursor`.
    cutlass::arch::ClusterBarrier has_scales;
  };
};

// Where a consumer warp receives a word for each of its lanes from the other CTA.
struct Mailbox {
  uint32_t values[kWarpThreads];
  cutlass::arch::ClusterTransactionBarrier full;
};

template <class C>
struct Shared {
  typename C::Stage stages[C::kStages];
  Mailbox mailboxes[C::kConsumers * kWarpgroupWarps][2];
  grouped::sm90::ClusterTileQueue<kClusterCtas> queue;
  cutlass::arch::ClusterBarrier next_claim_wanted;

  // The most tiles between the scheduler and the slower loader: one in each stage, one in hand, and two
  // claims.
  static_assert(decltype(queue)::kCapacity >= C::kStages + 1 + 2 * kMostClaimTiles);
};

// Goes round the stages. A consumer's step is short, and dividing by their number would show.
template <class C>
struct Cursor {
  uint32_t first;       // The first stage's address.
  uint32_t offset = 0;  // In bytes.
  uint32_t lap = 0;

  // By a whole warp. Without the shuffle, the compiler would work the address out again in each step.
  __device__ explicit Cursor(Shared<C>& shared)
      : first(warp_uniform(cute::cast_smem_ptr_to_uint(shared.stages))) {}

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

}  // namespace jfa::scaled::sm90

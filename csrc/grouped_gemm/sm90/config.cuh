// Tile sizes, and what lies in shared memory.
//
// The kernel computes the output transposed: its columns take WGMMA's M axis, which is fixed at 64, and its
// rows take the N axis, which can be any multiple of 8. A tile is therefore only as tall as its rows need,
// and a group wastes 8 rows on average, where fixed tiles of 128 would waste 64.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "grouped_gemm/tile.cuh"

namespace jfa::grouped::sm90 {

using namespace jfa::sm90;

constexpr int kClusterBlocks = 2;  // They take the same rows of one strip, and each loads half of them.
constexpr int kConsumers = 2;      // Warpgroups that take turns at the tensor cores.
constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

constexpr int kPanelColumns = kWgmmaRows;
constexpr int kStepTerms = kBoxWidth;  // How much of the sum one stage holds,
constexpr int kSliceTerms = 16;        // and one WGMMA.
constexpr int kSlices = kStepTerms / kSliceTerms;
constexpr int kStagedChunks = 3;  // For each consumer.
constexpr int kChunkRows = 16;    // The epilogue's unit of work.

// A thread's share of some rows of a block's columns. The fragments are transposed: in value (r, c), r picks
// one of the thread's two output columns in the panel, and c one of its rows.
template <int Rows>
using Sums = Fragment<Rows>[kPanels];

// `General` adds `c` and float32 output, whose epilogue needs more registers.
template <class Element_, Form Form_, bool General>
struct Config {
  using Element = Element_;
  static constexpr Form kForm = Form_;
  static constexpr bool kOuter = kForm == Form::kOuterProduct;
  static constexpr bool kGeneral = General, kUsesTanh = !General;

  // A thread holds one sum for each row, and the epilogue needs some 40 registers more. An outer product's
  // rows are contiguous in lhs, so they come in whole boxes.
  static constexpr int kMaxRows = General && !kOuter ? 160 : 192;
  static constexpr int kRowUnit = kOuter ? kBoxWidth : General ? 32 : 16;
  static constexpr int kHeights = kMaxRows / kRowUnit;
  static constexpr int kStages = 5;
  static constexpr int kConsumerRegisters = kOuter ? 232 : 240;
  static constexpr int kProducerRegisters = kOuter ? 40 : 24;

  struct Stage {
    SharedMatrix<Element, kBoxWidth, kBoxWidth> rhs[kPanels];
    std::conditional_t<kOuter, SharedMatrix<Element, kStepTerms, kMaxRows>,
                       SharedMatrix<Element, kMaxRows, kStepTerms>>
        lhs;
  };
};

// Carries tiles from the cluster's scheduler to every other role in both blocks. It needs no "empty"
// barriers: each tile takes at least one stage, so no reader falls further behind than the rings allow.
class TileQueue {
 public:
  static constexpr int kSlots = 16;

  __device__ void init() {
    for (auto& barrier : full_) barrier.init(1);
  }

  __device__ void publish(uint32_t turn, const Tile& tile) {
    const uint32_t slot = turn % kSlots;
    const uint32_t address = cute::cast_smem_ptr_to_uint(&tiles_[slot]);
    const uint32_t barrier = cute::cast_smem_ptr_to_uint(&full_[slot]);
#pragma unroll
    for (int block = 0; block < kClusterBlocks; ++block) {
      full_[slot].arrive_and_expect_tx(sizeof(Tile), block);
#pragma unroll
      for (int i = 0; i < sizeof(Tile) / sizeof(int); ++i) {
        cute::store_shared_remote(reinterpret_cast<const int*>(&tile)[i], address + i * sizeof(int), barrier,
                                  block);
      }
    }
  }

  // By a whole warp, which can then keep the tile in uniform registers.
  __device__ Tile read(uint32_t turn) {
    full_[turn % kSlots].wait(turn / kSlots % 2);
    const Tile tile = tiles_[turn % kSlots];
    return {warp_uniform(tile.group), warp_uniform(tile.strip),      warp_uniform(tile.first_row),
            warp_uniform(tile.rows),  warp_uniform(tile.first_term), warp_uniform(tile.terms)};
  }

 private:
  Tile tiles_[kSlots];
  cutlass::arch::ClusterTransactionBarrier full_[kSlots];
};

// A chunk on its way from a warpgroup's registers to global memory. It is swizzled as TMA expects.
struct alignas(1024) StagedChunk {
  uint4 runs[kPanels][kChunkRows][kPanelColumns / 8];

  // 8 columns.
  __device__ uint4& run(int panel, int row, int index) { return runs[panel][row][index ^ row % 8]; }
};

template <class C>
struct Shared {
  typename C::Stage stages[C::kStages];
  StagedChunk staging[kConsumers][kStagedChunks];
  Pipeline<kStagedChunks> staging_rings[kConsumers];
  Pipeline<C::kStages> ring;
  TileQueue queue;
  cutlass::arch::ClusterBarrier next_tile_wanted;
  cutlass::arch::ClusterBarrier tensor_cores_free[kConsumers];

  // How far the scheduler can get ahead of a storer, with tiles of one step and one chunk.
  static_assert(TileQueue::kSlots >= C::kStages + (1 + kStagedChunks) * kConsumers + 3);
};

// An empty group's outer product takes one step, over zeros.
__device__ inline int count_steps(const Tile& tile) { return (larger(tile.terms, 1) - 1) / kStepTerms + 1; }

struct Panels : PanelPair<kPanelColumns> {
  __device__ Panels(const Params& params, const Tile& tile)
      : PanelPair(params, tile.strip * kClusterBlocks + cute::block_rank_in_cluster()) {}
};

}  // namespace jfa::grouped::sm90

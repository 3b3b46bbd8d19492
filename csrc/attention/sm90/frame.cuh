// The frame that both passes run in: persistent blocks, a queue of tiles, and TMA copies of a head's rows.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <variant>

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/schedule/schedule.h"
#include "runtime/launch.h"

namespace jfa::attention::sm90 {

using namespace jfa::sm90;
using jfa::warp_uniform;

template <bool Condition, class T>
using OnlyIf = std::conditional_t<Condition, T, std::monostate>;

__device__ inline Range warp_uniform(Range range) {
  return {warp_uniform(range.begin), warp_uniform(range.end)};
}

// For a tensor [batch, length, heads, dim]. A box of several heads lands as row = position * box_heads +
// head.
inline cudaError_t make_rows_map(CUtensorMap& map, const void* data, int64_t batch, int64_t length,
                                 int64_t heads, int64_t dim, int box_rows, int box_heads = 1) {
  return make_tensor_map(map, data,
                         {{dim, 1, kBoxWidth},
                          {heads, dim, box_heads},
                          {length, heads * dim, box_rows},
                          {batch, length * heads * dim, 1}});
}

struct RowsAt {
  int batch, head, first_row;
};

// A warpgroup's rows of a tile of queries.
__device__ inline RowsAt queries_of(const Problem& problem, const Tile& tile, int consumer) {
  return {tile.batch, tile.kv_head * problem.heads_per_kv + tile.query_heads.begin,
          tile.first_row + consumer * kWgmmaRows};
}

// Columns past the tensor's own arrive as zeros, so one kernel serves every head dimension up to its own.
template <class Tile>
__device__ void copy_rows(Tile& to, const CUtensorMap& from, RowsAt at, uint64_t* barrier) {
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box) {
    cute::SM90_TMA_LOAD_4D::copy(&from, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 to.boxes[box], box * kBoxWidth, at.head, at.first_row, at.batch);
  }
}

template <int Stages, class Tile>
__device__ void load_rows(Pipeline<Stages>& pipeline, Tile (&stages)[Stages], uint32_t item,
                          const CUtensorMap& from, RowsAt at) {
  copy_rows(stages[pipeline.stage(item)], from, at, pipeline.acquire_for_copy(item, sizeof(Tile)));
}

// Operands with one slot cannot be loaded ahead, but they can wait in L2.
template <int Dim>
__device__ void prefetch_rows(const CUtensorMap& from, RowsAt at) {
#pragma unroll
  for (int column = 0; column < Dim; column += kBoxWidth) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&from, column, at.head, at.first_row, at.batch);
  }
}

// Carries the block's tiles from its scheduler thread to everyone else.
class TileQueue {
 public:
  __device__ void init(int reading_warps) {
    pipeline_.init(reading_warps);
    requests_.init(1);
  }

  // The scheduler. It claims the next free tile from a counter or, with none, strides. describe(index, tile)
  // fills in a tile, and announce(tile) runs once others can see it.
  //
  // With `HeadStart`, a block's first tile is the one of its own number, and need not wait for the counter.
  // Tiles that wait for each other must do without: a block that is not running yet would hold one.
  template <bool HeadStart, class Describe, class Announce>
  __device__ void fill(int count, int* claimed_tiles, Describe describe, Announce announce) {
    auto claim = [&] {
      cutlass::arch::wait_on_dependent_grids();  // The kernel before clears the counter.
      return (HeadStart ? gridDim.x : 0) + atomicAdd(claimed_tiles, 1);
    };
    uint32_t item = 0;
    for (int index = HeadStart ? blockIdx.x : claim(); index < count; ++item) {
      pipeline_.acquire(item);
      describe(index, tiles_[pipeline_.stage(item)]);
      pipeline_.commit(item);
      announce((*this)[item]);
      requests_.wait(item % 2);
      index = claimed_tiles ? claim() : index + gridDim.x;
    }
    pipeline_.acquire(item);
    tiles_[pipeline_.stage(item)].blocks = 0;
    pipeline_.commit(item);
  }

  // The loader, once per tile, when `steps_left` of `steps` remain. Claiming the next tile any earlier would
  // take it from a block that could start it sooner.
  __device__ void request_next_in_time(int steps_left, int steps) {
    if (steps_left == min(steps, 4)) requests_.arrive();
  }

  // Returns false if no tiles are left.
  __device__ bool wait(uint32_t item) {
    pipeline_.wait(item);
    return (*this)[item].blocks != 0;
  }

  __device__ const Tile& operator[](uint32_t item) const { return tiles_[pipeline_.stage(item)]; }
  __device__ void release(uint32_t item) { pipeline_.release(item); }
  __device__ void release_alone(uint32_t item) { pipeline_.release_alone(item); }

 private:
  Tile tiles_[4];
  Pipeline<4> pipeline_;
  cutlass::arch::ClusterBarrier requests_;
};

static __global__ void zero_vectors(int4* vectors, int64_t count) {
  cutlass::arch::launch_dependent_grids();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) vectors[index] = {};
}

// Zeroes a multiple of 4 words. A kernel rather than a memset, because a pass can start without waiting for
// it.
static cudaError_t launch_zero(int* words, int64_t count, cudaStream_t stream) {
  constexpr int kThreads = 256;
  return launch(zero_vectors, {int(divide_up(count / 4, kThreads)), kThreads}, stream,
                reinterpret_cast<int4*>(words), count / 4);
}

template <class Kernel>
constexpr int kKernelThreads = (1 + Kernel::kConsumers) * kWarpgroupThreads;

// Runs a pass on one block per SM. Its first warpgroup schedules, loads and assists; the others compute.
template <class Kernel>
__global__ void __launch_bounds__(kKernelThreads<Kernel>, 1)
    attention_kernel(const __grid_constant__ typename Kernel::Arguments args) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(bytes);
  if (threadIdx.x == 0) {
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  cutlass::arch::launch_dependent_grids();

  // The loader gives most of its registers to the others. A lone compute warpgroup has enough as it is.
  constexpr int kRegisters =
      65536 / kKernelThreads<Kernel> / 8 * 8 * (1 + Kernel::kConsumers);  // Of one thread in each warpgroup.
  constexpr int kConsumerRegisters = (kRegisters - Kernel::kProducerRegisters) / Kernel::kConsumers / 8 * 8;
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    if constexpr (Kernel::kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp == 0) {
      if (cute::elect_one_sync()) Kernel::load(args, shared);
    } else if (warp == 1) {
      if (cute::elect_one_sync()) Kernel::schedule(args, shared);
    } else {
      Kernel::run_spare_warp(args, shared, warp - 2);
    }
  } else {
    if constexpr (Kernel::kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Kernel::consume(args, shared, warp - kWarpgroupWarps);
  }
}

template <class Kernel>
cudaError_t launch_attention(const typename Kernel::Arguments& args, int multiprocessors,
                             bool overlaps_previous, cudaStream_t stream) {
  const int blocks = smaller(args.schedule.order.count(), multiprocessors);
  return launch(attention_kernel<Kernel>,
                {blocks, kKernelThreads<Kernel>, sizeof(typename Kernel::Shared), overlaps_previous}, stream,
                args);
}

}  // namespace jfa::attention::sm90

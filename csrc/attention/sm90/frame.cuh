// The frame that every sm90 attention kernel runs in: persistent CTAs, one on each SM, with warp
// specialisation. A `Kernel` has a static function for each role:
//
//   warp 0          produce()         one thread issues the TMA loads
//   warp 1          schedule()        one thread claims tiles, and describes them in the TileQueue
//   warps 2 and 3   run_spare_warp()  whatever else the kernel wants done beside its products
//   the others      consume()         `kConsumers` warpgroups, each with 64 rows of a tile
//
// A kernel that sets `kWidenerRegisters` has one more warpgroup after those, which runs widen().
#pragma once

#include <cutlass/arch/grid_dependency_control.h>
#include <cutlass/arch/reg_reconfig.h>

#include <variant>

#include "arch/row_writer.cuh"
#include "arch/sm90/tile_queue.cuh"
#include "attention/config.cuh"
#include "attention/sm90/head_rows.cuh"
#include "runtime/launch.h"

namespace jfa::attention::sm90 {

template <bool Condition, class T>
using OnlyIf = std::conditional_t<Condition, T, std::monostate>;

// The widest operands leave no shared memory for the epilogue.
template <class Config>
using RowWriterFor =
    std::conditional_t<(Config::kKeyDim + Config::kValueDim <= 320), StagedRowWriter, ShufflingRowWriter>;

static __global__ void zero_vectors(int4* vectors, int64_t count) {
  cutlass::arch::wait_on_dependent_grids();  // First, so that the next kernel finds all earlier ones
                                             // finished.
  cutlass::arch::launch_dependent_grids();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) vectors[index] = {};
}

// Zeroes `vectors` of 16 bytes. A kernel rather than a memset, because the next can start without waiting for
// it.
static cudaError_t launch_zero(void* first, int64_t vectors, cudaStream_t stream) {
  constexpr int kThreads = 256;
  return launch(zero_vectors, {int(divide_up(vectors, kThreads)), kThreads, 0, true}, stream,
                static_cast<int4*>(first), vectors);
}

template <class Kernel>
constexpr int kWidenerRegisters = 0;

template <class Kernel>
  requires(Kernel::kWidenerRegisters > 0)
constexpr int kWidenerRegisters<Kernel> = Kernel::kWidenerRegisters;

template <class Kernel>
constexpr int kWarpgroups = 1 + Kernel::kConsumers + (kWidenerRegisters<Kernel> > 0);

template <class Kernel>
constexpr int kKernelThreads = kWarpgroups<Kernel> * kWarpgroupThreads;

template <class Kernel>
__global__ void __launch_bounds__(kKernelThreads<Kernel>, 1)
    attention_kernel(const __grid_constant__ typename Kernel::Arguments args) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSharedBytes);
  static_assert(Kernel::kConsumers <= kMaxConsumers);
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(bytes);
  if (threadIdx.x == 0) {
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  cutlass::arch::launch_dependent_grids();

  // The first warpgroup gives most of its registers to the consumers. A lone consumer has enough as it is.
  constexpr int kRegisters =
      65536 / kKernelThreads<Kernel> / 8 * 8 * kWarpgroups<Kernel>;  // Of one thread in each warpgroup.
  constexpr int kConsumerRegisters =
      (kRegisters - Kernel::kProducerRegisters - kWidenerRegisters<Kernel>) / Kernel::kConsumers / 8 * 8;
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    if constexpr (Kernel::kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp == 0) {
      if (cute::elect_one_sync()) Kernel::produce(args, shared);
    } else if (warp == 1) {
      if (cute::elect_one_sync()) Kernel::schedule(args, shared);
    } else {
      Kernel::run_spare_warp(args, shared, warp - 2);
    }
  } else {
    if constexpr (kWidenerRegisters<Kernel> > 0) {
      if (const int own = warp - (1 + Kernel::kConsumers) * kWarpgroupWarps; own >= 0) {
        cutlass::arch::warpgroup_reg_dealloc<kWidenerRegisters<Kernel>>();
        return Kernel::widen(shared, own);
      }
    }
    if constexpr (Kernel::kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Kernel::consume(args, shared, warp - kWarpgroupWarps);
  }
}

template <class Kernel>
cudaError_t launch_attention(const typename Kernel::Arguments& args, int multiprocessors,
                             bool overlaps_previous, cudaStream_t stream) {
  const int ctas = smaller(args.schedule.order.count(), multiprocessors);
  return launch(attention_kernel<Kernel>,
                {ctas, kKernelThreads<Kernel>, sizeof(typename Kernel::Shared), overlaps_previous}, stream,
                args);
}

}  // namespace jfa::attention::sm90

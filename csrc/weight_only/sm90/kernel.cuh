// The grouped product of 16-bit rows and 8-bit weights on Hopper: a persistent, warp-specialised kernel. Its
// products are exact, and the scales are applied in float32. A cluster of two CTAs works on one tile, each
// CTA on 128 columns of the weights.
//
//   role        who                 does                                 waits for
//   producer    warp 8, one thread  fills the stages with TMA            both CTAs' consumers to release a
//                                                                        stage (pipeline)
//   consumers   warpgroups 0 and 1  each multiply one panel of columns,  both producers' copies (pipeline);
//                                   and then finish the tile together    each other at every subtile
//
// All first wait for group_starts_kernel. Cluster i takes the tiles i, i + clusters and so on.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "grouped_gemm/group_starts.cuh"
#include "runtime/launch.h"
#include "weight_only/sm90/epilogue.cuh"

namespace jfa::weight_only::sm90 {

constexpr auto kNoHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kEvictFirst = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

// A tile may load rows of the next group: they reach only outputs that are not stored.
template <class C>
struct Loads {
  CUtensorMap rhs;
  CUtensorMap lhs[C::kHeights];  // A descriptor fixes its box, so each height has one.
  uint64_t rhs_hint;

  cudaError_t describe(const Params& params) {
    const grouped::Params& p = params.product;
    const int64_t k = p.k, n = preactivation_width(p);
    // With so few rows, nearly every weight is read by one tile alone.
    rhs_hint = p.m / p.groups <= C::kRows / 2 ? kEvictFirst : kNoHint;
    const TensorAxis groups{p.groups, k * n, 1};
    // Memory is slow to serve runs as short as a box's, so L2 fetches the neighbour's too.
    constexpr auto kPromotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    JFA_RETURN_IF_ERROR(params.transposes
                            ? make_tensor_map<1>(rhs, p.rhs, {{k, 1, kStageK}, {n, k, kPanelColumns}, groups},
                                                 CU_TENSOR_MAP_SWIZZLE_128B, kPromotion)
                            : make_tensor_map<1>(rhs, p.rhs, {{n, 1, kPanelColumns}, {k, n, kStageK}, groups},
                                                 CU_TENSOR_MAP_SWIZZLE_64B, kPromotion));
    for (int i = 0; i < C::kHeights; ++i)
      JFA_RETURN_IF_ERROR(
          make_tensor_map(lhs[i], p.lhs, {{k, 1, kBoxWidth}, {p.m, k, (i + 1) * C::kRowUnit}}));
    return cudaSuccess;
  }

  __device__ void start(const Params& p, const Tile& tile, typename C::Shared& shared, uint32_t item,
                        int step) const {
    const int units = divide_up(tile.rows, C::kRowUnit), at_k = step * kStageK;
    const int bytes = kPanels * kPanelBytes + units * C::kRowUnit * kStageK * sizeof(typename C::Element);
    uint64_t* barrier = shared.pipeline.acquire_for_copy(item, bytes);
    typename C::Stage& stage = shared.stages[shared.pipeline.stage(item)];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column = own_panels(p, tile).column(panel);
      cute::SM90_TMA_LOAD_3D::copy(&rhs, barrier, rhs_hint, stage.rhs[panel], p.transposes ? at_k : column,
                                   p.transposes ? column : at_k, tile.group);
    }
    const int half = cute::block_rank_in_cluster();
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&lhs[units - 1], barrier, (1 << kClusterCtas) - 1, kNoHint,
                                           &stage.lhs[half], at_k + half * kBoxWidth, tile.first_row);
  }
};

// Calls f(tile, item) for the cluster's tiles, with the pipeline's item of each one's first step.
template <class F>
__device__ __forceinline__ void for_each_tile(const grouped::Schedule& schedule,
                                              const grouped::GroupStarts& starts, F f) {
  uint32_t item = 0;
  for (int work_index = blockIdx.x / kClusterCtas;; work_index += gridDim.x / kClusterCtas) {
    const Tile tile = schedule.forward_tile(starts, work_index);
    if (tile.rows == 0) return;
    f(tile, item);
    item += count_steps(tile);
  }
}

template <class C>
__global__ void __cluster_dims__(kClusterCtas) __launch_bounds__(kThreads, 1)
    weight_only_kernel(const __grid_constant__ Params p, const __grid_constant__ grouped::Schedule schedule,
                       const __grid_constant__ Loads<C> loads) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(shared_bytes);
  const grouped::GroupStarts starts(p.product.group_starts, p.product.groups);
  if (threadIdx.x == 0) {
    shared.pipeline.init(kClusterCtas * kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");

  if (warp_index() >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp_index() == kConsumerWarps && cute::elect_one_sync()) {
      for_each_tile(schedule, starts, [&](const Tile& tile, uint32_t item) {
#pragma unroll 1
        for (int step = 0; step < count_steps(tile); ++step) loads.start(p, tile, shared, item + step, step);
      });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    zero_ungrouped_rows(p.product, starts, blockIdx.x * kConsumerThreads + threadIdx.x,
                        gridDim.x * kConsumerThreads);
    uint32_t turn = 0;
    for_each_tile(schedule, starts, [&](const Tile& tile, uint32_t item) {
      Fragment<C::kRows> sums{};
      grouped::as_constant<1, C::kHeights>(warp_uniform(divide_up(tile.rows, C::kRowUnit)), [&](auto units) {
        run_mainloop<C, units * C::kRowUnit>(sums, p, tile, shared, item);
      });
      write_tile<C>(sums, p, tile, shared, turn);
    });
  }

  // A CTA's shared memory must outlive the other's last signal to it.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class Entry>
cudaError_t launch_weight_only(const Params& params, const Plan& plan, cudaStream_t stream) {
  using C = Config<Entry>;
  static_assert(sizeof(typename C::Shared) <= kMaxSharedBytes);
  const grouped::Params& p = params.product;
  Loads<C> loads;
  JFA_RETURN_IF_ERROR(loads.describe(params));
  const grouped::Schedule schedule = make_schedule(p, C::kRow);
  const LaunchShape shape{
      .ctas = plan.multiprocessors / kClusterCtas * kClusterCtas,
      .threads = kThreads,
      .shared_bytes = sizeof(typename C::Shared),
      .overlaps_previous = true,
  };
  JFA_RETURN_IF_ERROR(launch(grouped::group_starts_kernel, {.ctas = 1, .threads = kWarpThreads}, stream,
                             p.group_sizes, p.m, schedule, shape.ctas / kClusterCtas,
                             grouped::GroupStarts(p.group_starts, p.groups)));
  return launch(weight_only_kernel<C>, shape, stream, params, schedule, loads);
}

}  // namespace jfa::weight_only::sm90

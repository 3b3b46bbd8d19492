// The two kernels of a call, in order.
#pragma once

#include "grouped_gemm/group_starts.cuh"
#include "grouped_gemm/sm90/kernel.cuh"
#include "runtime/launch.h"

namespace jfa::grouped::sm90 {

// The tiles in flight then cover a patch of the output whose operands L2 can hold.
constexpr int kMaxRasterGroup = 12;

template <class C>
cudaError_t launch_grouped_gemm(const Params& params, cudaStream_t stream) {
  static_assert(sizeof(Shared<C>) <= kMaxSharedBytes);
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  Loads<C> loads;
  JFA_RETURN_IF_ERROR(loads.describe(params));
  Stores<C> stores;
  JFA_RETURN_IF_ERROR(stores.describe(params));
  const int clusters = multiprocessors / kClusterCtas;
  Schedule schedule{
      .groups = params.groups,
      .n_tiles = divide_up(params.n, kClusterCtas * Panels::cta_columns(params.activation)),
      .k = params.k,
      .max_rows = C::kMaxRows,
      .row_unit = C::kRowUnit,
      .max_raster_group = kMaxRasterGroup,
  };
  schedule.spread_over(clusters, C::kIsWgrad, params.m);

  JFA_RETURN_IF_ERROR(launch(group_starts_kernel, {.ctas = 1, .threads = kWarpThreads}, stream,
                             params.group_sizes, params.m, schedule, clusters,
                             GroupStarts(params.workspace, params.groups)));
  const LaunchShape shape{
      .ctas = clusters * kClusterCtas,
      .threads = kThreads,
      .shared_bytes = sizeof(Shared<C>),
      .overlaps_previous = true,
  };
  return launch(grouped_gemm_kernel<C>, shape, stream, params, schedule, loads, stores);
}

}  // namespace jfa::grouped::sm90

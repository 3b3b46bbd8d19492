// The two kernels of a call, in order.
#pragma once

#include "grouped_gemm/group_starts.cuh"
#include "grouped_gemm/sm80/kernel.cuh"
#include "runtime/launch.h"

namespace jfa::grouped::sm80 {

// The tiles in flight then cover about as many rows as columns.
constexpr int kMaxRasterGroup = 16;

template <class C>
cudaError_t launch_grouped_gemm(const Params& params, cudaStream_t stream) {
  static_assert(sizeof(typename C::Stages) <= kMaxSm80SharedBytes);
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  Schedule schedule{
      .groups = params.groups,
      .n_tiles = divide_up(params.n, Panels::cta_columns(params.activation)),
      .k = params.k,
      .max_rows = kMaxRows,
      .row_unit = kRowUnit,
      .max_raster_group = kMaxRasterGroup,
  };
  schedule.spread_over(multiprocessors, C::kIsWgrad, params.m);
  const int ctas = schedule.most_tiles(C::kIsWgrad, params.m);

  JFA_RETURN_IF_ERROR(launch(group_starts_kernel, {.ctas = 1, .threads = kWarpThreads}, stream,
                             params.group_sizes, params.m, schedule, ctas,
                             GroupStarts(params.workspace, params.groups)));
  const LaunchShape shape{.ctas = ctas, .threads = kThreads, .shared_bytes = sizeof(typename C::Stages)};
  return launch(grouped_gemm_kernel<C>, shape, stream, params, schedule);
}

}  // namespace jfa::grouped::sm80

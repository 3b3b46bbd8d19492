// The kernels of a call, in order.
#pragma once

#include "grouped_gemm/group_starts.cuh"
#include "scaled_gemm/sm90/kernel.cuh"

namespace jfa::scaled::sm90 {

template <class Entry>
cudaError_t launch_scaled_gemm(const Params& params, const Plan& plan, cudaStream_t stream) {
  using C = Config<Entry>;
  static_assert(sizeof(Shared<C>) <= kMaxSharedBytes);
  Maps<C> maps;
  JFA_RETURN_IF_ERROR(maps.describe(params));
  const int clusters = plan.multiprocessors / kClusterCtas;
  const auto schedule = make_schedule(params, plan.setting("max_rows"), plan.setting("raster_group"));

  JFA_RETURN_IF_ERROR(launch(grouped::group_starts_kernel, {.ctas = 1, .threads = kWarpThreads}, stream,
                             params.group_sizes, params.m, schedule, clusters,
                             grouped::GroupStarts(params.group_starts, params.groups)));
  const LaunchShape shape{
      .ctas = clusters * kClusterCtas,
      .threads = C::kThreads,
      .shared_bytes = sizeof(Shared<C>),
      .overlaps_previous = true,
  };
  return launch(scaled_gemm_kernel<C>, shape, stream, params, schedule, maps, plan.setting("claim_tiles"));
}

}  // namespace jfa::scaled::sm90

// The kernels of one forward call in FP8, in order.
#pragma once

#include "attention/forward/fp8/kernel.cuh"
#include "attention/schedule/list_blocks.cuh"
#include "attention/schedule/segment_ranges.cuh"

namespace jfa::attention::fp8 {

template <class Entry>
cudaError_t launch_forward(const Params& params, const Plan& plan, cudaStream_t stream) {
  using Config = ForwardConfig<Entry>;
  using Kernel = Forward<Entry>;
  const Problem& p = params.problem;
  typename Kernel::Arguments args{params,
                                  Config::make_schedule(p, plan),
                                  lay_out<Workspace>(params.workspace, p, Entry::kRow, plan.multiprocessors),
                                  {},
                                  {}};
  JFA_RETURN_IF_ERROR(
      make_bytes_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim, kWgmmaRows));
  JFA_RETURN_IF_ERROR(
      make_bytes_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Config::kBlockKeys));
  // Even tiles need no counter: each CTA strides through them.
  if (!p.has_uneven_tiles() || args.schedule.order.count() <= plan.multiprocessors)
    args.workspace.claimed_tiles = nullptr;

  JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, args.workspace, stream));
  JFA_RETURN_IF_ERROR(launch_list_blocks<Config>(args.params.problem, args.schedule, args.workspace,
                                                 plan.multiprocessors, true, stream));
  JFA_RETURN_IF_ERROR(launch_turn_values<Config::kBlockKeys, Config::kValueDim>(p, args.workspace, stream));
  return launch_attention<Kernel>(args, plan.multiprocessors, /*overlaps_previous=*/true, stream);
}

}  // namespace jfa::attention::fp8

// The kernels of one forward call on Hopper, in order.
#pragma once

#include "attention/forward/combine.cuh"
#include "attention/forward/sm90/kernel.cuh"
#include "attention/schedule/list_blocks.cuh"
#include "attention/schedule/segment_ranges.cuh"

namespace jfa::attention::sm90 {

template <class Entry>
cudaError_t launch_forward(const ForwardParams& params, const Plan& plan, cudaStream_t stream) {
  using Config = ForwardConfig<Entry>;
  using Kernel = Forward<Entry>;
  const Problem& p = params.problem;
  typename Kernel::Arguments args{
      params, Config::make_schedule(p, plan), Config::lay_out_workspace(params, plan), {}, {}, {}};
  const int packed_heads = Config::kDecode ? p.heads_per_kv : 1;
  JFA_RETURN_IF_ERROR(make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim,
                                    kWgmmaRows / packed_heads, packed_heads));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Config::kBlockKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Config::kBlockKeys));

  if constexpr (!Config::kDecode) {
    JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, args.workspace, stream));
  }
  JFA_RETURN_IF_ERROR(launch_list_blocks<Config>(args.params.problem, args.schedule, args.workspace,
                                                 plan.multiprocessors, true, stream));
  // Even tiles need no counter: each CTA strides through them.
  const bool claims_tiles = p.has_uneven_tiles() && args.schedule.order.count() > plan.multiprocessors;
  if (claims_tiles) {
    JFA_RETURN_IF_ERROR(launch_zero(args.workspace.claimed_tiles, 1, stream));
  } else {
    args.workspace.claimed_tiles = nullptr;
  }
  JFA_RETURN_IF_ERROR(launch_attention<Kernel>(args, plan.multiprocessors, claims_tiles, stream));

  if constexpr (Config::kDecode) {
    return launch_combine_splits<Config>(params, args.workspace, args.schedule.splits(), true, stream);
  }
  return cudaSuccess;
}

}  // namespace jfa::attention::sm90

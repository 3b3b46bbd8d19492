// The kernels of one forward call on the sm80 family, in order.
#pragma once

#include "attention/forward/combine.cuh"
#include "attention/forward/sm80/kernel.cuh"
#include "attention/schedule/list_blocks.cuh"
#include "attention/schedule/segment_ranges.cuh"
#include "attention/sm80/frame.cuh"

namespace jfa::attention::sm80 {

template <class Entry>
cudaError_t launch_forward(const ForwardParams& params, const Plan& plan, cudaStream_t stream) {
  using Config = ForwardConfig<Entry>;
  using Kernel = Forward<Entry>;
  const Problem& p = params.problem;
  typename Kernel::Arguments args{params, Config::make_schedule(p, plan),
                                  Config::lay_out_workspace(params, plan)};

  if constexpr (!Config::kDecode) {
    JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, args.workspace, stream));
  }
  JFA_RETURN_IF_ERROR(launch_list_blocks<Config>(args.params.problem, args.schedule, args.workspace,
                                                 plan.multiprocessors * Kernel::kCtasPerMultiprocessor, false,
                                                 stream));
  JFA_RETURN_IF_ERROR(launch_attention<Kernel>(args, stream));

  if constexpr (Config::kDecode) {
    return launch_combine_splits<Config>(params, args.workspace, args.schedule.splits(), false, stream);
  }
  return cudaSuccess;
}

}  // namespace jfa::attention::sm80

// The kernels of one forward call on the sm80 family, in order.
#pragma once

#include "attention/decode/combine.cuh"
#include "attention/forward/sm80/kernel.cuh"
#include "attention/schedule/segment_ranges.cuh"
#include "attention/sm80/frame.cuh"

namespace jfa::attention::sm80 {

template <class Entry>
cudaError_t launch_forward(const ForwardParams& params, const Plan& plan, cudaStream_t stream) {
  using Config = ForwardConfig<Entry>;
  using Kernel = Forward<Entry>;
  const Problem& p = params.problem;
  const typename Kernel::Arguments args{params, Config::make_schedule(p, plan),
                                        Config::lay_out_workspace(params, plan)};

  if constexpr (Config::kDecode) {
    JFA_RETURN_IF_ERROR(launch_attention<Kernel>(args, stream));
    return launch_combine_splits<Config>(params, args.workspace, args.schedule.splits(), false, stream);
  } else {
    JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, args.workspace.segment_ranges, stream));
    return launch_attention<Kernel>(args, stream);
  }
}

}  // namespace jfa::attention::sm80

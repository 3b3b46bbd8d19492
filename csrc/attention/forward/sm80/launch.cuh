#pragma once

#include "attention/decode/combine.cuh"
#include "attention/forward/sm80/kernel.cuh"
#include "attention/schedule/segment_ranges.cuh"
#include "attention/sm80/config.cuh"
#include "attention/sm80/frame.cuh"

namespace jfa::attention::sm80 {

template <class Config>
cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  using Kernel = Forward<Config>;
  const Problem& p = params.problem;
  int resident;
  JFA_RETURN_IF_ERROR(count_resident_ctas<Kernel>(resident));
  const typename Kernel::Arguments args{
      params,
      {p, Kernel::kQueries, Config::kBlockKeys, resident},
      lay_out_workspace<ForwardWorkspace>(params.workspace, p, Config::kDim)};

  if constexpr (Config::kDecode) {
    JFA_RETURN_IF_ERROR(launch_attention<Kernel>(args, stream));
    return launch_combine_splits<Config>(params, args.workspace, args.schedule.splits(), false, stream);
  } else {
    JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, args.workspace.segment_ranges, stream));
    return launch_attention<Kernel>(args, stream);
  }
}

}  // namespace jfa::attention::sm80

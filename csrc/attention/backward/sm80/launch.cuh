#pragma once

#include "attention/backward/prepare.cuh"
#include "attention/backward/sm80/kernel.cuh"
#include "attention/sm80/config.cuh"
#include "attention/sm80/frame.cuh"

namespace jfa::attention::sm80 {

// `Config` makes d_query and d_key. If it does not make d_value too, a pass before it does.
template <class Config>
cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  using Kernel = Backward<Config>;
  const Problem& p = params.problem;
  int resident;
  JFA_RETURN_IF_ERROR(count_resident_ctas<Kernel>(resident));
  const BackwardSchedule schedule(p, Kernel::kKeys, Config::kBlockQueries, resident, params.reproducible);
  const auto workspace = lay_out_workspace<BackwardWorkspace>(params.workspace, p, Config::kDim);

  JFA_RETURN_IF_ERROR(launch_before_backward<Config>(params, schedule, DqUpkeep{}, workspace, stream));
  if constexpr (!Config::kMakesDv) {
    JFA_RETURN_IF_ERROR(launch_attention<Backward<DvConfig<Config>>>({params, schedule, workspace}, stream));
  }
  JFA_RETURN_IF_ERROR(launch_attention<Kernel>({params, schedule, workspace}, stream));
  return launch_after_backward<Config, PieceOrder::kByValue>(params, schedule, DqUpkeep{}, workspace, false,
                                                             stream);
}

}  // namespace jfa::attention::sm80

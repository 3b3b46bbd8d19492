#pragma once

#include "attention/backward_helpers.cuh"
#include "attention/sm80/backward.cuh"
#include "attention/sm80/config.cuh"
#include "attention/sm80/pass.cuh"

namespace jfa::attention::sm80 {

// `Config` makes d_query and d_key. If it does not make d_value too, a pass before it does.
template <class Config>
cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  using Pass = Backward<Config>;
  const Problem& p = params.problem;
  int resident;
  JFA_RETURN_IF_ERROR(count_resident_blocks<Pass>(resident));
  const BackwardSchedule schedule(p, Pass::kKeys, Config::kBlockQueries, resident, params.reproducible);
  const auto scratch = lay_out_scratch<BackwardScratch>(params.scratch, p, Config::kDim);

  JFA_RETURN_IF_ERROR(launch_before_backward<Config>(params, schedule, SumUpkeep{}, scratch, stream));
  if constexpr (!Config::kValuePass) {
    JFA_RETURN_IF_ERROR(launch_pass<Backward<ValuePassConfig<Config>>>({params, schedule, scratch}, stream));
  }
  JFA_RETURN_IF_ERROR(launch_pass<Pass>({params, schedule, scratch}, stream));
  return launch_after_backward<Config, PieceOrder::kByValue>(params, schedule, SumUpkeep{}, scratch, false,
                                                             stream);
}

}  // namespace jfa::attention::sm80

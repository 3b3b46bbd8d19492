#pragma once

#include "attention/backward/prepare.cuh"
#include "attention/backward/sm90/dq_kernel.cuh"
#include "attention/backward/sm90/fused_kernel.cuh"
#include "attention/sm90/config.cuh"

namespace jfa::attention::sm90 {

template <class Config>
cudaError_t launch_backward_pass(const BackwardParams& params, BackwardSchedule schedule,
                                 const DqUpkeep& upkeep, const BackwardWorkspace& workspace,
                                 int multiprocessors, cudaStream_t stream) {
  using Kernel = Backward<Config>;
  const Problem& p = params.problem;
  schedule.block_columns = Config::kBlockQueries;
  typename Kernel::Arguments args{params, schedule, upkeep, workspace, {}, {}, {}, {}};
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim, Config::kBlockQueries));
  JFA_RETURN_IF_ERROR(make_rows_map(args.d_out, params.d_out, p.batch, p.queries, p.heads(), p.value_dim,
                                    Config::kBlockQueries));
  JFA_RETURN_IF_ERROR(make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Kernel::kKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Kernel::kKeys));
  return launch_attention<Kernel>(args, multiprocessors, true, stream);
}

template <class Config>
cudaError_t launch_dq(const BackwardParams& params, const BackwardWorkspace& workspace, int64_t zeroed_words,
                      int multiprocessors, cudaStream_t stream) {
  using Kernel = DqKernel<DqConfig<Config>>;
  const Problem& p = params.problem;
  typename Kernel::Arguments args{
      params, {p, Kernel::kConsumers * kWgmmaRows, Kernel::kKeys, multiprocessors}, workspace, {}, {}, {}, {},
      {}};
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim, kWgmmaRows));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.out, params.out, p.batch, p.queries, p.heads(), p.value_dim, kWgmmaRows));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.d_out, params.d_out, p.batch, p.queries, p.heads(), p.value_dim, kWgmmaRows));
  JFA_RETURN_IF_ERROR(make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Kernel::kKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Kernel::kKeys));
  JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, workspace.segment_ranges, stream));
  JFA_RETURN_IF_ERROR(launch_zero(workspace.claimed_tiles, zeroed_words, stream));
  return launch_attention<Kernel>(args, multiprocessors, true, stream);
}

// Makes d_value in a pass of its own if `Config` does not.
template <class Config>
cudaError_t launch_key_passes(const BackwardParams& params, const BackwardSchedule& schedule,
                              const DqUpkeep& upkeep, const BackwardWorkspace& workspace, int multiprocessors,
                              cudaStream_t stream) {
  if constexpr (!Config::kMakesDv) {
    JFA_RETURN_IF_ERROR(
        launch_backward_pass<DvConfig<Config>>(params, schedule, upkeep, workspace, multiprocessors, stream));
  }
  return launch_backward_pass<Config>(params, schedule, upkeep, workspace, multiprocessors, stream);
}

template <class Config>
bool suits_two_kernels(const BackwardParams& params) {
  // It is also reproducible as it stands, which beats ordering the sums but for the narrowest heads.
  return params.problem.typical_keys() <= Config::kMaxTwoKernelKeys ||
         (params.reproducible && Config::kDim > 64);
}

template <class Config>
cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  const Problem& p = params.problem;
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  const bool split = Config::kHasTwoKernelForm && suits_two_kernels<Config>(params);
  const BackwardSchedule schedule(p, Backward<Config>::kKeys, Config::kBlockQueries, multiprocessors,
                                  params.reproducible, /*makes_query=*/!split);
  const auto workspace = lay_out_workspace<BackwardWorkspace>(params.workspace, p, Config::kDim);

  if constexpr (Config::kHasTwoKernelForm) {
    if (split) {
      JFA_RETURN_IF_ERROR(launch_dq<Config>(params, workspace, count_zeroed_words(schedule, workspace),
                                            multiprocessors, stream));
      JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, schedule, workspace.segment_ranges, stream));
      JFA_RETURN_IF_ERROR(
          launch_key_passes<DkvConfig<Config>>(params, schedule, {}, workspace, multiprocessors, stream));
      return launch_convert_dkv<Config>(params, schedule, workspace, true, stream);
    }
  }
  const auto upkeep = Config::kKeepsDq ? DqUpkeep::within_pass(schedule.order, multiprocessors) : DqUpkeep{};
  JFA_RETURN_IF_ERROR(launch_before_backward<Config>(params, schedule, upkeep, workspace, stream));
  JFA_RETURN_IF_ERROR(
      launch_key_passes<Config>(params, schedule, upkeep, workspace, multiprocessors, stream));
  return launch_after_backward<Config, PieceOrder::kByThread>(params, schedule, upkeep, workspace, true,
                                                              stream);
}

}  // namespace jfa::attention::sm90

#pragma once

#include "attention/backward_helpers.cuh"
#include "attention/sm90/backward.cuh"
#include "attention/sm90/config.cuh"
#include "attention/sm90/query_pass.cuh"

namespace jfa::attention::sm90 {

template <class Config>
cudaError_t launch_backward_pass(const BackwardParams& params, BackwardSchedule schedule,
                                 const SumUpkeep& upkeep, const BackwardScratch& scratch, int multiprocessors,
                                 cudaStream_t stream) {
  using Pass = Backward<Config>;
  const Problem& p = params.problem;
  schedule.block_columns = Config::kBlockQueries;
  typename Pass::Arguments args{params, schedule, upkeep, scratch, {}, {}, {}, {}};
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim, Config::kBlockQueries));
  JFA_RETURN_IF_ERROR(make_rows_map(args.d_out, params.d_out, p.batch, p.queries, p.heads(), p.value_dim,
                                    Config::kBlockQueries));
  JFA_RETURN_IF_ERROR(make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Pass::kKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Pass::kKeys));
  return launch_pass<Pass>(args, multiprocessors, true, stream);
}

template <class Config>
cudaError_t launch_query_pass(const BackwardParams& params, const BackwardScratch& scratch,
                              int64_t cleared_words, int multiprocessors, cudaStream_t stream) {
  using Pass = QueryPass<QueryPassConfig<Config>>;
  const Problem& p = params.problem;
  typename Pass::Arguments args{
      params, {p, Pass::kGroups * kGroupRows, Pass::kKeys, multiprocessors}, scratch, {}, {}, {}, {}, {}};
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim, kGroupRows));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.out, params.out, p.batch, p.queries, p.heads(), p.value_dim, kGroupRows));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.d_out, params.d_out, p.batch, p.queries, p.heads(), p.value_dim, kGroupRows));
  JFA_RETURN_IF_ERROR(make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Pass::kKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Pass::kKeys));
  JFA_RETURN_IF_ERROR(launch_find_reaches(p, args.schedule, scratch.reaches, stream));
  JFA_RETURN_IF_ERROR(launch_clear(scratch.claimed_tiles, cleared_words, stream));
  return launch_pass<Pass>(args, multiprocessors, true, stream);
}

// Makes d_value in a pass of its own if `Config` does not.
template <class Config>
cudaError_t launch_key_passes(const BackwardParams& params, const BackwardSchedule& schedule,
                              const SumUpkeep& upkeep, const BackwardScratch& scratch, int multiprocessors,
                              cudaStream_t stream) {
  if constexpr (!Config::kValuePass) {
    JFA_RETURN_IF_ERROR(launch_backward_pass<ValuePassConfig<Config>>(params, schedule, upkeep, scratch,
                                                                      multiprocessors, stream));
  }
  return launch_backward_pass<Config>(params, schedule, upkeep, scratch, multiprocessors, stream);
}

template <class Config>
bool suits_split_form(const BackwardParams& params) {
  // It is also reproducible as it stands, which beats ordering the sums but for the narrowest heads.
  return params.problem.typical_keys() <= Config::kMaxSplitKeys || (params.reproducible && Config::kDim > 64);
}

template <class Config>
cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  const Problem& p = params.problem;
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  const bool split = Config::kHasSplitForm && suits_split_form<Config>(params);
  const BackwardSchedule schedule(p, Backward<Config>::kKeys, Config::kBlockQueries, multiprocessors,
                                  params.reproducible, /*makes_query=*/!split);
  const auto scratch = lay_out_scratch<BackwardScratch>(params.scratch, p, Config::kDim);

  if constexpr (Config::kHasSplitForm) {
    if (split) {
      JFA_RETURN_IF_ERROR(launch_query_pass<Config>(params, scratch, count_cleared_words(schedule, scratch),
                                                    multiprocessors, stream));
      JFA_RETURN_IF_ERROR(launch_find_reaches(p, schedule, scratch.reaches, stream));
      JFA_RETURN_IF_ERROR(
          launch_key_passes<KeyPassConfig<Config>>(params, schedule, {}, scratch, multiprocessors, stream));
      return launch_finish_key_gradients<Config>(params, schedule, scratch, true, stream);
    }
  }
  const auto upkeep =
      Config::kKeepsSums ? SumUpkeep::within_pass(schedule.order, multiprocessors) : SumUpkeep{};
  JFA_RETURN_IF_ERROR(launch_before_backward<Config>(params, schedule, upkeep, scratch, stream));
  JFA_RETURN_IF_ERROR(launch_key_passes<Config>(params, schedule, upkeep, scratch, multiprocessors, stream));
  return launch_after_backward<Config, PieceOrder::kByThread>(params, schedule, upkeep, scratch, true,
                                                              stream);
}

}  // namespace jfa::attention::sm90

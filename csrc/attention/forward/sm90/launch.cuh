#pragma once

#include "attention/decode/combine.cuh"
#include "attention/forward/sm90/kernel.cuh"
#include "attention/schedule/segment_ranges.cuh"
#include "attention/sm90/config.cuh"

namespace jfa::attention::sm90 {

// Whether tiles of 192 rows beat those of 128: if they run long, and fill the SMs almost as well.
inline bool suits_tall_tiles(const Problem& p, int multiprocessors) {
  auto rows_per_multiprocessor = [&](int rows) {
    return divide_up(int64_t{p.batch} * p.heads() * divide_up(p.queries, rows), multiprocessors) * rows;
  };
  return p.typical_keys() >= 1024 && !p.query_segments &&
         rows_per_multiprocessor(192) <= 1.05 * rows_per_multiprocessor(128);
}

template <class Config>
cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  using Kernel = Forward<Config>;
  const Problem& p = params.problem;
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  if constexpr (Config::kHasTallForm) {
    if (suits_tall_tiles(p, multiprocessors))
      return launch_forward<TallForwardConfig<Config>>(params, stream);
  }

  typename Kernel::Arguments args{params,
                                  {p, Config::kConsumers * kWgmmaRows, Config::kBlockKeys, multiprocessors},
                                  lay_out_workspace<ForwardWorkspace>(params.workspace, p, Config::kDim),
                                  {},
                                  {},
                                  {}};
  const int packed_heads = Config::kDecode ? p.heads_per_kv : 1;
  JFA_RETURN_IF_ERROR(make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim,
                                    kWgmmaRows / packed_heads, packed_heads));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Config::kBlockKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Config::kBlockKeys));

  if constexpr (!Config::kDecode) {
    JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, args.schedule, args.workspace.segment_ranges, stream));
  }
  const bool claims_tiles = p.has_uneven_tiles() && args.schedule.order.count() > multiprocessors;
  if (claims_tiles) {
    JFA_RETURN_IF_ERROR(launch_zero(args.workspace.claimed_tiles, 4, stream));
  } else {
    args.workspace.claimed_tiles = nullptr;
  }
  JFA_RETURN_IF_ERROR(launch_attention<Kernel>(args, multiprocessors, claims_tiles, stream));

  if constexpr (Config::kDecode) {
    return launch_combine_splits<Config>(params, args.workspace, args.schedule.splits(), true, stream);
  }
  return cudaSuccess;
}

}  // namespace jfa::attention::sm90

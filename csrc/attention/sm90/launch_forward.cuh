#pragma once

#include "attention/merge_splits.cuh"
#include "attention/reach.cuh"
#include "attention/sm90/config.cuh"
#include "attention/sm90/forward.cuh"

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
  using Pass = Forward<Config>;
  const Problem& p = params.problem;
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  if constexpr (Config::kHasTallForm) {
    if (suits_tall_tiles(p, multiprocessors))
      return launch_forward<TallForwardConfig<Config>>(params, stream);
  }

  typename Pass::Arguments args{params,
                                {p, Config::kGroups * kGroupRows, Config::kBlockKeys, multiprocessors},
                                lay_out_scratch<ForwardScratch>(params.scratch, p, Config::kDim),
                                {},
                                {},
                                {}};
  const int packed_heads = Config::kDecode ? p.group : 1;
  JFA_RETURN_IF_ERROR(make_rows_map(args.query, p.query, p.batch, p.queries, p.heads(), p.key_dim,
                                    kGroupRows / packed_heads, packed_heads));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.key, p.key, p.batch, p.keys, p.kv_heads, p.key_dim, Config::kBlockKeys));
  JFA_RETURN_IF_ERROR(
      make_rows_map(args.value, p.value, p.batch, p.keys, p.kv_heads, p.value_dim, Config::kBlockKeys));

  if constexpr (!Config::kDecode) {
    JFA_RETURN_IF_ERROR(launch_find_reaches(p, args.schedule, args.scratch.reaches, stream));
  }
  const bool claims_tiles = p.has_uneven_tiles() && args.schedule.order.count() > multiprocessors;
  if (claims_tiles) {
    JFA_RETURN_IF_ERROR(launch_clear(args.scratch.claimed_tiles, 4, stream));
  } else {
    args.scratch.claimed_tiles = nullptr;
  }
  JFA_RETURN_IF_ERROR(launch_pass<Pass>(args, multiprocessors, claims_tiles, stream));

  if constexpr (Config::kDecode) {
    return launch_merge_splits<Config>(params, args.scratch, args.schedule.splits(), true, stream);
  }
  return cudaSuccess;
}

}  // namespace jfa::attention::sm90

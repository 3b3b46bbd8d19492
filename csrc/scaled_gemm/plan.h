// The planners of the block-scaled GEMM and its casts. A plan of the GEMM has the grouped GEMM's settings
// `max_rows` and `raster_group`, and `claim_tiles`, how many tiles a cluster claims at once. No row or
// setting changes the order of a sum.
#pragma once

#include <algorithm>
#include <vector>

#include "grouped_gemm/plan.h"
#include "scaled_gemm/rows.h"

namespace jfa::scaled {

inline void require_hopper(Gpu gpu) {
  if (families(gpu.capability).front() != Family::kSm90) {
    throw Unsupported("only Hopper has kernels that multiply two 8-bit operands",
                      "Run it on an H100 or H200");
  }
}

inline int64_t count_workspace_bytes(int groups) {
  return grouped::GroupStarts::size(groups) * sizeof(int32_t);
}

inline bool serves(const Row& row, const Params& p) {
  if (p.casts_out || row.features == Features::kSwigluCast)
    return p.casts_out && row.features == Features::kSwigluCast;
  if (row.features == Features::kGeneral) return true;
  if (row.features == Features::kSwiglu) return !p.is_general && p.activation == Activation::kSwiglu;
  return !p.is_general && p.activation == Activation::kNone;
}

// Of a tile. For wgrad it is the mean.
inline int count_steps(const Params& p) {
  return p.is_wgrad ? larger(p.m / p.groups, 1) : divide_up(p.k, kBlock);
}

// If L2 easily holds a group's weights, the tiles go along the rows. Otherwise the weights stream past a
// raster group's share of lhs, which may be as large as L2 keeps.
inline int choose_raster_group(const Params& p, const Row& row) {
  constexpr int64_t kSmallBytes = 6 << 20, kCachedBytes = 18 << 20;
  const int64_t depth = count_steps(p) * int64_t{kBlock};
  if (!p.is_wgrad && depth * p.n * count_parts(p.activation) <= kSmallBytes) return 1;
  return clamped<int64_t>(kCachedBytes / (row.tile_rows * depth), 12, 32);
}

// Enough to hide the next claim, but few enough that the clusters finish together.
inline int choose_claim_tiles(const Params& p, int64_t tiles_per_cluster) {
  constexpr int kStepsToClaim = 12, kLeastClaims = 4;
  const int64_t wanted =
      smaller<int64_t>(divide_up(kStepsToClaim, count_steps(p)), tiles_per_cluster / kLeastClaims);
  return clamped<int64_t>(wanted, 1, kMostClaimTiles);
}

// The rule's plan, then those that differ from it in one setting. The rows are listed with the fewest
// features first.
inline std::vector<Plan> plan_gemm(const Params& p, DType dtype, Gpu gpu) {
  require_hopper(gpu);
  const auto& row = *std::ranges::find_if(
      table<Row>(), [&](const Row& row) { return row.dtype == dtype && serves(row, p); });
  const int clusters = gpu.multiprocessors / kClusterCtas;
  grouped::Schedule rule = make_schedule(p, row.tile_rows, choose_raster_group(p, row));
  rule.spread_over(clusters, p.is_wgrad, p.m);
  const int rule_claim = choose_claim_tiles(p, rule.most_tiles(p.is_wgrad, p.m) / clusters);

  std::vector<Plan> plans;
  auto add_plan = [&](int raster_group, int claim_tiles) {
    plans.push_back(
        {row.name,
         {{"max_rows", rule.max_rows}, {"raster_group", raster_group}, {"claim_tiles", claim_tiles}},
         gpu.multiprocessors,
         count_workspace_bytes(p.groups)});
  };
  const int most_row_tiles = rule.n_tiles > 1 ? rule.count_row_tiles(p.is_wgrad ? p.k : p.m) : 1;
  for (int size : grouped::distinct_values(rule.max_raster_group, {1, 12, 32}, most_row_tiles))
    add_plan(size, rule_claim);
  for (int tiles : {1, 2, kMostClaimTiles}) {
    if (tiles != rule_claim) add_plan(rule.max_raster_group, tiles);
  }
  return plans;
}

// The CTAs finish a slab of columns before they start the next. A gather reads each row of its source several
// times, so there a slab is as narrow as L2 can hold.
inline int choose_slab_blocks(const CastParams& p, bool gathers) {
  constexpr int64_t kCachedBytes = 8 << 20;
  const int all = divide_up(p.width, kBlock);
  if (!gathers) return all;
  const int most = clamped<int64_t>(kCachedBytes / (p.gather.source_rows * int64_t{2 * kBlock}), 1, all);
  return divide_up(all, divide_up(all, most));
}

inline std::vector<Plan> plan_cast(const CastParams& p, DType dtype, bool gathers, Gpu gpu) {
  require_hopper(gpu);
  const auto row = std::ranges::find_if(table<CastRow>(), [&](const CastRow& row) {
    return row.dtype == dtype && (row.source == Source::kActivationGradient) == p.has_gradient;
  });
  return {{row->name,
           {{"slab_blocks", choose_slab_blocks(p, gathers)}},
           gpu.multiprocessors,
           count_workspace_bytes(p.groups)}};
}

}  // namespace jfa::scaled

// The planners of the block-scaled GEMM and its casts. A plan of the GEMM has the grouped GEMM's settings
// `max_rows` and `raster_group`. No row or setting changes the order of a sum.
#pragma once

#include <algorithm>
#include <vector>

#include "grouped_gemm/plan.h"
#include "scaled_gemm/rows.h"

namespace jfa::scaled {

inline void require_hopper(Gpu gpu) {
  if (families(gpu.capability).front() != Family::kSm90) {
    throw Unsupported("only Hopper has kernels that multiply two 8-bit operands", "Run it on an H100 or H200");
  }
}

inline int64_t count_workspace_bytes(int groups) {
  return grouped::GroupStarts::size(groups) * sizeof(int32_t);
}

inline bool serves(const Row& row, const Params& p) {
  if (p.casts_out || row.features == Features::kSwigluCast) return p.casts_out && row.features == Features::kSwigluCast;
  if (row.features == Features::kGeneral) return true;
  if (row.features == Features::kSwiglu) return !p.is_general && p.activation == Activation::kSwiglu;
  return !p.is_general && p.activation == Activation::kNone;
}

// The weights stream past a raster group's share of lhs, which may therefore be as large as L2 keeps.
inline int choose_raster_group(const Params& p, const Row& row) {
  constexpr int64_t kCachedBytes = 18 << 20;
  const int64_t depth = p.is_wgrad ? larger(p.m / p.groups, 1) * int64_t{kBlock} : p.k;
  return clamped<int64_t>(kCachedBytes / (row.tile_rows * depth), 12, 32);
}

// The rows are listed with the fewest features first.
inline std::vector<Plan> plan_gemm(const Params& p, DType dtype, Gpu gpu) {
  require_hopper(gpu);
  const auto& row = *std::ranges::find_if(table<Row>(), [&](const Row& row) { return row.dtype == dtype && serves(row, p); });
  grouped::Schedule rule = make_schedule(p, row.tile_rows, choose_raster_group(p, row));
  rule.spread_over(gpu.multiprocessors / kClusterCtas, p.is_wgrad, p.m);
  const int most_row_tiles = rule.n_tiles > 1 ? rule.count_row_tiles(p.is_wgrad ? p.k : p.m) : 1;
  std::vector<Plan> plans;
  for (int raster_group : grouped::distinct_values(rule.max_raster_group, {1, 4, 12, 32}, most_row_tiles)) {
    plans.push_back({row.name,
                     {{"max_rows", rule.max_rows}, {"raster_group", raster_group}},
                     gpu.multiprocessors,
                     count_workspace_bytes(p.groups)});
  }
  return plans;
}

// The CTAs finish a slab of columns before they start the next. A gather reads each row of its source several
// times, so there a slab is as narrow as L2 can hold.
inline int choose_slab_blocks(const CastParams& p, bool gathers) {
  const int64_t kCachedBytes = (p.experiment & 256 ? 4 : p.experiment & 512 ? 8 : 16) << 20;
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

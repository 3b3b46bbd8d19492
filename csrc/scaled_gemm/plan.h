// The planners of the block-scaled GEMM and its casts. A plan of the GEMM has the grouped GEMM's settings
// `max_rows` and `raster_group`. No row or setting changes the order of a sum.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/registry.h"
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

inline std::vector<Plan> plan_gemm(const Params& p, Gpu gpu) {
  require_hopper(gpu);
  std::vector<Plan> plans;
  for (const auto& row : table<Row>()) {
    for (int raster_group : {8, 4, 16}) {
      grouped::Schedule schedule = make_schedule(p, row, row.tile_rows, raster_group);
      schedule.spread_over(gpu.multiprocessors / kClusterCtas, p.is_wgrad, p.m);
      plans.push_back({row.name,
                       {{"max_rows", schedule.max_rows}, {"raster_group", raster_group}},
                       gpu.multiprocessors,
                       count_workspace_bytes(p.groups)});
    }
  }
  return plans;
}

// The CTAs finish a slab of columns before they start the next. A gather reads each row of its source several
// times, so there a slab is as narrow as L2 can hold.
inline int choose_slab_blocks(const CastParams& p, bool gathers) {
  constexpr int64_t kCachedBytes = 16 << 20;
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

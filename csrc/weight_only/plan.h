// The weight-only product's planner. A plan has no settings, and all give the same bits.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/registry.h"
#include "weight_only/rows.h"

namespace jfa::weight_only {

inline std::vector<Plan> plan_product(const grouped::Params& p, DType dtype, Gpu gpu) {
  // Each tile widens its weights anew, so the best is the shortest that holds most groups whole.
  const int64_t usual_rows = smaller<int64_t>(2 * int64_t{p.m} / p.groups, p.m);
  std::vector<Kernel<Row>> rows = table<Row>();
  std::ranges::stable_sort(rows, {}, [&](const Row& row) {
    return std::pair(larger<int64_t>(usual_rows - row.tile_rows, 0), row.tile_rows);
  });
  std::vector<Plan> plans;
  const int64_t bytes = grouped::GroupStarts::size(p.groups) * sizeof(int32_t);
  for (Family family : families(gpu.capability)) {
    for (const auto& row : rows) {
      if (row.family == family && row.dtype == dtype)
        plans.push_back({row.name, {}, gpu.multiprocessors, bytes});
    }
  }
  if (plans.empty())
    throw Unsupported("the kernel for 8-bit weights needs WGMMA",
                      "Run it on a Hopper GPU, or dequantize first");
  return plans;
}

}  // namespace jfa::weight_only

// The weight-only product's planner. One row serves a call, and it has no settings.
#pragma once

#include <vector>

#include "runtime/registry.h"
#include "weight_only/rows.h"

namespace jfa::weight_only {

inline std::vector<Plan> plan_product(const grouped::Params& p, DType dtype, Gpu gpu) {
  std::vector<Plan> plans;
  const int64_t bytes = grouped::GroupStarts::size(p.groups) * sizeof(int32_t);
  for (Family family : families(gpu.capability)) {
    for (const auto& row : table<Row>()) {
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

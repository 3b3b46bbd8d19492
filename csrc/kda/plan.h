// KDA's planner. One row of a family serves a call, and it has no settings.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "kda/workspace.h"
#include "runtime/registry.h"

namespace jfa::kda {

template <Pass Which>
void check_head_dim(int64_t dim) {
  const auto& rows = table<Row<Which>>();
  const std::string text = "the head dimension is " + std::to_string(dim);
  if (const int most = std::ranges::max(rows, {}, &Row<Which>::key_dim).key_dim; dim > most) {
    throw Unsupported(text, "The kernels take at most " + std::to_string(most));
  }
  if (std::ranges::count(rows, dim, &Row<Which>::key_dim) == 0)
    fail(text + "; expected it padded to a row's key_dim");
}

template <Pass Which>
std::vector<Plan> plan_pass(const Params& p, DType dtype, int dim, Gpu gpu) {
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    for (const auto& row : table<Row<Which>>()) {
      if (row.family != family || row.dtype != dtype || row.key_dim != dim) continue;
      plans.push_back({row.name, {}, gpu.multiprocessors, count_bytes<Workspace>(p, dim, Which)});
    }
  }
  return plans;
}

}  // namespace jfa::kda

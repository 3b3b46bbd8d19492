// Paged attention's planner.
#pragma once

#include <vector>

#include "paged/params.h"
#include "paged/rows.h"
#include "runtime/registry.h"

namespace jfa::paged {

inline std::vector<Plan> plan_paged(const Params& p, Gpu gpu) {
  std::vector<Plan> plans;
  if (plans.empty()) throw Unsupported("no kernel takes these heads and pages", "See docs/serving.md");
  return plans;
}

inline void launch_paged(const Params& p, const Plan& plan, Stream stream) { launch_plan(p, plan, stream); }

}  // namespace jfa::paged

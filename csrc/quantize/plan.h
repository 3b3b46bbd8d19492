// The planner of `quantize`. The block's size decides the kind of kernel, and no setting changes a result:
//
//   team   how many threads hold a block
//   lag    by how many chunks a CTA's rounding is behind its search for the maximum
#pragma once

#include <bit>
#include <vector>

#include "quantize/params.h"
#include "quantize/rows.h"
#include "runtime/registry.h"

namespace jfa::quantize {

inline std::vector<Plan> plan_quantize(const Params& p, DType dtype, Kind kind, Gpu gpu) {
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    for (const auto& row : table<Row>()) {
      if (row.family != family || row.dtype != dtype || row.kind != kind) continue;
      if (kind == Kind::kTransposing) plans.push_back({row.name, {}, gpu.multiprocessors, 0});
      if (kind == Kind::kHeld) {
        const int team = std::bit_ceil<unsigned>(divide_up(p.block_runs(), row.thread_runs));
        if (team <= kThreads) plans.push_back({row.name, {{"team", team}}, gpu.multiprocessors, 0});
        if (team < kThreads) plans.push_back({row.name, {{"team", 2 * team}}, gpu.multiprocessors, 0});
      }
      if (kind == Kind::kChunked) {
        // With no lag a block's CTAs wait for each other, so they must all fit beside those of any
        // other such kernels. An SM has room for at least two.
        const int64_t bytes = p.blocks() * sizeof(Tally);
        if (4 * p.block_chunks() <= gpu.multiprocessors)
          plans.push_back({row.name, {{"lag", 0}}, gpu.multiprocessors, bytes});
        plans.push_back({row.name, {{"lag", p.block_chunks()}}, gpu.multiprocessors, bytes});
      }
    }
  }
  return plans;
}

}  // namespace jfa::quantize

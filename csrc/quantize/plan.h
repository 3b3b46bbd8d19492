// The planner of `quantize`. The block's size decides the kind of kernel, and no setting changes a result:
//
//   team   how many threads hold a block
//   lag    how many chunks a CTA's second read is behind its first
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
        // Beyond one block's chunks, a longer lag means less waiting and more for L2 to hold.
        for (int slack : {gpu.multiprocessors, 0, 3 * gpu.multiprocessors}) {
          const int64_t bytes = p.blocks() * sizeof(Tally);
          plans.push_back({row.name, {{"lag", p.block_chunks() + slack}}, gpu.multiprocessors, bytes});
        }
      }
    }
  }
  return plans;
}

}  // namespace jfa::quantize

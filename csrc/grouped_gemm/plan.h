// The grouped GEMM's planner. One row of each family serves a call, and its plans differ in two settings:
//
//   max_rows       the cap on a tile's height
//   raster_group   how many row tiles cross the N tiles together
//
// Neither changes the order of any sum. Only the device knows the group sizes, so the rule goes by M and G.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "grouped_gemm/rows.h"
#include "grouped_gemm/workspace.h"
#include "runtime/registry.h"

namespace jfa::grouped {

// A family's row that serves the call with the fewest features to spare.
inline std::optional<Kernel<Row>> tightest_row(const Params& p, DType dtype, Pass pass, Family family) {
  const Features needed = p.c.data || p.out.is_float32 ? Features::kGeneral : Features::kPlain;
  std::optional<Kernel<Row>> best;
  for (const auto& row : table<Row>()) {
    const bool serves =
        row.family == family && row.dtype == dtype && row.pass == pass && row.features >= needed;
    if (serves && (!best || row.features < best->features)) best = row;
  }
  return best;
}

// `first`, then those of `others` that act differently, given that all values from `limit` up act alike.
inline std::vector<int> distinct_values(int first, const std::vector<int>& others, int limit) {
  std::vector<int> values{first};
  for (int other : others) {
    auto acts_alike = [&](int value) { return smaller(value, limit) == smaller(other, limit); };
    if (std::ranges::none_of(values, acts_alike)) values.push_back(other);
  }
  return values;
}

// The rule's schedule, then those that differ from it in one setting.
inline std::vector<Schedule> rank_schedules(const Params& p, const Row& row, Gpu gpu) {
  const bool is_wgrad = row.pass == Pass::kWgrad;
  Schedule rule = make_schedule(p, row, row.tile_rows, row.raster_group);
  rule.spread_over(gpu.multiprocessors / row.cluster_ctas, is_wgrad, p.m);
  const int most_rows = is_wgrad ? p.k : p.m;  // Of one group's output.

  // Shorter tiles load rhs more often, but leave fewer SMs idle in the last wave.
  std::vector<int> heights{row.tile_rows, 128, 96, Schedule::kMinUsefulRows};
  std::erase_if(heights, [&](int rows) { return rows > row.tile_rows || rows % row.row_unit != 0; });
  std::vector<Schedule> schedules;
  for (int rows : distinct_values(rule.max_rows, heights, most_rows)) {
    schedules.push_back(make_schedule(p, row, rows, rule.max_raster_group));
  }

  // Small raster groups reuse lhs in L2, and large ones rhs. With one N tile, the order is always the same.
  const int most_row_tiles = rule.n_tiles > 1 ? rule.count_row_tiles(most_rows) : 1;
  for (int size : distinct_values(rule.max_raster_group, {1, 4, 32}, most_row_tiles)) {
    if (size != rule.max_raster_group) schedules.push_back(make_schedule(p, row, rule.max_rows, size));
  }
  return schedules;
}

inline std::vector<Plan> plan_pass(const Params& p, DType dtype, Pass pass, Gpu gpu) {
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    const auto row = tightest_row(p, dtype, pass, family);
    if (!row) continue;
    for (const Schedule& schedule : rank_schedules(p, *row, gpu)) {
      plans.push_back({row->name,
                       {{"max_rows", schedule.max_rows}, {"raster_group", schedule.max_raster_group}},
                       gpu.multiprocessors,
                       count_bytes<Workspace>(p.groups)});
    }
  }
  return plans;
}

}  // namespace jfa::grouped

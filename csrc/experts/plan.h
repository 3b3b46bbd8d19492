// The planners of the kernels around the expert layer's products.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "experts/params.h"
#include "experts/rows.h"
#include "runtime/host_device.h"
#include "runtime/registry.h"

namespace jfa::experts {

// The rows for `dtype` that `serves` accepts, the lowest `cost` first.
template <class Row, class Serves, class Cost>
std::vector<Plan> rank_rows(DType dtype, Gpu gpu, Serves serves, Cost cost) {
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    std::vector<Kernel<Row>> rows = table<Row>();
    std::ranges::stable_sort(rows, {}, cost);
    for (const auto& row : rows) {
      if (row.family == family && row.dtype == dtype && serves(row))
        plans.push_back({row.name, {}, gpu.multiprocessors, 0});
    }
  }
  return plans;
}

// For tables in which a size decides the row, and a tuner has nothing to try.
inline std::vector<Plan> only_first(std::vector<Plan> plans) {
  plans.resize(smaller<size_t>(plans.size(), 1));
  return plans;
}

inline std::vector<Plan> plan_top_k(const TopKParams& p, Gpu gpu) {
  return only_first(rank_rows<TopKRow>(
      DType::kFloat32, gpu, [&](const TopKRow& row) { return p.num_experts <= row.most_experts; },
      [](const TopKRow& row) { return row.most_experts; }));
}

// A single block needs no counting kernel. Every block reads the counts of all, which limits their number.
inline std::vector<Plan> plan_sort(const SortParams& p, Gpu gpu) {
  constexpr int kChoicesPerBlock = 2048, kMostBlocks = 128;
  const int blocks = smaller(divide_up(p.num_choices, kChoicesPerBlock), kMostBlocks);
  std::vector<Plan> plans = rank_rows<SortRow>(
      DType::kInt32, gpu, [](const SortRow&) { return true; }, [](const SortRow&) { return 0; });
  for (Plan& plan : plans) {
    plan.settings = {{"blocks", blocks}};
    plan.workspace_bytes = int64_t{p.batch} * blocks * (p.num_experts + 1) * sizeof(int32_t);
  }
  return plans;
}

// The fewest rounds of loads, and then the fewest idle terms.
inline std::vector<Plan> plan_move(const MoveParams& p, Direction direction, DType dtype, Gpu gpu) {
  return only_first(rank_rows<MoveRow>(
      dtype, gpu, [&](const MoveRow& row) { return row.direction == direction; },
      [&](const MoveRow& row) { return std::pair(divide_up(p.top_k, row.terms), row.terms); }));
}

// Wide tiles read longer runs of memory, but each product needs enough of them to occupy every SM.
inline std::vector<Plan> plan_decode(const DecodeParams& p, DType dtype, int weight_bits, Gpu gpu) {
  const int narrower = smaller(p.up.width * (p.up.gating.is_gated ? 2 : 1), p.down.width);
  const int64_t columns = int64_t{smaller(p.num_choices, p.num_experts)} * narrower;
  auto cost = [&](const DecodeRow& row) {
    return columns / row.tile_n >= gpu.multiprocessors ? -row.tile_n : row.tile_n;
  };
  auto serves = [&](const DecodeRow& row) { return row.weight_bits == weight_bits; };
  std::vector<Plan> plans = rank_rows<DecodeRow>(dtype, gpu, serves, cost);
  for (Plan& plan : plans) plan.workspace_bytes = int64_t{p.num_choices} * p.up.width * sizeof(uint16_t);
  return plans;
}

}  // namespace jfa::experts

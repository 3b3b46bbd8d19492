// Paged attention's planner. A plan is one of the decoding kernel's, which then serves every sequence, or
// names a row of kernels.cmake. That row leaves sequences with at most `decoded_queries` to the decoding
// kernel.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "attention/decode/plan.h"
#include "paged/workspace.h"

namespace jfa::paged {

inline attention::DecodeParams to_decode(const Params& p, int most_queries) {
  attention::DecodeParams to{};
  attention::Problem& problem = to.problem;
  problem.batch = p.sequences, problem.kv_heads = p.kv_heads, problem.heads_per_kv = p.heads_per_kv;
  problem.queries = most_queries, problem.keys = p.capacity();
  problem.key_dim = p.key_dim, problem.value_dim = p.value_dim, problem.dtype = p.dtype;
  problem.query = p.query, problem.key = p.key_pages, problem.value = p.value_pages;
  problem.scale = p.scale, problem.soft_cap = p.soft_cap;
  problem.window_left = p.window < kMaxKeys ? p.window : -1;

  attention::Paging& paging = to.paging;
  paging.table = p.page_table, paging.lengths = p.lengths, paging.query_starts = p.query_starts;
  paging.pages = p.pages, paging.pages_per_sequence = p.table_width, paging.page_size = p.page_size;
  paging.tokens = p.tokens, paging.window = p.traced_window;

  to.cache_dtype = p.page_dtype;
  to.key_scales = {p.key_scales, 0, 1}, to.value_scales = {p.value_scales, 0, 1};
  to.sinks = p.sinks, to.out = p.out, to.lse = p.lse;
  return to;
}

inline int widest_dim() { return std::ranges::max(table<Row>(), {}, &Row::key_dim).key_dim; }

inline std::vector<Plan> decoding_plans(const Params& p, int most_queries, Gpu gpu) {
  constexpr int kRows = 64;  // Of the decoding kernels' smallest tile. They count their tiles in 32 bits.
  const int64_t tiles = int64_t{p.sequences} * p.kv_heads * divide_up(most_queries * p.heads_per_kv, kRows);
  if (tiles > INT32_MAX / 4) return {};
  // The rows for values in the keys are as wide as MLA's.
  if (!p.value_pages && p.key_dim <= widest_dim()) return {};
  return attention::plan_decode(to_decode(p, most_queries), gpu, /*values_in_keys=*/!p.value_pages);
}

// The rule's choice among those that were built.
inline std::optional<Plan> decoding_partner(const Params& p, int most_queries, Gpu gpu) {
  for (const Plan& plan : decoding_plans(p, most_queries, gpu)) {
    if (launchers().empty() || launchers().contains(plan.kernel)) return plan;
  }
  return std::nullopt;
}

// A family's rows that serve the problem with the least to spare.
inline std::vector<Kernel<Row>> tightest_rows(const Params& p, Family family) {
  std::vector<Kernel<Row>> rows;
  for (const auto& row : table<Row>()) {
    const bool serves = row.family == family && row.dtype == p.dtype &&
                        row.page_bits == (p.page_dtype == p.dtype ? 16 : 8) &&
                        row.key_dim >= larger(p.key_dim, p.value_dim);
    if (!serves) continue;
    if (!rows.empty() && row.key_dim < rows[0].key_dim) rows.clear();
    if (rows.empty() || row.key_dim == rows[0].key_dim) rows.push_back(row);
  }
  return rows;
}

inline Params without_decoded(Params p, int decoded_queries) {
  p.fewest_queries = decoded_queries + 1;
  p.clears_padding = decoded_queries == 0;
  return p;
}

// The decoding kernel's workspace comes first.
inline std::vector<Plan> plans_of_row(const Params& p, const Kernel<Row>& row, Gpu gpu) {
  auto bytes = [&](int decoded_queries) {
    const Params own = without_decoded(p, decoded_queries);
    return count_bytes<Workspace>(own, Schedule(own, row, gpu.multiprocessors));
  };
  std::vector<Plan> plans;
  const int few = attention::most_paged_queries(p.heads_per_kv);
  if (const auto partner = row.family == Family::kSm90 ? decoding_partner(p, few, gpu) : std::nullopt) {
    const int64_t both = partner->workspace_bytes + bytes(few);
    plans.push_back({row.name, {{"decoded_queries", few}}, gpu.multiprocessors, both});
  }
  plans.push_back({row.name, {{"decoded_queries", 0}}, gpu.multiprocessors, bytes(0)});
  return plans;
}

inline std::vector<Plan> plan_paged(const Params& p, Gpu gpu) {
  // With no more rows than this, no sequence has enough queries to repay three more launches.
  constexpr int kMostDecodedRows = 512;
  const int most_queries = p.query_starts ? p.tokens : 1;
  const bool only_decodes = most_queries == 1 || most_queries * p.heads_per_kv <= kMostDecodedRows;
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    for (const auto& row : tightest_rows(p, family)) {
      std::ranges::copy(plans_of_row(p, row, gpu), std::back_inserter(plans));
    }
    if (family != Family::kSm90) continue;
    const std::vector<Plan> decoding = decoding_plans(p, most_queries, gpu);
    plans.insert(only_decodes ? plans.begin() : plans.end(), decoding.begin(), decoding.end());
  }
  if (!plans.empty()) return plans;
  if (larger(p.key_dim, p.value_dim) <= widest_dim()) {
    throw Unsupported("the pages have 8 bits", "Use 16-bit pages, or a Hopper GPU");
  }
  throw Unsupported(
      "the head dimensions are " + std::to_string(p.key_dim) + " and " + std::to_string(p.value_dim),
      "The kernels take at most 256. On Hopper they also take 512 in 16 bits, and MLA's 576 and 512");
}

inline void launch_paged(const Params& p, const Plan& plan, Stream stream) {
  auto decode = [&](int most_queries, const Plan& decoding, bool is_beside) {
    attention::DecodeParams params = to_decode(p, most_queries);
    params.workspace = p.workspace, params.is_independent = is_beside;
    launch_plan(params, decoding, stream);
  };
  const auto& rows = table<Row>();
  if (std::ranges::find(rows, plan.kernel, &Kernel<Row>::name) == rows.end()) {
    return decode(p.query_starts ? p.tokens : 1, plan, false);
  }
  const int few = plan.setting("decoded_queries");
  Launch own{without_decoded(p, few)};
  if (few == 0) return launch_plan(own, plan, stream);

  const Plan partner = *decoding_partner(p, few, {90, plan.multiprocessors});
  own.params.workspace = static_cast<char*>(p.workspace) + partner.workspace_bytes;
  own.launch_decoding = [&] { decode(few, partner, true); };
  launch_plan(own, plan, stream);
}

}  // namespace jfa::paged

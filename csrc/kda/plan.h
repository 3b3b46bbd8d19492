// KDA's planner. A few tokens take the decoding kernel. Otherwise one row of a family serves a call, and its
// one setting is the number of pieces in a row.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "kda/piece_counts.h"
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

// An SM holds one CTA of a scan, which takes 64 columns of a state.
inline Scanner scanner_of(Family family, int dim, Gpu gpu) {
  return {larger(gpu.multiprocessors * 64 / dim, 1), family == Family::kSm90};
}

inline std::vector<Plan> plan_decode(const Params& p, DType dtype, int dim, Gpu gpu) {
  std::vector<Plan> plans;
  if (p.segments > 0 || p.only_summarises || families(gpu.capability).empty()) return plans;
  for (const auto& row : table<DecodeRow>()) {
    if (row.dtype == dtype && row.key_dim == dim && p.length <= row.max_tokens)
      plans.push_back({row.name, {}, gpu.multiprocessors, 0});
  }
  return plans;
}

template <Pass Which>
std::vector<Plan> plan_pass(Params p, DType dtype, int dim, Gpu gpu) {
  std::vector<Plan> plans = Which == Pass::kForward ? plan_decode(p, dtype, dim, gpu) : std::vector<Plan>();
  for (Family family : families(gpu.capability)) {
    for (const auto& row : table<Row<Which>>()) {
      if (row.family != family || row.dtype != dtype || row.key_dim != dim) continue;
      for (int pieces : piece_counts(p, scanner_of(family, dim, gpu))) {
        p.pieces = pieces;
        const int64_t bytes = count_bytes<Workspace>(p, row);
        plans.push_back({row.name, {{"pieces", pieces}}, gpu.multiprocessors, bytes});
      }
    }
  }
  return plans;
}

// Adds the plan's pieces and workspace.
template <Pass Which>
Params with_plan(Params p, const Plan& plan, void* workspace) {
  for (const auto& row : table<Row<Which>>()) {
    if (row.name != plan.kernel) continue;
    p.pieces = plan.setting("pieces");
    lay_out<Workspace>(workspace, p, row).add_to(p);
  }
  return p;
}

}  // namespace jfa::kda

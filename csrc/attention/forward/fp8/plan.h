// The planner of the forward pass in FP8. What it refuses, Python dequantises for the 16-bit kernels.
#pragma once

#include "attention/forward/fp8/params.h"
#include "attention/plan.h"

namespace jfa::attention::fp8 {

inline void check_gpu_and_dims(const Problem& p, Gpu gpu) {
  if (gpu.capability != 90) throw Unsupported("FP8 attention needs WGMMA", "Run it on a Hopper GPU");
  if (p.key_dim % 16 != 0 || p.value_dim % 16 != 0)
    throw Unsupported("a head's rows are not whole 16 bytes", "Use head dimensions that are multiples of 16");
}

inline std::vector<Plan> plan_forward(const Problem& p, Gpu gpu) {
  check_gpu_and_dims(p, gpu);
  auto rows = tightest_rows<ForwardRow>(p, needed_features(p), Family::kSm90, ForwardRow::Kind::kFp8);
  if (rows.empty()) {
    throw Unsupported("no FP8 kernel has these options and head dimensions",
                      "They take the plain options, up to dimension 256");
  }
  std::ranges::stable_sort(rows, {}, [&](const ForwardRow& row) { return forward_cost(p, row, gpu); });
  std::vector<Plan> plans;
  for (const auto& row : rows)
    plans.push_back({row.name, {}, gpu.multiprocessors, count_bytes<Workspace>(p, row, gpu.multiprocessors)});
  return plans;
}

inline std::vector<Plan> plan_decoding(const DecodeParams& params, Gpu gpu) {
  check_gpu_and_dims(params.problem, gpu);
  auto plans = decode_serves(params.problem) ? plan_decode(params, gpu) : std::vector<Plan>();
  if (plans.empty()) {
    throw Unsupported("no decoding kernel has these options and head dimensions in 8 bits",
                      "They take lengths, windows, sinks and a soft cap, up to dimension 256");
  }
  return plans;
}

}  // namespace jfa::attention::fp8

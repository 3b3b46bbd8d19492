// Attention's planner: ranks the rows of kernels.cmake for a problem, and sizes the workspace of each.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "attention/decode/plan.h"
#include "attention/workspace.h"
#include "runtime/registry.h"

namespace jfa::attention {

// A kernel has one kind of option beside the plain ones, or all.
inline Features needed_features(const Problem& p, bool makes_d_bias = false) {
  using enum Features;
  Features needed = kPlain;
  auto need = [&](Features more) {
    needed = includes(needed, more) ? needed : needed == kPlain ? more : kGeneral;
  };
  for_each_array_option(p, [&](const char*, const void* array, Features features, auto...) {
    if (array) need(features);
  });
  if (p.has_mask()) need(kMask);
  if (p.bias.data) need(p.bias.query_stride == 0 && !makes_d_bias ? kTerms : kGeneral);
  if (p.soft_cap != 0) need(is_fast_cap(p.soft_cap, p.scale) ? kCap : kGeneral);
  return needed;
}

// How many keys a typical query sees, as far as the host can tell: with the last query at the last key.
inline int typical_keys(const Problem& p) {
  const int64_t middle = p.keys - smaller(p.queries, p.keys) / 2;
  const int64_t end = p.window_right < 0 ? p.keys : smaller<int64_t>(middle + p.window_right, p.keys);
  return end - (p.window_left < 0 ? 0 : larger<int64_t>(middle - p.window_left, 0));
}

// Whether a window bounds both sides of what a query sees, and so is narrower than the keys.
inline bool is_banded(const Problem& p) {
  return p.window_left >= 0 && p.window_right >= 0 && int64_t{p.window_left} + p.window_right < p.keys / 2;
}

// A family's rows of one kind that serve the problem with the least to spare. Heads narrower than a row's are
// filled up with zeros, and take its time.
template <class Row>
std::vector<Kernel<Row>> tightest_rows(const Problem& p, Features needed, Family family,
                                       typename Row::Kind kind) {
  auto excess = [](const Row& row) { return std::pair(row.key_dim + row.value_dim, row.features); };
  std::vector<Kernel<Row>> rows;
  for (const auto& row : table<Row>()) {
    const bool serves = row.family == family && row.dtype == p.dtype && row.kind == kind &&
                        row.key_dim >= p.key_dim && row.value_dim >= p.value_dim &&
                        (row.features == needed || row.features == Features::kGeneral);
    if (!serves) continue;
    if (!rows.empty() && excess(row) < excess(rows[0])) rows.clear();
    if (rows.empty() || excess(row) == excess(rows[0])) rows.push_back(row);
  }
  return rows;
}

inline int widest_tiled_dim() {
  return std::ranges::max(table<ForwardRow>(), {}, &ForwardRow::key_dim).key_dim;
}

inline bool is_wide(const Problem& p) { return larger(p.key_dim, p.value_dim) > widest_tiled_dim(); }

inline void check_head_dims(const Problem& p) {
  if (is_wide(p)) {
    throw Unsupported("the head dimension is " + std::to_string(larger(p.key_dim, p.value_dim)),
                      "The kernels take at most " + std::to_string(widest_tiled_dim()) +
                          ", or 512 in a forward pass on Hopper with no mask, bias, segments or dropout");
  }
}

// The time of a tiled forward row, in arbitrary units: the queries of the busiest SM, over the row's speed.
inline double forward_cost(const Problem& p, const ForwardRow& row, Gpu gpu) {
  const int64_t tiles = int64_t{p.batch} * p.heads() * divide_up(p.queries, row.tile_queries);
  constexpr int kDocumentsPerRow = 8;  // A guess: the host cannot see the segments.
  const int keys = typical_keys(p) / (p.query_segments ? kDocumentsPerRow : 1);
  if (keys < row.from_keys) return INFINITY;
  // A tile walks over the keys that any of its queries sees, which in a band are more for a taller tile.
  const double waste = is_banded(p) ? 1 + double(row.tile_queries) / larger(typical_keys(p), 1) : 1;
  // Where every tile sees all the keys, each pays for a whole last block.
  const double padding = p.has_uneven_tiles() ? 1 : double(round_up(p.keys, row.block_keys)) / p.keys;
  return waste * padding * divide_up(tiles, gpu.multiprocessors) * row.tile_queries / row.speed;
}

// Split-KV: among how many CTAs decoding divides the keys of a KV head, best first.
inline std::vector<int> rank_kv_splits(const Problem& p, int ctas) {
  constexpr int kMinSplitKeys = 512;  // Fewer do not repay a tile's start and its share of the combine.
  constexpr int kMaxSplits = 128;     // The combine reads a row's splits one after another.
  constexpr int kStartKeys = 128;     // Those two take as long as so many keys.
  // Decoding is bound by memory, and this part of the CTAs can draw all its bandwidth.
  constexpr double kSaturatingShare = 0.7;

  const int heads = p.batch * p.kv_heads, most = clamped(p.keys / kMinSplitKeys, 1, kMaxSplits);
  std::vector<int> ranked{clamped(ctas / heads, 1, most)};  // One tile for every CTA.
  for (int splits = 1; splits <= most; splits *= 2) {
    if (splits != ranked[0]) ranked.push_back(splits);
  }
  std::ranges::stable_sort(ranked, {}, [&](int splits) {
    const double waves = double(heads) * splits / ctas, last_wave = waves - std::ceil(waves) + 1;
    return (waves - last_wave + larger(last_wave, kSaturatingShare)) * (double(p.keys) / splits + kStartKeys);
  });
  return ranked;
}

// A plain row's steps run on across tiles, which makes it the fastest on short and narrow caches, where there
// are no heads to pack and enough to fill the SMs.
inline bool decodes_in_plain_tiles(const Problem& p, Gpu gpu) {
  constexpr int kMostKeys = 2048;
  return needed_features(p) == Features::kPlain && larger(p.key_dim, p.value_dim) <= 64 &&
         p.heads_per_kv == 1 && p.batch * p.kv_heads >= gpu.multiprocessors &&
         (p.keys <= kMostKeys || p.query_segments);
}

// Whether the decoding kernel has all of the problem's options.
inline bool decode_serves(const Problem& p) {
  return !p.query_segments && !p.dropout_rows && !p.alibi_slopes && !p.relative_bias && !p.bias.data &&
         !p.has_mask() && int64_t{p.queries} * p.heads() < INT32_MAX / 4;
}

inline DecodeParams as_decoding(const ForwardParams& params) {
  const Problem& p = params.problem;
  DecodeParams decoding{.problem = p,
                        .cache_dtype = p.dtype,
                        .key_scales = {p.scales, p.kv_heads, 1},
                        .sinks = params.sinks,
                        .sink_stride = p.heads(),
                        .out = params.out,
                        .row_max = params.row_max,
                        .row_sum = params.row_sum,
                        .workspace = params.workspace};
  if (p.scales) decoding.problem.scale = 1;
  return decoding;
}

// The decoding kernel's time over a tiled row's, each being that of the busiest SM. It gains by packing a KV
// head's rows, and by splitting the keys among SMs that would idle.
inline double decoding_time_ratio(const DecodeParams& params, const ForwardRow& tiled, Gpu gpu) {
  // Its steps take longer by so much, and by more with a soft cap, for which it has no short cut.
  const double slowdown = tiled.features == Features::kCap ? 2 : 1.2;
  constexpr int kStartKeys = 256;     // Its steps do not run on from one tile to the next.
  constexpr int kCombineKeys = 1024;  // For full tiles.
  const Problem& p = params.problem;
  const DecodeRow row = decoding_rows(params, false, gpu).front();
  const DecodeWork work(params, row);
  const double waves = double(p.batch) * p.kv_heads * work.row_tiles / gpu.multiprocessors;
  const double walk = slowdown * (work.keys + kStartKeys);
  const double time = smaller(std::ceil(waves) * walk, waves * walk + kCombineKeys) * row.tile_rows *
                      (row.key_dim + row.value_dim);

  const int64_t tiles = int64_t{p.batch} * p.heads() * divide_up(p.queries, tiled.tile_queries);
  const double tiled_walk = round_up(larger(typical_keys(p), 1), tiled.block_keys) * 100.0 / tiled.speed;
  return time / (divide_up(tiles, gpu.multiprocessors) * tiled_walk * tiled.tile_queries *
                 (tiled.key_dim + tiled.value_dim));
}

// Puts the decoding kernel's plans before Hopper's others or, for a tuner, its best one after them.
inline void add_decoding_plans(std::vector<Plan>& plans, const ForwardParams& params, const ForwardRow& tiled,
                               Gpu gpu) {
  constexpr int kFewRows = 64;  // Then every kernel waits for memory, and this one wastes the least.
  constexpr double kHopelessRatio = 1.3;  // The estimate is never so wrong.
  const Problem& p = params.problem;
  const DecodeParams decoding = as_decoding(params);
  const std::vector<Plan> own = plan_decode(decoding, gpu);
  if (own.empty()) return;
  const double ratio = decoding_time_ratio(decoding, tiled, gpu);
  const bool has_few_rows = p.queries * p.heads_per_kv <= kFewRows;
  if (has_few_rows ? !decodes_in_plain_tiles(p, gpu) : ratio < 1) {
    plans.insert(plans.begin(), own.begin(), own.end());
  } else if (has_few_rows || ratio < kHopelessRatio) {
    plans.push_back(own.front());
  }
}

inline std::vector<Plan> plan_forward(const ForwardParams& params, Gpu gpu) {
  using enum ForwardRow::Kind;
  const Problem& p = params.problem;
  if (is_wide(p) && decode_serves(p)) {
    if (auto plans = plan_decode(as_decoding(params), gpu); !plans.empty()) return plans;
  }
  check_head_dims(p);
  const Features needed = needed_features(p);
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    const int first = plans.size();
    for (const auto& row : tightest_rows<ForwardRow>(p, needed, family, kDecode)) {
      if (int64_t{p.heads_per_kv} * p.queries > row.tile_queries) continue;
      for (int splits : rank_kv_splits(p, gpu.multiprocessors * ctas_per_multiprocessor(row))) {
        plans.push_back({row.name,
                         {{"kv_splits", splits}},
                         gpu.multiprocessors,
                         count_bytes<ForwardWorkspace>(p, row, splits)});
      }
    }
    const int first_tiled = plans.size();
    auto rows = tightest_rows<ForwardRow>(p, needed, family, kTiled);
    std::ranges::stable_sort(rows, {}, [&](const ForwardRow& row) { return forward_cost(p, row, gpu); });
    for (const auto& row : rows) {
      plans.push_back({row.name, {}, gpu.multiprocessors, count_bytes<ForwardWorkspace>(p, row, 1)});
    }
    if (family != Family::kSm90 || rows.empty()) continue;
    if (decodes_in_plain_tiles(p, gpu))
      std::rotate(plans.begin() + first, plans.begin() + first_tiled, plans.end());
    if (decode_serves(p)) add_decoding_plans(plans, params, rows.front(), gpu);
  }
  return plans;
}

// The time that a row's tiles of keys take, in queries walked over by the busiest SM, if the query heads of a
// KV head are divided among `splits` tiles. Undivided, dK and dV stay in registers, but long tiles leave SMs
// idle.
inline double head_split_cost(const BackwardParams& params, const BackwardRow& row, int splits, int ctas) {
  const Problem& p = params.problem;
  // For each tile of keys: zeroing and converting its accumulator for dK and dV, and one split's additions.
  constexpr double kAccumulatorQueries = 550, kAdditionQueries = 90;
  constexpr double kIdleShare = 0.3;  // Of a long tile: what SMs wait at the end, if tiles differ in length.
  // In a band, tiles work on different queries, and each further head pushes more of dQ's accumulator out of
  // L2.
  constexpr double kSlowdownPerHead = 0.15;

  const double undivided_waves =
      double(p.batch) * p.kv_heads * BackwardSchedule::count_positions(p, row.tile_keys) / ctas;
  const double waves = undivided_waves * splits, heads = p.heads_per_kv / splits;
  // Documents in long packed rows seldom exceed this, and so neither does a tile's walk.
  constexpr int kLongDocument = 4096;
  const int longest_walk = p.query_segments ? smaller(p.queries, kLongDocument) : p.queries;
  const double typical = heads * double(typical_keys(p)) * longest_walk / p.keys;
  double cost;
  if (is_banded(p)) {
    cost = std::ceil(waves) * (typical + heads * row.tile_keys);
    if (row.kind == BackwardRow::Kind::kFused) cost *= 1 + kSlowdownPerHead * (heads - 1);
  } else if (p.has_uneven_tiles()) {
    // While the longest tile runs, the other SMs take the short ones, and lose no time.
    const double longest = heads * longest_walk, rest = larger(waves * typical - longest, 0.0);
    cost = longest + rest + kIdleShare * smaller(rest, longest);
  } else {
    cost = std::ceil(waves) * typical;
  }
  const int copies = params.reproducible ? splits : 1;
  return cost +
         (splits > 1 ? undivided_waves * (copies * kAccumulatorQueries + splits * kAdditionQueries) : 0);
}

inline std::vector<int> rank_head_splits(const BackwardParams& params, const BackwardRow& row, int ctas) {
  const Problem& p = params.problem;
  std::vector<int> divisors;
  for (int splits = 1; splits <= p.heads_per_kv; ++splits) {
    if (p.heads_per_kv % splits == 0) divisors.push_back(splits);
  }
  std::ranges::stable_sort(divisors, {},
                           [&](int splits) { return head_split_cost(params, row, splits, ctas); });
  return divisors;
}

// Two kernels repeat two of the five products, and spare dQ's accumulator. They are also reproducible as they
// stand, which beats the accumulator's semaphore but for the narrowest heads.
inline bool suits_two_kernels(const BackwardParams& params, const BackwardRow& row) {
  // With GQA the fused kernel has fewer, larger heads, and hides less of the accumulator's upkeep.
  const int most_keys = row.up_to_keys * (params.problem.heads_per_kv > 1 ? 2 : 1);
  return typical_keys(params.problem) <= most_keys || (params.reproducible && row.key_dim > 64);
}

inline std::vector<Plan> plan_backward(const BackwardParams& params, Gpu gpu) {
  using enum BackwardRow::Kind;
  const Problem& p = params.problem;
  check_head_dims(p);
  const Features needed = needed_features(p, params.d_bias.data);
  std::vector<Plan> plans;
  for (Family family : families(gpu.capability)) {
    auto rows = tightest_rows<BackwardRow>(p, needed, family, kFused);
    for (const auto& row : tightest_rows<BackwardRow>(p, needed, family, kTwoKernel)) {
      const bool is_tighter = rows.empty() || row.value_dim < rows[0].value_dim;
      rows.insert(is_tighter || suits_two_kernels(params, row) ? rows.begin() : rows.end(), row);
    }
    for (const auto& row : rows) {
      for (int splits : rank_head_splits(params, row, gpu.multiprocessors * ctas_per_multiprocessor(row))) {
        plans.push_back({row.name,
                         {{"head_splits", splits}},
                         gpu.multiprocessors,
                         count_bytes<BackwardWorkspace>(params, row, splits)});
      }
    }
  }
  return plans;
}

}  // namespace jfa::attention

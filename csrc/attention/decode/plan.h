// Decoding's planner: chooses a row, the size of a team, and whether to split the keys. See shares.h.
#pragma once

#include <algorithm>
#include <vector>

#include "attention/decode/workspace.h"
#include "runtime/registry.h"

namespace jfa::attention {

// For Problem::queries beside pages: as many as cost no more than one.
inline int most_paged_queries(int heads_per_kv) {
  return larger(round_up(heads_per_kv, 64) / heads_per_kv, 1);
}

// The rows that serve a call with the least to spare.
inline std::vector<Kernel<DecodeRow>> decoding_rows(const DecodeParams& params, bool values_in_keys,
                                                    Gpu gpu) {
  const Problem& p = params.problem;
  std::vector<Kernel<DecodeRow>> rows;
  for (const auto& row : table<DecodeRow>()) {
    const bool serves = std::ranges::count(families(gpu.capability), row.family) && row.dtype == p.dtype &&
                        row.cache_bits == (params.cache_dtype == p.dtype ? 16 : 8) &&
                        row.key_dim >= p.key_dim && row.value_dim >= p.value_dim &&
                        row.values_in_keys == values_in_keys;
    if (!serves) continue;
    if (!rows.empty() && row.key_dim < rows[0].key_dim) rows.clear();
    if (rows.empty() || row.key_dim == rows[0].key_dim) rows.push_back(row);
  }
  return rows;
}

// What the host can tell of a call's work on a row, for a typical sequence.
struct DecodeWork {
  int rows, row_tiles;  // Of a KV head.
  int keys;             // The most that its queries see.

  DecodeWork(const DecodeParams& params, const DecodeRow& row) {
    constexpr int kLongestDraft = 8;  // More queries a sequence than so many are taken for a few prompts.
    const Problem& p = params.problem;
    const int mean = params.paging.tokens / p.batch, right = params.paging.table ? 0 : p.window_right;
    const int queries = !params.paging.table   ? p.queries
                        : mean > kLongestDraft ? 1
                                               : clamped(mean, 1, p.queries);
    rows = queries * p.heads_per_kv;
    row_tiles = divide_up(rows, row.tile_rows);
    keys = p.window_left < 0 || right < 0
               ? p.keys
               : smaller<int64_t>(int64_t{p.window_left} + right + queries, p.keys);
  }
};

// Some sizes of team that divide a sequence's tiles, best first.
inline std::vector<int> rank_teams(const DecodeParams& params, const DecodeRow& row, int ctas) {
  constexpr double kSaturatingShare = 0.9;  // This part of the CTAs can draw all of the memory's bandwidth.
  constexpr double kBalancedRows = 200;   // The products of so many rows take as long as loading their keys.
  constexpr double kUnhiddenShare = 0.2;  // Of the loads: they cost power even under the products.
  constexpr int kMostRanked = 4;
  const DecodeWork work(params, row);
  const int tiles = params.problem.kv_heads * work.row_tiles;
  std::vector<int> teams;
  // The wide kernel skips the keys that a tile does not see, so a large team's CTAs would get uneven work.
  const int largest = row.value_dim > 256 ? smaller(ctas, 4) : ctas;
  for (int team = smaller(tiles, largest); team > 0; --team) {
    if (tiles % team == 0) teams.push_back(team);
  }
  std::ranges::stable_sort(teams, {}, [&](int team) {
    const double busy = double(ctas / team * team) / ctas;
    const int reads = work.row_tiles / std::gcd(team, work.row_tiles);  // Of each key, from memory.
    const double loads = reads / smaller(busy / kSaturatingShare, 1.0);
    return larger(loads, round_up(work.rows, 64) / kBalancedRows / busy) + kUnhiddenShare * loads;
  });
  teams.resize(smaller<int>(teams.size(), kMostRanked));
  return teams;
}

// Best first; none if no row serves the call.
inline std::vector<Plan> plan_decode(const DecodeParams& params, Gpu gpu, bool values_in_keys = false) {
  constexpr int kCombineKeys = 512;  // The combine's launch takes as long as a CTA's walk over so many keys.
  const Problem& p = params.problem;
  const int ctas = smaller(gpu.multiprocessors, kMostDecodingCtas);
  std::vector<Plan> plans;
  for (const auto& row : decoding_rows(params, values_in_keys, gpu)) {
    const DecodeWork work(params, row);
    const int64_t most_tiles = p.kv_heads * divide_up(int64_t{p.queries} * p.heads_per_kv, row.tile_rows);
    for (int team : rank_teams(params, row, ctas)) {
      const int teams = ctas / team;
      const int64_t tasks = int64_t{p.batch} * (p.kv_heads * work.row_tiles / team);
      const int64_t most_tasks = p.batch * divide_up(most_tiles, team);
      // Lengths that the host cannot see are taken to fill half of the cache.
      const double mean_keys = work.keys / (p.bounds || params.paging.table ? 2.0 : 1.0);
      const double whole_walk = work.keys + (divide_up(tasks, teams) - 1) * mean_keys;
      const double share = larger<double>(tasks * mean_keys / teams, Shares::kFewestKeys);
      const bool should_split = share + kCombineKeys < whole_walk;
      for (bool splits : {should_split, !should_split}) {
        const Shares shares(params, row, team, splits ? teams : smaller<int64_t>(teams, most_tasks), splits);
        // Room for any team, so that the workspace fits however a mesh divides the heads.
        const Shares widest(params, row, 1, ctas, splits);
        plans.push_back({row.name,
                         {{"team", team}, {"shares", shares.count}, {"split", splits}},
                         gpu.multiprocessors,
                         count_bytes<DecodeWorkspace>(p, row, widest)});
      }
    }
  }
  return plans;
}

}  // namespace jfa::attention

// Into how many pieces a row is cut. Summaries are extra work, which pays only on SMs that would be idle.
#pragma once

#include <algorithm>
#include <vector>

#include "kda/pieces.h"

namespace jfa::kda {

// How a GPU runs a family's scans.
struct Scanner {
  int slots;      // How many pieces it holds at once.
  bool overlaps;  // Whether the first piece's scan can run beside the summaries.
};

// An estimate, in units of the time in which a scan takes one chunk.
inline double scan_time(Params p, int pieces, Scanner scanner) {
  constexpr double kSummaryStep = 1.05, kChainStep = 0.8, kLaunches = 6;
  const auto time_of = [&](int count) {
    const int64_t waves = divide_up(int64_t{p.batch} * p.heads * count, scanner.slots);
    const int chunks = divide_up(divide_up(p.length, kPieceAlignment), pieces) * (kPieceAlignment / kChunk);
    return double(waves) * (chunks + 1);  // One more to fill the pipeline and move the state.
  };
  p.pieces = pieces;
  if (!has_summaries(p)) return time_of(1);
  const double chain = kLaunches + kChainStep * pieces;
  if (p.only_summarises) return kSummaryStep * time_of(pieces) + chain;
  const int scanned_last = scanner.overlaps && can_scan_first_early(p) ? pieces - 1 : pieces;
  return kSummaryStep * time_of(pieces - 1) + chain + time_of(scanned_last);
}

// The best count first, then its rivals for a tuner. One piece is always among them: it needs least
// workspace.
inline std::vector<int> piece_counts(const Params& p, Scanner scanner) {
  if (p.segments > 0) return {p.pieces};
  const int64_t heads = int64_t{p.batch} * p.heads;
  const int most = smaller<int64_t>(divide_up(p.length, kPieceAlignment), 3 * scanner.slots / heads);
  int best = 1;
  for (int pieces = 2; pieces <= most; ++pieces) {
    if (scan_time(p, pieces, scanner) < scan_time(p, best, scanner)) best = pieces;
  }
  std::vector<int> counts{best};
  for (int rival : {best / 2, smaller(2 * best + 1, most), 1}) {
    if (rival > 0 && std::ranges::count(counts, rival) == 0) counts.push_back(rival);
  }
  return counts;
}

}  // namespace jfa::kda

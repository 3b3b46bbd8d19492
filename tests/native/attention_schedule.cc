// Checks attention's bands and tile schedules against brute force on seeded random problems. Prints how many
// visible pairs it checked.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <vector>

#include "attention/schedule/decode.h"
#include "attention/schedule/forward.h"
#include "attention/workspace.h"

using namespace jfa::attention;

namespace {

int trial;
#define CHECK(condition)                                                          \
  if (!(condition)) {                                                             \
    std::fprintf(stderr, "trial %d, line %d: %s\n", trial, __LINE__, #condition); \
    std::exit(1);                                                                 \
  }

std::mt19937 generator(0);
int between(int low, int high) { return std::uniform_int_distribution<int>(low, high)(generator); }
int one_of(std::initializer_list<int> values) { return values.begin()[between(0, values.size() - 1)]; }

// Runs of random length, as in packed rows. An id may return, and may be missing on the other side.
std::vector<int32_t> draw_segments(const Problem& p, int length) {
  std::vector<int32_t> ids;
  for (int batch = 0; batch < p.batch; ++batch) {
    std::vector<int32_t> row;
    const int longest = one_of({3, 100, 400, 3000});
    while (int(row.size()) < length) row.insert(row.end(), between(1, longest), between(-1, 2));
    for (int head = 0; head < p.kv_heads; ++head) ids.insert(ids.end(), row.begin(), row.begin() + length);
  }
  return ids;
}

bool share_segment(const Problem& p, int batch, int query, int key) {
  return !p.query_segments || p.query_segments[batch * p.kv_heads * p.queries + query] ==
                                  p.key_segments[batch * p.kv_heads * p.keys + key];
}

int exact_ranges, loose_ranges;

// What segment_ranges.cuh finds on the device, from the definition of `SegmentRange`. `match` takes a batch,
// row and column.
template <class Schedule, class Match>
std::vector<SegmentRange> find_segment_ranges(const Problem& p, const Schedule& schedule, Match match) {
  std::vector<SegmentRange> segment_ranges;
  for (int i = 0; p.query_segments && i < p.batch * schedule.positions; ++i) {
    const int batch = i / schedule.positions;
    const Band band = schedule.band(p, batch);
    const int first_row = schedule.first_row(p, band, i % schedule.positions);
    const Range rows = band.rows & Range{first_row, first_row + schedule.tile_rows};
    const Range columns = band.seen_by_any(rows);
    Range reached{0, 0};
    int matches = 0;
    for (int column = columns.begin; column < columns.end; ++column) {
      for (int row = rows.begin; row < rows.end; ++row) {
        if (match(batch, row, column)) reached = {matches++ ? reached.begin : column, column + 1};
      }
    }
    segment_ranges.push_back({reached, matches == rows.size() * reached.size()});
    if (matches) ++(segment_ranges.back().exact ? exact_ranges : loose_ranges);
  }
  return segment_ranges;
}

bool is_visible(const Problem& p, int batch, int query, int key) {
  const int32_t* bounds = p.bounds ? p.bounds + batch * p.kv_heads * 3 : nullptr;
  if (query < 0 || query >= p.queries || key < 0 || key >= p.keys) return false;
  if (bounds && (query >= bounds[0] || key >= bounds[1])) return false;
  if (!share_segment(p, batch, query, key)) return false;
  const int64_t position = int64_t{query} + (bounds ? bounds[2] : 0);
  return (p.window_left < 0 || key >= position - p.window_left) &&
         (p.window_right < 0 || key <= position + p.window_right);
}

// Counts how often the tiles use each (batch, head, query, key): once if it is visible, else never.
class Tally {
 public:
  explicit Tally(const Problem& p) : p_(p), uses_(p.batch * p.heads() * p.queries * p.keys) {}

  void use(const Tile& tile, int query_head, int query, int key) {
    CHECK(is_visible(p_, tile.batch, query, key));
    ++uses_[((tile.batch * p_.heads() + tile.kv_head * p_.heads_per_kv + query_head) * p_.queries + query) *
                p_.keys +
            key];
  }

  long check() const {
    long visible = 0;
    for (int i = 0; i < int(uses_.size()); ++i) {
      const int row = i / p_.keys;
      CHECK(uses_[i] == is_visible(p_, row / p_.queries / p_.heads(), row % p_.queries, i % p_.keys));
      visible += uses_[i];
    }
    return visible;
  }

 private:
  const Problem& p_;
  std::vector<uint8_t> uses_;
};

// Calls f(column) for the columns of a row that the kernel leaves unmasked. Only a block that needs a mask
// has its ids compared, by `match(column)`.
template <class Match, class F>
void for_each_kept(const Tile& tile, int row, Range unmasked, int block_columns, Match match, F f) {
  for (int block = 1; block <= tile.blocks; ++block) {
    const Range columns{tile.columns_end - block * block_columns,
                        tile.columns_end - (block - 1) * block_columns};
    const bool masked = !unmasked.contains(columns);
    const Range kept = masked ? columns & tile.band.seen_by(row) : columns;
    for (int column = kept.begin; column < kept.end; ++column) {
      if (!masked || !tile.compare_segments || match(column)) f(column);
    }
  }
}

long check_forward(const Problem& p, int multiprocessors) {
  const int consumers = between(1, 3), block = one_of({48, 80, 128});
  const ForwardSchedule schedule(p, 64 * consumers, block, multiprocessors);
  const auto segment_ranges = find_segment_ranges(
      p, schedule, [&](int batch, int query, int key) { return share_segment(p, batch, query, key); });
  CHECK(int64_t(segment_ranges.size()) <= count_segment_ranges(p, p.queries));
  Tally tally(p);
  int written = 0;
  for (int index = 0; index < schedule.order.count(); ++index) {
    Tile tile = schedule.tile(p, segment_ranges.data(), index);
    tile.find_unmasked(consumers, {0, p.queries});
    CHECK(tile.blocks >= 1 && tile.columns_end <= key_length(p, tile.batch));
    // No block is loaded in vain, but for the one of a tile that sees nothing.
    const Range seen = tile.band.seen_by_any({tile.first_row, tile.first_row + 64 * consumers});
    CHECK(tile.blocks == 1 || (tile.blocks - 1) * block < seen.size());
    for (int row = 0; row < 64 * consumers; ++row) {
      const int query = tile.first_row + row;
      if (query < 0 || query >= p.queries) continue;
      ++written;
      for_each_kept(
          tile, query, tile.unmasked[row / 64], block,
          [&](int key) { return share_segment(p, tile.batch, query, key); },
          [&](int key) { tally.use(tile, tile.query_heads.begin, query, key); });
    }
  }
  CHECK(written == p.batch * p.heads() * p.queries);
  return tally.check();
}

long check_decode(const Problem& p) {
  const int block = one_of({48, 96, 128});
  const DecodeSchedule schedule(p, block, one_of({1, 2, 5, 128}));
  Tally tally(p);
  for (int index = 0; index < schedule.order.count(); ++index) {
    const Tile tile = schedule.tile(p, nullptr, index);
    CHECK(tile.blocks >= 1 && tile.columns_end <= key_length(p, tile.batch));
    for (int row = 0; row < 64; ++row) {
      for_each_kept(
          tile, row / p.heads_per_kv, {0, 0}, block,
          [&](int key) { return share_segment(p, tile.batch, row / p.heads_per_kv, key); },
          [&](int key) { tally.use(tile, row % p.heads_per_kv, row / p.heads_per_kv, key); });
    }
  }
  return tally.check();
}

// A tile waits until its head is zeroed, so the tiles that zero it must all be handed out earlier.
void check_upkeep(const TileOrder& order, int multiprocessors) {
  const DqUpkeep upkeep = DqUpkeep::within_kernel(order, multiprocessors);
  CHECK(upkeep.zeroed_heads.end <= order.heads && upkeep.converted_heads < order.heads);
  std::vector<int> tiles_zeroed(order.heads);
  for (int index = 0; index < order.count(); ++index) {
    const int head = order.at(index).head, ahead = head + upkeep.zeroed_heads.begin;
    CHECK(tiles_zeroed[head] == (upkeep.zeroed_heads.contains(head) ? order.tiles_per_head : 0));
    if (upkeep.zeroed_heads.contains(ahead)) ++tiles_zeroed[ahead];
  }
}

int draw_head_splits(const Problem& p) {
  const int splits = between(1, p.heads_per_kv);
  return p.heads_per_kv % splits == 0 ? splits : 1;
}

long check_backward(const Problem& p, int multiprocessors) {
  const int block = one_of({32, 48, 64, 80, 128});
  const BackwardSchedule schedule(p, 128, block, multiprocessors, draw_head_splits(p), between(0, 1));
  const auto segment_ranges = find_segment_ranges(
      p, schedule, [&](int batch, int key, int query) { return share_segment(p, batch, query, key); });
  CHECK(int64_t(segment_ranges.size()) <= count_segment_ranges(p, p.keys));
  Tally tally(p);
  int written = 0;
  std::map<int, int> next_position;  // DqSemaphore would deadlock on any other order.
  for (int index = 0; index < schedule.order.count(); ++index) {
    Tile tile = schedule.tile(p, segment_ranges.data(), index);
    tile.find_unmasked(2, Range::everything());
    CHECK(
        tile.position ==
        next_position[(tile.batch * p.kv_heads + tile.kv_head) * p.heads_per_kv + tile.query_heads.begin]++);
    CHECK(schedule.head_of(p, tile) == schedule.order.at(index).head);
    const int end_slot = tile.columns_end + tile.slot_shift, keys = key_length(p, tile.batch);
    CHECK(end_slot % 8 == 0 && end_slot <= slot_count(p.queries) && end_slot - tile.blocks * block >= 0);
    CHECK(tile.blocks >= 1 && tile.columns_end <= query_length(p, tile.batch));
    // No tile holds both live keys and padding.
    CHECK(keys == p.keys || tile.first_row >= keys || tile.first_row + 128 <= keys);
    for (int row = 0; row < 128; ++row) {
      const int key = tile.first_row + row;
      for (int query_head = tile.query_heads.begin; query_head < tile.query_heads.end; ++query_head) {
        written += key >= 0 && key < p.keys;
        for_each_kept(
            tile, key, tile.unmasked[row / 64], block,
            [&](int query) { return share_segment(p, tile.batch, query, key); },
            [&](int query) { tally.use(tile, query_head, query, key); });
      }
    }
  }
  CHECK(written == p.batch * p.heads() * p.keys);
  return tally.check();
}

}  // namespace

int main() {
  long visible = 0;
  for (trial = 0; trial < 600; ++trial) {
    const bool decode = trial % 4 == 0;
    Problem p{};
    p.batch = between(1, 2), p.kv_heads = between(1, 2), p.heads_per_kv = one_of({1, 1, 2, 3, 4});
    p.queries = decode ? between(1, 8) : one_of({1, 64, 128, 192, between(1, 400), between(1, 400)});
    p.keys = decode ? between(1, 3000) : one_of({1, 128, p.queries, between(1, 400)});
    p.key_dim = p.value_dim = one_of({64, 256, 1 << 14});  // The last overflows L2.
    p.window_left = one_of({-1, -1, 0, between(0, 300), (1 << 30) - 1});
    p.window_right = one_of({-1, 0, 0, between(0, 300), (1 << 30) - 1});
    std::vector<int32_t> bounds;
    for (int batch = 0; batch < p.batch; ++batch) {
      const int32_t row[] = {one_of({p.queries, between(-2, p.queries + 2), INT32_MAX}),
                             one_of({p.keys, between(-2, p.keys + 2), between(0, p.keys), 0}),
                             one_of({0, 0, p.keys - p.queries, between(-400, 400), INT32_MIN, INT32_MAX})};
      for (int head = 0; head < p.kv_heads; ++head) bounds.insert(bounds.end(), row, row + 3);
    }
    if (between(0, 2)) p.bounds = bounds.data();
    const auto query_ids = draw_segments(p, p.queries);
    const auto key_ids = p.queries == p.keys && between(0, 1) ? query_ids : draw_segments(p, p.keys);
    if (trial % 3 == 0) p.query_segments = query_ids.data(), p.key_segments = key_ids.data();
    const int multiprocessors = one_of({1, 3, 132});
    visible += decode ? check_decode(p) : check_forward(p, multiprocessors);
    visible += check_backward(p, multiprocessors);
    p.batch = between(1, 200);
    check_upkeep(BackwardSchedule(p, 128, 64, multiprocessors, draw_head_splits(p), between(0, 1)).order,
                 multiprocessors);
  }
  CHECK(exact_ranges > 30 && loose_ranges > 30);
  std::printf("%ld visible pairs\n", visible);
}

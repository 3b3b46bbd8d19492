// Checks attention's bands, tile schedules and lists of blocks against brute force on seeded random problems.
// Prints how many visible pairs it checked.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <vector>

#include "attention/forward/fp8/params.h"
#include "attention/schedule/decode.h"
#include "attention/schedule/forward.h"
#include "attention/workspace.h"

using namespace jfa::attention;

namespace {

int trial;
#define CHECK(condition)                                                            \
  do {                                                                              \
    if (!(condition)) {                                                             \
      std::fprintf(stderr, "trial %d, line %d: %s\n", trial, __LINE__, #condition); \
      std::exit(1);                                                                 \
    }                                                                               \
  } while (false)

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

// With bitmap n above 1, a block shows the pairs whose indices sum to a multiple of n.
bool mask_shows(const Problem& p, int batch, int head, int query, int key) {
  const Pairwise& table = p.mask.blocks;
  if (!table.data) return true;
  const int32_t bitmap = static_cast<const int32_t*>(
      table.data)[batch * table.batch_strides[0] + head / p.heads_per_kv * table.kv_head_stride +
                  head % p.heads_per_kv * table.query_head_stride + query / 64 * table.query_stride +
                  key / 64 * table.key_stride];
  return bitmap != BlockMask::kEmpty && (query + key) % bitmap == 0;
}

// Each axis is broadcast or not, at random. Blocks come in runs, so that some tiles are empty or full.
std::vector<int32_t> draw_mask(Problem& p) {
  Pairwise& table = p.mask.blocks;
  int64_t size = 1;
  auto add_axis = [&](int64_t& stride, int length, bool whole) {
    stride = whole ? size : 0, size *= whole ? length : 1;
  };
  add_axis(table.key_stride, jfa::divide_up(p.keys, 64), between(0, 9));
  add_axis(table.query_stride, jfa::divide_up(p.queries, 64), between(0, 3));
  add_axis(table.query_head_stride, p.heads_per_kv, between(0, 1));
  add_axis(table.kv_head_stride, p.kv_heads, between(0, 1));
  add_axis(table.batch_strides[0], p.batch, between(0, 1));
  p.batch_axes = 1, p.batch_shape[0] = p.batch;
  std::vector<int32_t> blocks;
  while (int64_t(blocks.size()) < size)
    blocks.insert(blocks.end(), one_of({1, 3, 30}), one_of({0, 0, 1, 1, 2, 3}));
  return blocks;
}

int whole_ranges, ranges_with_gaps, skipped_blocks, full_blocks, second_parts;

// What segment_ranges.cuh finds on the device, from the definition of `SegmentRange`. `match` takes a batch,
// row and column.
template <class Schedule, class Match>
std::vector<SegmentRange> find_segment_ranges(const Problem& p, const Schedule& schedule, Match match) {
  std::vector<SegmentRange> segment_ranges;
  // Any start within its cell must serve.
  std::vector<int> starts{0};
  for (int position = 1, phase = 0; position <= schedule.positions; ++position) {
    if (schedule.parts > 1 && between(0, 1)) phase = between(0, schedule.tile_rows - 1);
    starts.push_back(position * schedule.tile_rows + phase);
  }
  for (int i = 0; p.query_segments && i < p.batch * schedule.positions * schedule.parts; ++i) {
    const int batch = i / schedule.parts / schedule.positions,
              position = i / schedule.parts % schedule.positions;
    const Band band = schedule.band(p, batch);
    const RowPlacement placed = place_rows<Schedule::kRowsAreKeys>(
        starts[position], starts[position + 1], i % schedule.parts, schedule.first_row(p, band, 0),
        schedule.tile_rows, Schedule::kRowsAreKeys ? p.keys : p.queries);
    second_parts += placed.has_second_part;
    const int first_row = placed.first_row;
    const Range rows = band.rows & placed.own_rows, columns = band.seen_by_any(rows);
    SegmentRange range{placed, {0, 0}, {Range::everything(), Range::everything(), Range::everything()}};
    for (int row = rows.begin; row < rows.end; ++row) {
      Range& own = range.of_row[row - first_row];
      int matches = 0;
      for (int column = columns.begin; column < columns.end; ++column) {
        if (match(batch, row, column)) own = {matches++ ? own.begin : column, column + 1};
      }
      range.has_gaps |= matches < own.size();
      range.common[(row - first_row) / 64] = range.common[(row - first_row) / 64] & own;
      if (matches == 0) continue;
      range.columns = range.columns.empty() ? own
                                            : Range{std::min(own.begin, range.columns.begin),
                                                    std::max(own.end, range.columns.end)};
    }
    range.is_uniform =
        std::ranges::all_of(range.common, [&](Range common) { return common.contains(range.columns); });
    segment_ranges.push_back(range);
    if (!range.columns.empty()) ++(range.has_gaps ? ranges_with_gaps : whole_ranges);
  }
  return segment_ranges;
}

// A workspace as the kernels before the main one leave it. The tiles of a set go in any order, since only
// speed depends on it.
struct Prepared {
  std::vector<SegmentRange> ranges;
  std::vector<int> memory;
  const SegmentRange* segment_ranges;
  BlockLists block_lists;

  template <class Workspace, class Schedule, class... Args>
  static Prepared make(const Problem& p, const Schedule& schedule, std::vector<SegmentRange> ranges,
                       const Args&... args) {
    std::vector<int> memory(jfa::count_bytes<Workspace>(args...) / sizeof(int));
    const BlockLists lists = jfa::lay_out<Workspace>(memory.data(), args...).block_lists;
    for (int list = 0; lists.entries && list < lists.sets() * lists.positions; ++list) {
      Tile tile = schedule.tile(p, ranges.data(), lists.place_of(p, list));
      tile.mask_start = tile.start_in(p.mask.blocks, p);
      int *entries = lists.entries + list * lists.capacity, &length = lists.lengths[list];
      for (int n = 0; n < tile.blocks; ++n) {
        const int entry = make_entry(p, schedule, tile, n);
        if (entry != kSkipped) entries[length++] = entry;
        skipped_blocks += entry == kSkipped;
        full_blocks += entry != kSkipped && entry % 2 == 0;
      }
      if (length == 0) entries[length++] = make_hidden_entry(tile, schedule.block_columns);
      CHECK(length < lists.capacity);
    }
    for (int list = 0; lists.longest_first && list < lists.sets() * lists.positions; ++list) {
      lists.longest_first[list] = lists.positions - 1 - list % lists.positions;
    }
    if (lists.tail_heads) *lists.tail_heads = between(0, 9);
    const SegmentRange* first = ranges.data();
    return {std::move(ranges), std::move(memory), first, lists};
  }
};

bool is_visible(const Problem& p, int batch, int head, int query, int key) {
  const int32_t* bounds = p.bounds ? p.bounds + batch * p.kv_heads * 3 : nullptr;
  if (query < 0 || query >= p.queries || key < 0 || key >= p.keys) return false;
  if (bounds && (query >= bounds[0] || key >= bounds[1])) return false;
  if (!share_segment(p, batch, query, key) || !mask_shows(p, batch, head, query, key)) return false;
  const int64_t position = int64_t{query} + (bounds ? bounds[2] : 0);
  const int32_t* window = p.window ? p.window + batch * p.kv_heads * 2 : nullptr;
  if (window && (key < position - window[0] || key > position + window[1])) return false;
  return (p.window_left < 0 || key >= position - p.window_left) &&
         (p.window_right < 0 || key <= position + p.window_right);
}

// Counts how often the tiles use each (batch, head, query, key): once if it is visible, else never.
class Tally {
 public:
  explicit Tally(const Problem& p) : p_(p), uses_(p.batch * p.heads() * p.queries * p.keys) {}

  void use(const Tile& tile, int query_head, int query, int key) {
    CHECK(is_visible(p_, tile.batch, tile.kv_head * p_.heads_per_kv + query_head, query, key));
    ++uses_[((tile.batch * p_.heads() + tile.kv_head * p_.heads_per_kv + query_head) * p_.queries + query) *
                p_.keys +
            key];
  }

  long check() const {
    long visible = 0;
    for (int i = 0; i < int(uses_.size()); ++i) {
      const int row = i / p_.keys;
      CHECK(uses_[i] == is_visible(p_, row / p_.queries / p_.heads(), row / p_.queries % p_.heads(),
                                   row % p_.queries, i % p_.keys));
      visible += uses_[i];
    }
    return visible;
  }

 private:
  const Problem& p_;
  std::vector<uint8_t> uses_;
};

// Counts the pairs of a row that the kernel leaves unmasked. Only a block on an edge reads the band, the ids
// or the mask.
template <int Columns, bool RowsAreKeys>
void use_row(const Problem& p, const BlockLists& lists, const Tile& tile, int query_head, int row,
             Range unmasked, Tally& tally) {
  auto block = BlockWalk<Columns, true>::first(tile, lists);
  for (int left = tile.blocks; left > 0; --left, block = block.next(lists)) {
    if (RowsAreKeys)
      CHECK((block.first_column() + tile.slot_shift) % 8 == 0 && block.first_column() + tile.slot_shift >= 0);
    const bool on_edge = !unmasked.contains(block.columns());
    const Range kept = on_edge ? block.columns() & tile.seen_by(row) : block.columns();
    for (int column = kept.begin; column < kept.end; ++column) {
      const int query = RowsAreKeys ? column : row, key = RowsAreKeys ? row : column;
      if (on_edge && tile.compare_segments && !share_segment(p, tile.batch, query, key)) continue;
      if (block.is_partial() &&
          !mask_shows(p, tile.batch, tile.kv_head * p.heads_per_kv + query_head, query, key))
        continue;
      tally.use(tile, query_head, query, key);
    }
  }
}

template <int Columns>
long check_forward(const Problem& p, int multiprocessors) {
  const int consumers = between(1, 3);
  const ForwardRow row{.family = jfa::Family::kSm90,
                       .kind = ForwardRow::Kind::kTiled,
                       .tile_queries = 64 * consumers,
                       .block_keys = Columns};
  const ForwardSchedule schedule(p, row.family, row.tile_queries, Columns, multiprocessors);
  const auto ranges = find_segment_ranges(
      p, schedule, [&](int batch, int query, int key) { return share_segment(p, batch, query, key); });
  const auto prepared = Prepared::make<ForwardWorkspace>(p, schedule, ranges, p, row, 1);
  const bool in_fp8 = !p.has_mask() && trial % 4 == 1;
  Tally tally(p);
  int written = 0;
  for (int index = 0, part = 0; index < schedule.order.count(); index += part == 0) {
    Tile tile;
    find_tile<Features::kGeneral>(tile, p, schedule, prepared, index, part);
    part = tile.has_second_part;
    tile.find_unmasked(consumers, tile.own_rows);
    CHECK(tile.blocks >= 1 && tile.columns_end <= key_length(p, tile.batch));
    // No block is loaded in vain, but for the one of a tile that sees nothing.
    const Range seen = tile.band.seen_by_any({tile.first_row, tile.first_row + 64 * consumers});
    CHECK(tile.blocks == 1 || (tile.blocks - 1) * Columns < seen.size());
    if (in_fp8) {  // Its blocks must be among those whose values are turned.
      fp8::align_blocks(tile, row.tile_queries, Columns);
      const Range turned = make_band(p, tile.batch).seen_by_any({0, p.queries});
      for (int n = 1; n <= tile.blocks; ++n) {
        const int first = tile.columns_end - n * Columns;
        CHECK(first % Columns == 0 && (first == 0 || !(turned & Range{first, first + Columns}).empty()));
      }
    }
    for (int i = 0; i < 64 * consumers; ++i) {
      const int query = tile.first_row + i;
      if (!tile.own_rows.contains(query)) continue;
      ++written;
      use_row<Columns, false>(p, prepared.block_lists, tile, tile.query_heads.begin, query,
                              tile.unmasked[i / 64], tally);
    }
  }
  CHECK(written == p.batch * p.heads() * p.queries);
  return tally.check();
}

template <int Columns>
long check_decode(const Problem& p) {
  const ForwardRow row{.kind = ForwardRow::Kind::kDecode, .tile_queries = 64, .block_keys = Columns};
  const DecodeSchedule schedule(p, Columns, one_of({1, 2, 5, 128}));
  const auto prepared = Prepared::make<ForwardWorkspace>(p, schedule, {}, p, row, schedule.splits());
  Tally tally(p);
  for (int index = 0; index < schedule.order.count(); ++index) {
    Tile tile;
    find_tile<Features::kGeneral>(tile, p, schedule, prepared, index);
    CHECK(tile.blocks >= 1 && tile.columns_end <= key_length(p, tile.batch));
    for (int i = 0; i < 64; ++i) {
      use_row<Columns, false>(p, prepared.block_lists, tile, i % p.heads_per_kv, i / p.heads_per_kv, {0, 0},
                              tally);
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

BackwardRow fused_row(int block_queries) {
  return {.family = jfa::Family::kSm90,
          .kind = BackwardRow::Kind::kFused,
          .tile_keys = 128,
          .block_queries = block_queries};
}

int draw_head_splits(const Problem& p) {
  const int splits = between(1, p.heads_per_kv);
  return p.heads_per_kv % splits == 0 ? splits : 1;
}

template <int Columns>
long check_backward(const Problem& p, int multiprocessors) {
  const BackwardParams params{.problem = p, .reproducible = bool(between(0, 1))};
  const BackwardRow row = fused_row(Columns);
  const BackwardSchedule schedule(params, row, multiprocessors, draw_head_splits(p));
  const auto ranges = find_segment_ranges(
      p, schedule, [&](int batch, int key, int query) { return share_segment(p, batch, query, key); });
  const auto prepared =
      Prepared::make<BackwardWorkspace>(p, schedule, ranges, params, row, schedule.head_splits);
  Tally tally(p);
  int written = 0;
  std::map<int, int> next_position;
  for (int index = 0, part = 0; index < schedule.order.count(); index += part == 0) {
    Tile tile;
    find_tile<Features::kGeneral>(tile, p, schedule, prepared, index, part);
    part = tile.has_second_part;
    tile.find_unmasked(2, Range::everything());
    if (params.reproducible ||
        !p.has_mask()) {  // DqSemaphore and DqKeeper would deadlock on any other order.
      CHECK(tile.position == next_position[schedule.head_of(p, tile)]);
      next_position[schedule.head_of(p, tile)] += !tile.has_second_part;
      CHECK(schedule.head_of(p, tile) == schedule.order.at(index).head);
    }
    const int end_slot = tile.columns_end + tile.slot_shift, keys = key_length(p, tile.batch);
    CHECK(end_slot <= slot_count(p.queries));
    CHECK(tile.blocks >= 1 && tile.columns_end <= query_length(p, tile.batch));
    // No tile holds both live keys and padding.
    CHECK(keys == p.keys || tile.first_row >= keys || tile.first_row + 128 <= keys);
    for (int i = 0; i < 128; ++i) {
      const int key = tile.first_row + i;
      for (int query_head = tile.query_heads.begin; query_head < tile.query_heads.end; ++query_head) {
        written += tile.own_rows.contains(key);
        use_row<Columns, true>(p, prepared.block_lists, tile, query_head, key, tile.unmasked[i / 64], tally);
      }
    }
  }
  CHECK(written == p.batch * p.heads() * p.keys);
  return tally.check();
}

}  // namespace

int main() {
  long visible = 0;
  for (trial = 0; trial < 800; ++trial) {
    const bool decode = trial % 4 == 0;
    Problem p{};
    p.batch = between(1, 2), p.kv_heads = between(1, 2), p.heads_per_kv = one_of({1, 1, 2, 3, 4});
    p.queries = decode ? between(1, 8) : one_of({1, 64, 128, 192, between(1, 400), between(1, 400)});
    p.keys = decode ? between(1, 3000) : one_of({1, 128, p.queries, between(1, 400)});
    const bool is_packed = trial % 30 == 9;  // Long enough for aligned tiles.
    if (is_packed) p.queries = between(400, 900), p.keys = one_of({p.queries, between(400, 900)});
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
    if (between(0, 2) && !is_packed) p.bounds = bounds.data();
    const auto query_ids = draw_segments(p, p.queries);
    const auto key_ids = p.queries == p.keys && between(0, 1) ? query_ids : draw_segments(p, p.keys);
    if (trial % 3 == 0) p.query_segments = query_ids.data(), p.key_segments = key_ids.data();
    std::vector<int32_t> windows;
    for (int batch = 0; batch < p.batch; ++batch) {
      const int32_t sides[] = {one_of({INT32_MAX, between(-50, 300)}),
                               one_of({0, INT32_MIN, between(-50, 300)})};
      for (int head = 0; head < p.kv_heads; ++head) windows.insert(windows.end(), sides, sides + 2);
    }
    if (trial % 7 == 0) p.window = windows.data();
    auto blocks = trial % 5 < 2 ? draw_mask(p) : std::vector<int32_t>();
    p.mask.blocks.data = blocks.data();

    const int multiprocessors = one_of({1, 3, 132});
    constexpr std::array kDecodes{check_decode<48>, check_decode<96>, check_decode<112>};
    constexpr std::array kForwards{check_forward<48>, check_forward<128>, check_forward<208>};
    constexpr std::array kBackwards{check_backward<32>, check_backward<48>, check_backward<64>,
                                    check_backward<128>};
    visible += decode ? kDecodes[between(0, 2)](p) : kForwards[between(0, 2)](p, multiprocessors);
    visible += kBackwards[between(0, 3)](p, multiprocessors);
    p.batch = between(1, 200);
    check_upkeep(BackwardSchedule({.problem = p, .reproducible = bool(between(0, 1))}, fused_row(64),
                                  multiprocessors, draw_head_splits(p))
                     .order,
                 multiprocessors);
  }
  CHECK(whole_ranges > 30 && ranges_with_gaps > 30 && skipped_blocks > 300 && full_blocks > 300 &&
        second_parts > 30);
  std::printf("%ld visible pairs\n", visible);
}

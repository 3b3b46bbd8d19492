// Checks paged attention's schedule against brute force: every row meets each key that it sees in exactly one
// tile, no tile reads a key that no query sees, and the list and the partial results fit their workspace.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <vector>

#include "paged/schedule.h"

using namespace jfa;
using namespace jfa::paged;

#define CHECK(condition)                                                 \
  if (!(condition)) {                                                    \
    std::fprintf(stderr, "line %d: failed: %s\n", __LINE__, #condition); \
    std::exit(1);                                                        \
  }

// As list.cuh makes it: the split sequences first.
std::vector<Entry> list_entries(const Params& p, const Schedule& schedule) {
  int64_t work = 0;
  for (int n = 0; n < p.sequences; ++n) {
    if (p.serves(p.sequence(n))) work += schedule.positions(p.sequence(n)) * schedule.blocks(p.sequence(n));
  }
  std::vector<Entry> entries;
  for (const bool is_split : {true, false}) {
    for (int n = 0; n < p.sequences; ++n) {
      const Sequence sequence = p.sequence(n);
      const int splits = schedule.count_splits(schedule.blocks(sequence), schedule.split_blocks(work));
      if (!p.serves(sequence) || (splits > 1) != is_split) continue;
      entries.insert(entries.end(), splits * schedule.positions(sequence), {n, int(entries.size()), splits});
    }
    CHECK(int(entries.size()) <= (is_split ? schedule.most_split_entries : schedule.most_entries));
  }
  return entries;
}

// Returns how many tiles there were.
int check(const Params& p, const Schedule& schedule) {
  const std::vector<Entry> entries = list_entries(p, schedule);
  const int tiles = entries.size() * schedule.groups;
  std::vector<std::vector<Range>> seen(p.tokens * p.heads());  // By split.
  std::vector<int> first_slots(seen.size());
  std::set<int> slots;
  for (int index = 0; index < tiles; ++index) {
    const Tile tile = schedule.tile(p, entries[index / schedule.groups], index);
    const Range blocks{tile.first_key, tile.first_key + tile.blocks * schedule.block_keys};
    CHECK(tile.blocks > 0 && tile.rows > 0 && tile.first_key % schedule.copy_keys == 0);
    CHECK(tile.keys.empty() || (blocks & Range{tile.of.first_key(), tile.of.keys}).contains(tile.keys));
    CHECK(tile.splits == 1 || tile.slot < schedule.most_split_entries * schedule.groups);
    CHECK(tile.slot >= 0 && slots.insert(tile.slot).second);
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      const int query = row / schedule.packed, head = tile.first_head + row % schedule.packed;
      const int at = (tile.of.first_row + query) * p.heads() + head;
      CHECK(query < tile.of.queries && head / p.heads_per_kv == tile.kv_head);
      if (seen[at].empty()) seen[at].assign(tile.splits, {-1, -1}), first_slots[at] = tile.slot - tile.split;
      CHECK(seen[at][tile.split].begin == -1 && first_slots[at] + tile.split == tile.slot);
      seen[at][tile.split] = tile.seen_by_all(query, query);
    }
  }

  for (int n = 0; n < p.sequences; ++n) {
    const Sequence sequence = p.sequence(n);
    for (int row = 0; row < sequence.queries * p.heads(); ++row) {
      const auto& splits = seen[sequence.first_row * p.heads() + row];
      const int position = sequence.keys - sequence.queries + row / p.heads();
      CHECK(splits.empty() != p.serves(sequence));
      int next = larger(position - sequence.window, 0);
      for (const Range keys : splits) {
        CHECK(keys.begin != -1 && (keys.empty() || keys.begin == next));
        next += keys.size();
      }
      CHECK(splits.empty() || next == larger(position + 1, 0));
    }
  }
  return tiles;
}

int main() {
  std::mt19937 random;
  auto pick = [&](std::initializer_list<int> choices) { return choices.begin()[random() % choices.size()]; };
  int64_t tiles = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Params p{};
    p.sequences = pick({1, 2, 7}), p.kv_heads = pick({1, 3}), p.heads_per_kv = pick({1, 4, 6, 7, 71});
    p.page_size = pick({16, 48, 256}), p.table_width = pick({1, 30, 3000});
    p.window = pick({-1, 0, 100, 5000, kMaxKeys, kMaxKeys}), p.fewest_queries = pick({1, 1, 17});
    std::vector<int32_t> lengths, starts{pick({-3, 0, 2})};
    for (int n = 0; n < p.sequences; ++n) {
      lengths.push_back(pick({INT32_MIN, INT32_MAX, int(random() % 300), int(random() % p.capacity())}));
      starts.push_back(starts.back() + pick({0, 1, int(random() % 40), int(random() % 300)}));
    }
    p.tokens = larger(starts.back() + pick({-2, 0, 50}), 1);
    p.lengths = lengths.data(), p.query_starts = starts.data();
    const Row row{
        .family = Family(pick({0, 1})), .tile_rows = pick({64, 128}), .block_keys = pick({48, 128})};
    tiles += check(p, Schedule(p, row, pick({1, 20, 132})));
  }
  std::printf("%lld tiles\n", static_cast<long long>(tiles));
}

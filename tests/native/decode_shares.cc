// Checks decoding's shares against brute force: each visible pair is in one piece, the combine finds the
// pieces of every cut tile, and the teams have equal work. Prints the number of pairs.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "attention/decode/shares.h"

using namespace jfa;
using namespace jfa::attention;

#define CHECK(...)                                                 \
  if (!(__VA_ARGS__)) {                                            \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, #__VA_ARGS__); \
    std::exit(1);                                                  \
  }

std::mt19937 generator;
int between(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }
int one_of(std::initializer_list<int> values) { return values.begin()[between(0, values.size() - 1)]; }

// A sequence by the definition.
struct Expected {
  int queries, live_queries;
  int64_t length, offset, left, right;

  bool sees(int query, int key) const {
    return query < live_queries && key < length && query + offset - left <= key &&
           key <= query + offset + right;
  }
};

long check(const DecodeParams& params, const Shares& shares, const std::vector<Expected>& sequences) {
  const Problem& p = params.problem;
  int64_t line = 0;
  for (int n = 0; n < p.batch; ++n) line += shares.length_on_line(params, n);
  const ShareStart start{shares.share_length(line), line, 0, 0};

  auto name_of = [](const DecodeTile& tile) {
    return std::tuple(tile.sequence, tile.kv_head, tile.first_row);
  };
  std::map<std::tuple<int, int, int>, std::vector<Piece>> tiles;
  std::map<std::tuple<int, int, int>, std::vector<int>> combined_slots;
  std::set<int> slots;
  for (int cta = 0; cta < shares.ctas(); ++cta) {
    int blocks = 0;
    Cut cut{};
    shares.walk(params, cta, start, &cut, [&](const Piece& piece) {
      CHECK(piece.blocks > 0 && (shares.splits || piece.slot == Piece::kWhole));
      CHECK(piece.slot == Piece::kWhole ||
            (piece.slot < 2 * shares.ctas() && slots.insert(piece.slot).second));
      CHECK(!params.paging.table || piece.first_key % shares.copy_keys == 0);
      tiles[name_of(piece.tile)].push_back(piece);
      blocks += piece.blocks;
    });
    CHECK(!shares.splits || blocks <= larger<int64_t>(line / shares.count + 1, shares.fewest_blocks + 1));
    for (int n = 0; n < cut.pieces; ++n) combined_slots[name_of(cut.tile)].push_back(shares.slot(cta, n));
  }

  long pairs = 0;
  size_t tile_count = 0;
  for (int n = 0; n < p.batch; ++n) {
    const Expected& sequence = sequences[n];
    const int rows = sequence.queries * p.heads_per_kv;
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      for (int first_row = 0; first_row < rows; first_row += shares.tile_rows, ++tile_count) {
        const auto& pieces = tiles[{n, kv_head, first_row}];
        CHECK(!pieces.empty());
        std::vector<int> partial_slots;
        int end = pieces[0].first_key;
        for (const Piece& piece : pieces) {
          CHECK(piece.first_key == end && piece.is_first == (&piece == &pieces[0]));
          CHECK(piece.tile.rows == smaller(rows - first_row, shares.tile_rows));
          CHECK((piece.slot == Piece::kWhole) == (pieces.size() == 1));
          if (pieces.size() > 1) partial_slots.push_back(piece.slot);
          end += piece.blocks * shares.block_keys;
        }
        CHECK(partial_slots == combined_slots[{n, kv_head, first_row}]);

        const Piece& piece = pieces[0];
        CHECK(piece.keys.empty() ||
              (Range{piece.first_key, end}.contains(piece.keys) && piece.keys.end <= p.keys));
        for (int row : {first_row, first_row + piece.tile.rows - 1}) {
          for (int key = 0, query = row / p.heads_per_kv; key < p.keys; ++key) {
            const bool sees = sequence.sees(query, key);
            CHECK(piece.band.seen_by(query).contains(key) == sees);
            CHECK(sees ? piece.keys.contains(key) : !piece.unmasked.contains(key));
            pairs += sees;
          }
        }
        // The pages of other keys may be gone.
        for (int key : {piece.keys.begin, piece.keys.end - 1}) {
          bool is_seen = piece.keys.empty();
          for (int query = 0; query < sequence.queries; ++query) is_seen |= sequence.sees(query, key);
          CHECK(is_seen);
        }
      }
    }
  }
  CHECK(tiles.size() == tile_count);
  return pairs;
}

int main() {
  constexpr int64_t kOpen = int64_t{1} << 40;
  long pairs = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const bool is_paged = trial % 2;
    DecodeParams params{};
    Problem& p = params.problem;
    p.batch = between(1, 9), p.kv_heads = between(1, 4), p.heads_per_kv = one_of({1, 4, 7, 71});
    p.queries = one_of({1, 2, between(1, 20)});
    p.keys = between(1, 2000);
    p.window_left = one_of({-1, -1, between(0, 700)});
    p.window_right = is_paged ? 0 : one_of({-1, 0, between(0, 100)});

    std::vector<int32_t> bounds(p.batch * p.kv_heads * 3), lengths, starts{between(0, 2)};
    std::vector<Expected> sequences;
    for (int n = 0; n < p.batch; ++n) {
      const int raw = one_of({0, -3, INT32_MAX, between(0, p.keys), between(0, p.keys), between(0, p.keys)});
      const int length = clamped(raw, 0, p.keys), queries = one_of({p.queries, between(0, p.queries + 1)});
      const int offset = is_paged ? length - queries : one_of({length - queries, between(-50, p.keys)});
      lengths.push_back(raw);
      starts.push_back(starts.back() + queries);
      std::ranges::copy(std::initializer_list<int>{queries, raw, offset}, &bounds[n * p.kv_heads * 3]);
      sequences.push_back({!is_paged              ? p.queries
                           : queries <= p.queries ? queries
                                                  : 0,
                           queries, length, offset, p.window_left < 0 ? kOpen : p.window_left,
                           p.window_right < 0 ? kOpen : p.window_right});
    }
    const int32_t unread_table = 0;
    if (is_paged) {
      params.paging = {.table = &unread_table,
                       .lengths = lengths.data(),
                       .query_starts = starts.data(),
                       .page_size = 16 * between(1, 20),
                       .tokens = starts.back() + between(0, 2)};
    } else {
      p.bounds = bounds.data();
    }
    const DecodeRow row{.tile_rows = one_of({64, 128}), .block_keys = one_of({64, 128})};
    pairs +=
        check(params, Shares(params, row, between(1, 5), one_of({1, 3, 16, 66}), between(0, 3)), sequences);
  }
  std::printf("%ld pairs\n", pairs);
}

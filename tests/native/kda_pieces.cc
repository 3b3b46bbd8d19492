// Runs the three steps of kda/pieces.h on a recurrence of scalars, and compares with one scan of each row.
// Prints how many tokens it compared.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "kda/piece_counts.h"

using namespace jfa::kda;
using Floats = std::vector<float>;

static std::mt19937 generator(0);
static long compared = 0;

static void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", what);
  std::exit(1);
}

// Small integers, so that float32 is exact.
static Floats draw(size_t count, std::initializer_list<float> values) {
  Floats x(count);
  for (float& value : x) value = values.begin()[generator() % values.size()];
  return x;
}

// A token takes the state s to m s + z, in either direction.
struct Rows {
  Params p;
  Direction direction;
  Floats m = draw(p.batch * p.heads * p.length, {-1, 1}), z = draw(m.size(), {-2, 1, 3});

  float scan(const Piece& piece, float state, bool has_values, Floats* seen = nullptr) const {
    for (int n = 0; n < piece.end - piece.begin; ++n) {
      const int t = direction == Direction::kForward ? piece.begin + n : piece.end - 1 - n;
      const int at = (piece.batch * p.heads + piece.head) * p.length + t;
      state = m.at(at) * state + (has_values ? z.at(at) : 0);
      if (seen) seen->at(at) += state + 0.5f;  // A token that is missed or taken twice shows.
    }
    return state;
  }

  void run(const Piece& piece, Floats* seen = nullptr) const {
    const float last = scan(piece, piece.first ? *piece.first : 0, true, seen);
    if (piece.last) *piece.last = last;
  }
};

static void check(Params p, Direction direction, bool overlaps) {
  const int heads = p.batch * p.heads, states = heads * jfa::larger(p.segments, 1);
  const Floats given = draw(states, {-5, 7});
  Floats results(states, 1e9), summaries(heads * p.pieces, 1e9), transitions = summaries;
  p.piece_transitions = transitions.data();
  if (direction == Direction::kForward) {
    p.initial_state = given.data(), p.final_state = results.data(), p.after_piece = summaries.data();
  } else {
    p.d_final_state = given.data(), p.d_initial_state = results.data(), p.d_before_piece = summaries.data();
  }

  const Rows rows{p, direction};
  Floats seen(rows.m.size()), expected = seen;
  if (overlaps && can_scan_first_early(p)) {
    p.share = Share::kFirst;
    for (int index = 0; index < heads * p.pieces; ++index)
      rows.run(scan_piece<1>(p, index, direction), &seen);
    p.share = Share::kRest;
  }
  for (int index = 0; has_summaries(p) && index < heads * p.pieces; ++index) {
    const Piece forward = summary_piece<1>(p, index, Direction::kForward);
    if (forward.transition) *forward.transition = rows.scan(forward, 1, false);
    rows.run(summary_piece<1>(p, index, direction));
  }
  for (int head = 0; has_summaries(p) && head < heads; ++head) {
    const Borders<1> borders{p, head, direction};
    for (int step = 1; step < borders.summaries(); ++step)
      *borders.left_by(step) += *borders.transition(step) * *borders.left_by(step - 1);
  }
  for (int index = 0; !p.only_summarises && index < heads * p.pieces; ++index) {
    const Piece piece = scan_piece<1>(p, index, direction);
    require(piece.begin % kPieceAlignment == 0, "a piece starts inside a chunk");
    rows.run(piece, &seen);
  }

  for (int batch = 0; batch < p.batch; ++batch) {
    for (int head = 0; head < p.heads; ++head) {
      for (int n = 0, begin = 0; n <= p.segments; ++n) {
        const bool is_last = n == p.segments, has_state = n == 0 || !is_last;
        const int end =
            is_last ? p.length : p.segment_ends[(batch * p.key_heads + head / p.group) * p.segments + n];
        const int slot = (batch * jfa::larger(p.segments, 1) + n) * p.heads + head;
        const float last = rows.scan({batch, head, begin, end}, has_state ? given[slot] : 0, true, &expected);
        require(!has_state || results[slot] == last, "a final state is wrong");
        begin = end;
      }
    }
  }
  require(p.only_summarises || seen == expected, "a token's state is wrong");
  compared += seen.size();
}

int main() {
  for (int trial = 0; trial < 2000; ++trial) {
    const auto up_to = [](int most) { return 1 + int(generator() % most); };
    Params p{};
    p.batch = up_to(3), p.key_heads = up_to(2), p.group = up_to(2), p.length = up_to(1500);
    p.heads = p.key_heads * p.group, p.only_summarises = trial % 3 == 1;
    std::vector<int32_t> ends;
    if (trial % 3 == 2) {
      p.segments = up_to(5), p.pieces = p.segments + 1;
      for (int row = 0; row < p.batch * p.key_heads; ++row) {
        for (int n = 0; n < p.segments; ++n)
          ends.push_back(up_to(p.length) / kPieceAlignment * kPieceAlignment);
        std::sort(ends.end() - p.segments, ends.end());
      }
      p.segment_ends = ends.data();
    }
    const bool overlaps = trial % 2;
    for (int pieces : piece_counts(p, {up_to(132), overlaps})) {
      p.pieces = pieces;
      check(p, Direction::kForward, overlaps), check(p, Direction::kReverse, overlaps);
    }

    // No value of an end may take a piece outside its row.
    for (int32_t& end : ends) end = int32_t(generator()) >> generator() % 32;
    for (int index = 0; index < p.batch * p.heads * p.pieces; ++index) {
      const Piece piece = tokens_of_piece(p, index);
      require(0 <= piece.begin && piece.begin <= piece.end && piece.end <= p.length,
              "a piece leaves its row");
    }
  }
  std::printf("%ld tokens\n", compared);
}

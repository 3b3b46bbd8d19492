// Which (query, key) pairs the lengths, the window and the offset leave visible: a diagonal band of a
// rectangle.
#pragma once

#include "attention/params.h"

namespace jfa::attention {

// [begin, end); empty if end <= begin.
struct Range {
  int begin, end;

  JFA_HOST_DEVICE static Range everything() { return {INT32_MIN, INT32_MAX}; }

  JFA_HOST_DEVICE bool empty() const { return end <= begin; }
  JFA_HOST_DEVICE int size() const { return larger(end - begin, 0); }
  JFA_HOST_DEVICE bool contains(int index) const { return begin <= index && index < end; }
  JFA_HOST_DEVICE bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  JFA_HOST_DEVICE Range operator&(Range other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }
};

// Rows are queries and columns are keys in the forward pass; the backward pass has them the other way round.
struct Band {
  Range rows, columns;
  Range diagonals;  // Of column - row. Never empty.

  JFA_HOST_DEVICE Band transposed() const {
    return {columns, rows, {1 - diagonals.end, 1 - diagonals.begin}};
  }

  JFA_HOST_DEVICE Range seen_by_any(Range some_rows) const {
    const Range live = some_rows & rows;
    if (live.empty()) return {0, 0};
    return columns & Range{live.begin + diagonals.begin, live.end - 1 + diagonals.end};
  }

  JFA_HOST_DEVICE Range seen_by_all(Range some_rows) const {
    if (!rows.contains(some_rows)) return {0, 0};
    return columns & Range{some_rows.end - 1 + diagonals.begin, some_rows.begin + diagonals.end};
  }

  JFA_HOST_DEVICE Range seen_by(int row) const { return seen_by_all({row, row + 1}); }
};

JFA_HOST_DEVICE const int32_t* bounds_of(const Problem& problem, int batch) {
  return problem.bounds + int64_t{batch} * problem.kv_heads * 3;
}

JFA_HOST_DEVICE int query_length(const Problem& problem, int batch) {
  return problem.bounds ? clamped(bounds_of(problem, batch)[0], 0, problem.queries) : problem.queries;
}

JFA_HOST_DEVICE int key_length(const Problem& problem, int batch) {
  return problem.bounds ? clamped(bounds_of(problem, batch)[1], 0, problem.keys) : problem.keys;
}

JFA_HOST_DEVICE int query_offset(const Problem& problem, int batch) {
  return problem.bounds ? bounds_of(problem, batch)[2] : 0;
}

JFA_HOST_DEVICE Band make_band(const Problem& problem, int batch) {
  // Diagonals -T and S already miss the rectangle, so clamping to them changes nothing and rules out
  // overflow.
  const int64_t offset = query_offset(problem, batch), lowest = -problem.queries, highest = problem.keys;
  int64_t first = problem.window_left < 0 ? lowest : offset - problem.window_left;
  int64_t last = problem.window_right < 0 ? highest : offset + problem.window_right;
  if (problem.window) {
    const int32_t* window = problem.window + int64_t{batch} * problem.kv_heads * 2;
    first = larger(first, offset - window[0]);
    last = smaller(last, offset + window[1]);
    if (last < first) first = last = highest;
  }
  return {{0, query_length(problem, batch)},
          {0, key_length(problem, batch)},
          {int(clamped(first, lowest, highest)), int(clamped(last, lowest, highest)) + 1}};
}

}  // namespace jfa::attention

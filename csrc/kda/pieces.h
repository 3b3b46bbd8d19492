// The pieces of a row, which are scanned side by side, and the states that each starts from and leaves.
//
// A piece takes its incoming state S to M S + Z. Its summary is Z, the state that it leaves when it starts
// from 0, and its transition M, the state that it leaves when it starts from the identity and all its values
// are 0. Going back, it takes dS' to M^T dS' + dZ. So a long row takes three steps, which drop no history:
//
//   1. Summarise all pieces.        summary_piece()
//   2. Chain the summaries.         chain.cuh
//   3. Scan all pieces.             scan_piece()
//
// A row's first piece is summarised from its true state and needs no M, and its last needs no summary. Where
// two kernels can run side by side, the first piece is scanned during step 1 instead, and left out of step 3.
// Segments with states of their own are pieces too, and take the third step alone.
#pragma once

#include "kda/params.h"

namespace jfa::kda {

// In tokens. Pieces start at multiples of this, and so of every kernel's chunk.
constexpr int kPieceAlignment = 64;

enum class Direction { kForward, kReverse };

enum class ScanKind {
  kForward,         // Writes `out` and `final_state`.
  kReplay,          // The same states again, for the backward pass. Writes `errors` and `states`.
  kReverse,         // Writes `solved_d_u`, `d_states` and `d_initial_state`.
  kSummary,         // Writes Z and M alone.
  kReverseSummary,  // Writes dZ alone.
};

// One piece of one head. Each state is [D, D].
struct Piece {
  int batch, head;
  int begin, end;      // Tokens. A segment may be empty, and then hands its state on.
  const float* first;  // The state, or its gradient, that the scan starts from. Null stands for 0.
  float* last;         // Where the scan's last goes, or null.
  float* transition;   // Where M goes, or null. Only a forward summary has one.
};

JFA_HOST_DEVICE bool has_summaries(const Params& p) {
  return p.only_summarises || (p.pieces > 1 && p.segments == 0);
}

// For a family whose kernels can overlap.
JFA_HOST_DEVICE bool can_scan_first_early(const Params& p) {
  return has_summaries(p) && !p.only_summarises && p.pieces > 2;
}

// The first token of piece n, for n up to `pieces`. With segments, the last piece has the tokens after them.
JFA_HOST_DEVICE int piece_start(const Params& p, int batch, int head, int n) {
  if (n == 0) return 0;
  if (n == p.pieces) return p.length;
  if (p.segments > 0) {
    const int end = p.segment_ends[(int64_t{batch} * p.key_heads + head / p.group) * p.segments + n - 1];
    return clamped(end, 0, p.length) / kPieceAlignment * kPieceAlignment;
  }
  return int64_t{divide_up(p.length, kPieceAlignment)} * n / p.pieces * kPieceAlignment;
}

// The states of one head around its pieces, as a scan in one direction meets them.
template <int Dim>
struct Borders {
  const Params& p;
  int64_t head;  // Counts [B, H].
  Direction direction;

  JFA_HOST_DEVICE bool is_reverse() const { return direction == Direction::kReverse; }
  JFA_HOST_DEVICE int piece_at(int step) const { return is_reverse() ? p.pieces - 1 - step : step; }

  // Of the whole row, or of the segment that `index` counts in [B, segments, H].
  JFA_HOST_DEVICE const float* given(int64_t index) const {
    return at(is_reverse() ? p.d_final_state : p.initial_state, index);
  }
  JFA_HOST_DEVICE float* result(int64_t index) const {
    return at(is_reverse() ? p.d_initial_state : p.final_state, index);
  }

  // What the piece of a step leaves: first its summary, and once that is chained, the true state.
  JFA_HOST_DEVICE float* left_by(int step) const {
    if (step == p.pieces - 1) return result(head);
    return at(is_reverse() ? p.d_before_piece : p.after_piece, head * p.pieces + piece_at(step));
  }
  JFA_HOST_DEVICE float* transition(int step) const {
    return at(p.piece_transitions, head * p.pieces + piece_at(step));
  }

  // How many steps are summarised and chained. A backward call that only summarises needs no states.
  JFA_HOST_DEVICE int summaries() const {
    if (!p.only_summarises) return p.pieces - 1;
    return result(head) ? p.pieces : 0;
  }

  template <class T>
  JFA_HOST_DEVICE static T* at(T* states, int64_t index) {
    return states ? states + index * (Dim * Dim) : nullptr;
  }
};

// `index` counts [B, H, pieces] here and below.
JFA_HOST_DEVICE Piece tokens_of_piece(const Params& p, int index) {
  const int n = index % p.pieces, head = index / p.pieces % p.heads, batch = index / p.pieces / p.heads;
  const int begin = piece_start(p, batch, head, n);
  return {batch, head, begin, larger(begin, piece_start(p, batch, head, n + 1)), nullptr, nullptr, nullptr};
}

// A summary scans the values only if it has a `last`, and the identity only if it has a `transition`.
template <int Dim>
JFA_HOST_DEVICE Piece summary_piece(const Params& p, int index, Direction direction) {
  const Borders<Dim> borders{p, index / p.pieces, direction};
  const int step = borders.piece_at(index % p.pieces);
  Piece piece = tokens_of_piece(p, index);
  if (step == 0) piece.first = borders.given(borders.head);
  if (step == 0 && p.share == Share::kRest) return piece;
  if (step < borders.summaries()) piece.last = borders.left_by(step);
  if (direction == Direction::kForward && (p.only_summarises || (step > 0 && step < p.pieces - 1)))
    piece.transition = borders.transition(step);
  return piece;
}

template <int Dim>
JFA_HOST_DEVICE Piece scan_piece(const Params& p, int index, Direction direction) {
  const Borders<Dim> borders{p, index / p.pieces, direction};
  const int n = index % p.pieces, step = borders.piece_at(n);
  Piece piece = tokens_of_piece(p, index);
  if (p.share == (step == 0 ? Share::kRest : Share::kFirst)) {
    piece.end = piece.begin;
  } else if (p.segments == 0) {
    piece.first = step == 0 ? borders.given(borders.head) : borders.left_by(step - 1);
    if (step == p.pieces - 1 || p.share == Share::kFirst) piece.last = borders.left_by(step);
  } else if (n < p.segments) {
    const int64_t segment = (int64_t{piece.batch} * p.segments + n) * p.heads + piece.head;
    piece.first = borders.given(segment), piece.last = borders.result(segment);
  }
  return piece;
}

}  // namespace jfa::kda

// The layout of KDA's workspace. Its size is proportional to the number of chunks in all heads.
#pragma once

#include "kda/pieces.h"
#include "kda/rows.h"
#include "kda/sm90/saved.h"
#include "runtime/workspace.h"

namespace jfa::kda {

// What a row in several pieces needs, in every family.
struct PieceWorkspace {
  float *after_piece, *d_before_piece, *transitions;

  PieceWorkspace(WorkspaceCursor& cursor, const Params& p, int dim, Pass pass) {
    const int64_t entries = has_summaries(p) ? int64_t{p.batch} * p.heads * p.pieces * dim * dim : 0;
    after_piece = cursor.take<float>(entries);
    d_before_piece = cursor.take<float>(pass == Pass::kBackward ? entries : 0);
    transitions = cursor.take<float>(entries);
  }

  void add_to(Params& p) const {
    p.after_piece = after_piece, p.d_before_piece = d_before_piece, p.piece_transitions = transitions;
  }
};

// params.h gives the shapes, and sm90/saved.h those of its family. The arrays after `matrices` are for the
// backward pass alone.
struct Workspace {
  PieceWorkspace pieces;
  float *matrices, *errors, *solved_d_u;
  uint32_t *states, *d_states;

  template <Pass Which>
  Workspace(WorkspaceCursor& cursor, const Params& p, const Row<Which>& row)
      : pieces(cursor, p, row.key_dim, Which) {
    const int dim = row.key_dim;
    const bool in_pairs = row.family == Family::kSm90;
    const int64_t chunks = int64_t{p.batch} * p.heads * (in_pairs ? 2 * sm90::pairs(p) : p.chunks());
    const int64_t backward_chunks = Which == Pass::kBackward && !p.only_summarises ? chunks : 0;
    const int64_t saved_states = in_pairs ? backward_chunks / 2 : backward_chunks;
    const int entries = in_pairs ? sizeof(sm90::ChunkMatrices) / sizeof(float) : kMatrices * kChunk * kChunk;
    const bool scans_by_head = in_pairs && p.one_decay && sm90::scans_by_head(row.dtype);
    matrices = cursor.take<float>(scans_by_head ? 0 : chunks * entries);
    errors = cursor.take<float>(backward_chunks * kChunk * dim);
    solved_d_u = cursor.take<float>(backward_chunks * kChunk * dim);
    states = cursor.take<uint32_t>(saved_states * dim * dim / 2);
    d_states = cursor.take<uint32_t>(saved_states * dim * dim / 2);
  }

  void add_to(Params& p) const {
    pieces.add_to(p);
    p.matrices = matrices, p.errors = errors, p.solved_d_u = solved_d_u;
    p.states = states, p.d_states = d_states;
  }
};

}  // namespace jfa::kda

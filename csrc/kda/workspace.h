// The layout of KDA's workspace. Its size is proportional to the number of chunks in all heads.
#pragma once

#include "kda/params.h"
#include "kda/rows.h"
#include "runtime/workspace.h"

namespace jfa::kda {

// params.h gives the shapes. All but the first are for the backward pass alone.
struct Workspace {
  float *matrices, *errors, *solved_d_u;
  uint32_t *states, *d_states;

  Workspace(WorkspaceCursor& cursor, const Params& p, int dim, Pass pass) {
    const int64_t chunks = int64_t{p.batch} * p.heads * p.chunks();
    const int64_t backward_chunks = pass == Pass::kBackward ? chunks : 0;
    matrices = cursor.take<float>(chunks * kMatrices * kChunk * kChunk);
    errors = cursor.take<float>(backward_chunks * kChunk * dim);
    solved_d_u = cursor.take<float>(backward_chunks * kChunk * dim);
    states = cursor.take<uint32_t>(backward_chunks * dim * dim / 2);
    d_states = cursor.take<uint32_t>(backward_chunks * dim * dim / 2);
  }

  void add_to(Params& p) const {
    p.matrices = matrices, p.errors = errors, p.solved_d_u = solved_d_u;
    p.states = states, p.d_states = d_states;
  }
};

}  // namespace jfa::kda

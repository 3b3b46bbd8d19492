// The layout of the workspace of paged attention's own kernels.
#pragma once

#include "paged/schedule.h"
#include "runtime/workspace.h"

namespace jfa::paged {

struct Counts {
  int tiles;
  int split_tiles;  // These are the first.
  // For Hopper. A CTA starts with the tile of its own number, and then takes number `ctas + claimed_tiles++`.
  int claimed_tiles;
  int working_ctas;  // The others take none, and leave their SMs to the decoding kernel.
};

struct Workspace {
  Counts* counts;
  Entry* entries;
  float *partial_max, *partial_sum;  // [slots, tile_rows]
  float* partial_out;                // [slots, tile_rows, value_dim], each row divided by its sum.

  Workspace(WorkspaceCursor& cursor, const Params& p, const Schedule& schedule) {
    const int64_t rows = int64_t{schedule.most_split_entries} * schedule.groups * schedule.tile_rows;
    counts = cursor.take<Counts>(1);
    entries = cursor.take<Entry>(schedule.most_entries);
    partial_max = cursor.take<float>(rows);
    partial_sum = cursor.take<float>(rows);
    partial_out = cursor.take<float>(rows * p.value_dim);
  }
};

// What every kernel of a launch is given.
struct Work {
  Params params;
  Schedule schedule;
  Workspace workspace;

  Work(const Params& p, const Row& row, int multiprocessors)
      : params(p),
        schedule(p, row, multiprocessors),
        workspace(lay_out<Workspace>(p.workspace, p, schedule)) {}

  JFA_HOST_DEVICE Tile tile(int index) const {
    return schedule.tile(params, workspace.entries[index / schedule.groups], index);
  }
};

}  // namespace jfa::paged

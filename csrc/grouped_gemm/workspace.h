// The layout of the grouped GEMM's workspace. Its size depends on G alone.
#pragma once

#include "grouped_gemm/schedule.h"
#include "runtime/workspace.h"

namespace jfa::grouped {

// The examples of a batch share it. group_starts_kernel, which writes it, does not overlap the example
// before.
struct Workspace {
  int32_t* group_starts;  // See GroupStarts.

  Workspace(WorkspaceCursor& cursor, int groups)
      : group_starts(cursor.take<int32_t>(GroupStarts::size(groups))) {}
};

}  // namespace jfa::grouped

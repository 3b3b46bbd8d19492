// Cuts a grouped product into tiles and numbers them. A tile's number is its ticket.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace jfa::grouped {

// A tile of one group's output: some rows of one strip of columns, and the range of the sum that gives them.
struct Tile {
  int group;
  int strip;
  int first_row;
  int rows;  // 0 once the tickets have run out.
  int first_term;
  int terms;
};

// Where the groups lie, as plan.cuh works it out from their sizes.
struct Plan {
  int32_t* row_edges;      // [G + 1]: group g has rows row_edges[g] to row_edges[g + 1] - 1.
  int32_t* tile_edges;     // [G + 1]: likewise for the row tiles of a product.
  int32_t* tickets_drawn;  // For a kernel whose blocks take tile after tile.

  static constexpr int64_t size(int64_t groups) { return 2 * groups + 3; }

  JFA_HOST_DEVICE Plan(int32_t* scratch, int groups)
      : row_edges(scratch), tile_edges(scratch + groups + 1), tickets_drawn(scratch + 2 * groups + 2) {}
};

struct Schedule {
  int groups;
  int strips;
  int k;
  int max_rows;  // A tile's height is a multiple of `row_unit`, up to this.
  int row_unit;
  int max_band;  // How many row tiles cross the strips together.

  JFA_HOST_DEVICE int count_row_tiles(int rows) const { return divide_up(int64_t{rows}, max_rows); }

  // No group sizes that add up to at most `m` make more tiles than this.
  int64_t most_tiles(bool outer_product, int m) const {
    const int64_t row_tiles =
        outer_product ? int64_t{groups} * count_row_tiles(k) : int64_t{m} / max_rows + smaller(groups, m);
    return row_tiles * strips;
  }

  // A problem too small to give each of `workers` a tile gets shorter tiles, and so more of them. Below 64
  // rows a tile takes no less time, since it loads as many columns.
  void spread_over(int workers, bool outer_product, int m) {
    for (int rows = max_rows - row_unit; rows >= 64; rows -= row_unit) {
      const int64_t row_tiles =
          outer_product ? int64_t{groups} * divide_up(k, rows) : m / rows + int64_t{groups};
      if (row_tiles * strips > workers) return;
      max_rows = rows;
    }
  }

  // For out[M, N], whose rows are in groups and whose sums run over K.
  JFA_HOST_DEVICE Tile product_tile(const Plan& plan, int ticket) const {
    const int position = ticket / strips;
    if (position >= plan.tile_edges[groups]) return {};
    int group = 0;  // The last whose tiles start at or before `position`, and so not an empty one.
    for (int after = groups; after - group > 1;) {
      const int middle = group + (after - group) / 2;
      (plan.tile_edges[middle] <= position ? group : after) = middle;
    }
    const int first_row = plan.row_edges[group];
    Tile tile = within_group(ticket - plan.tile_edges[group] * strips, plan.row_edges[group + 1] - first_row);
    tile.group = group;
    tile.first_row += first_row;
    tile.terms = k;
    return tile;
  }

  // For out[G, K, N], whose sums run over the group's rows. An empty group has tiles too, to write its zeros.
  JFA_HOST_DEVICE Tile outer_product_tile(const Plan& plan, int ticket) const {
    const int tiles_per_group = count_row_tiles(k) * strips;
    const int group = ticket / tiles_per_group;
    if (group >= groups) return {};
    Tile tile = within_group(ticket % tiles_per_group, k);
    tile.group = group;
    tile.first_term = plan.row_edges[group];
    tile.terms = plan.row_edges[group + 1] - tile.first_term;
    return tile;
  }

 private:
  JFA_HOST_DEVICE Tile within_group(int index, int rows) const {
    // Tickets run down a band of row tiles, then move to the next strip. The tiles in flight then share few
    // rows and few columns, which L2 can hold.
    const int row_tiles = count_row_tiles(rows);
    const int band = divide_up(row_tiles, divide_up(row_tiles, max_band));
    const int band_start = index / (band * strips) * band;
    const int band_height = smaller(band, row_tiles - band_start);
    const int in_band = index - band_start * strips;
    const int row_tile = band_start + in_band % band_height;

    // The rows are shared out evenly: 530 make tiles of 192, 176 and 162, where fixed tiles would leave a
    // thin last one that loads as many weights as the others for a fraction of the work.
    const int units = (rows - 1) / row_unit + 1;
    const int share = units / row_tiles, taller_tiles = units % row_tiles;
    Tile tile{};
    tile.strip = in_band / band_height;
    tile.first_row = (row_tile * share + smaller(row_tile, taller_tiles)) * row_unit;
    tile.rows = smaller((share + (row_tile < taller_tiles)) * row_unit, rows - tile.first_row);
    return tile;
  }
};

}  // namespace jfa::grouped

// Walks a matrix that has one scale for each block, a tile at a time.
#pragma once

#include "numbers.h"

#define LONGEST_SIDE ((i64)1 << 40)

INLINE i64 blocks_across(Grid grid) {
    return (grid.left + grid.columns + grid.block_width - 1) / grid.block_width;
}

// Whether the grid describes `size` bytes of elements that are `width` wide, and `blocks` blocks.
INLINE bool fits(IN(Grid, grid), i64 width, i64 size, i64 blocks) {
    if (COUNT(grid) != 1 || width < 0) return false;
    i64 sides[] = {grid->rows, grid->columns, grid->block_height, grid->block_width};
    EACH(i, 4) if (sides[i] < 1 || sides[i] > LONGEST_SIDE) return false;
    if (!lies_inside(grid->top, 1, grid->block_height)) return false;
    if (!lies_inside(grid->left, 1, grid->block_width)) return false;
    i64 down = (grid->top + grid->rows + grid->block_height - 1) / grid->block_height;
    return times(times(grid->rows, grid->columns), width) == size &&
           times(down, blocks_across(*grid)) == blocks;
}

// Up to TILE elements of one row.
typedef struct {
    i64 first, length;  // in elements, from the start of the matrix
    i64 block;          // of the first element
    i64 in_block;       // how many elements of the row lie in that block from there on
} Tile;

INLINE Tile tile_at(Grid grid, i64 row, i64 column) {
    i64 row_of_blocks = (grid.top + row) / grid.block_height, on_grid = grid.left + column;
    return (Tile){
        .first = row * grid.columns + column,
        .length = least(TILE, grid.columns - column),
        .block = row_of_blocks * blocks_across(grid) + on_grid / grid.block_width,
        .in_block = grid.block_width - on_grid % grid.block_width,
    };
}

#define EACH_TILE(grid, row, column) \
    EACH(row, (grid).rows) for (i64 column = 0; column < (grid).columns; column += TILE)

// The elements `start` to `stop` of a tile that lie in the block `block`.
#define EACH_BLOCK(grid, tile)                                                       \
    for (i64 block = tile.block, start = 0, stop = least(tile.in_block, tile.length); \
         start < tile.length;                                                        \
         block++, start = stop, stop = least(stop + (grid).block_width, tile.length))

#define STRIDE 16  // `spread` writes whole strides, and so up to STRIDE - 1 numbers past a tile

// Gives each element of a tile the number of its block.
INLINE void spread(Grid grid, Tile tile, const float *restrict per_block, float *restrict out) {
    if (grid.block_width == 1) {
        memcpy(out, per_block + tile.block, tile.length * sizeof(float));
        return;
    }
    EACH_BLOCK(grid, tile) {
        for (i64 at = start; at < stop; at += STRIDE) EACH(i, STRIDE) out[at + i] = per_block[block];
    }
}

// Turns codes and their blocks' scales into numbers.

#include "grid.h"

// Sets `out` to (the meaning of a code - its block's zero) * its block's scale, rounded once.
// Without `meanings` the codes are E4M3. `zeros` may be empty. Returns whether a product overflows.
i64 dequantize(IN(Grid, grid), IN(byte, codes), IN(float, meanings), IN(float, scales),
               IN(float, zeros), OUT(byte, out), i64 type) {
    i64 last_code = COUNT(meanings) - 1;
    if (!fits(grid, grid_size, width_of(type), out_size, COUNT(scales)) ||
        codes_size != out_size / width_of(type) || (zeros_size && zeros_size != scales_size))
        return REFUSED;
    bool overflows = false;
    float numbers[TILE], per_element[TILE + STRIDE];
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        if (last_code < 0)
            load(E4M3, codes + tile.first, tile.length, numbers);
        else
            EACH(i, tile.length) numbers[i] = meanings[codes[tile.first + i] & last_code];
        if (zeros_size) {
            spread(*grid, tile, zeros, per_element);
            EACH(i, tile.length) numbers[i] -= per_element[i];
        }
        spread(*grid, tile, scales, per_element);
        EACH(i, tile.length) numbers[i] *= per_element[i];
        overflows |= store(type, numbers, tile.length, out + tile.first * width_of(type));
    }
    return overflows;
}

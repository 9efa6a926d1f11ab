// Quantizes and dequantizes a matrix that has one scale for each block.
//
// The order of the operations decides the bytes, so no expression here may be simplified.

#include "numbers.h"

#define LONGEST_SIDE ((i64)1 << 40)
#define E4M3_LARGEST 448.0f

static i64 blocks_across(Grid grid) {
    return (grid.left + grid.columns + grid.block_width - 1) / grid.block_width;
}

// Whether the grid describes `size` bytes of elements that are `width` wide, and `blocks` blocks.
static bool fits(IN(Grid, grid), i64 width, i64 size, i64 blocks) {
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
    EACH_BLOCK(grid, tile) {
        for (i64 at = start; at < stop; at += STRIDE) EACH(i, STRIDE) out[at + i] = per_block[block];
    }
}

// Sets `maxima` to the largest magnitude in each block. NaN counts as larger than Inf.
i64 find_maxima(IN(Grid, grid), IN(byte, weights), i64 type, OUT(float, maxima)) {
    if (!fits(grid, grid_size, width_of(type), weights_size, COUNT(maxima))) return REFUSED;
    memset(maxima, 0, maxima_size);
    float numbers[TILE];
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        load(type, weights + tile.first * width_of(type), tile.length, numbers);
        EACH_BLOCK(*grid, tile) {
            int32_t most = magnitude(maxima[block]);
#pragma clang loop interleave_count(2)
            for (i64 i = start; i < stop; i++)
                most = magnitude(numbers[i]) > most ? magnitude(numbers[i]) : most;
            maxima[block] = from_bits(most);
        }
    }
    return 0;
}

// Divides as torch does in `type`, which rounds the quotients to that type.
INLINE void divide(i64 type, const float *numbers, const float *by, i64 count, float *restrict out) {
    switch (type) {
    case F16:
        EACH(i, count) out[i] = (__fp16)(numbers[i] / by[i]);
        break;
    case BF16:
        EACH(i, count) out[i] = from_bits(round_to_bf16(numbers[i] / by[i]) << 16);
        break;
    default:
        EACH(i, count) out[i] = numbers[i] / by[i];
    }
}

// Clamps `numbers` and rounds them in place to fp8's values, and stores their codes.
// The CPU does the rounding: a number is added whose last bit is worth as much as the code's.
INLINE void encode_e4m3(float *restrict numbers, i64 count, byte *restrict codes) {
    const int32_t least_exponent = 127 - 6, largest = magnitude(E4M3_LARGEST);
    EACH(i, count) {
        uint32_t sign = bits_of(numbers[i]) & SIGN;
        int32_t size = magnitude(numbers[i]) < largest ? magnitude(numbers[i]) : largest;
        int32_t exponent = size >> 23 > least_exponent ? size >> 23 : least_exponent;
        // The low byte of `magic` is the first code that has the number's exponent.
        float magic = from_bits((exponent + 20) << 23 | (exponent - least_exponent) << 3);
        float sum = from_bits(size) + magic;
        codes[i] = (byte)(bits_of(sum) | sign >> 24);
        numbers[i] = from_bits(bits_of(sum - magic) | sign);
    }
}

// Adds the squares of the errors to `squares[0]`, and the squares of the weights to `squares[1]`.
INLINE void add_squares(const float *weights, const float *restored, i64 count, double *squares) {
#pragma clang fp reassociate(on)
    float errors = 0, sizes = 0;
    EACH(i, count) {
        errors += (restored[i] - weights[i]) * (restored[i] - weights[i]);
        sizes += weights[i] * weights[i];
    }
    squares[0] += errors;
    squares[1] += sizes;
}

// Sets `codes` to the weights over their block's factor, or times that factor if `multiplies`.
i64 quantize(IN(Grid, grid), IN(byte, weights), i64 type, IN(float, factors), i64 multiplies,
             OUT(byte, codes), OUT(double, squares)) {
    if (!fits(grid, grid_size, width_of(type), weights_size, COUNT(factors)) ||
        codes_size != weights_size / width_of(type) || COUNT(squares) != 2)
        return REFUSED;
    float numbers[TILE], factor[TILE + STRIDE], scaled[TILE];
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        load(type, weights + tile.first * width_of(type), tile.length, numbers);
        spread(*grid, tile, factors, factor);
        if (multiplies)  // a zero stays zero under an infinite factor
            EACH(i, tile.length) scaled[i] = numbers[i] * (numbers[i] == 0 ? 1 : factor[i]);
        else
            divide(type, numbers, factor, tile.length, scaled);
        encode_e4m3(scaled, tile.length, codes + tile.first);
        if (multiplies)
            EACH(i, tile.length) scaled[i] /= factor[i];
        else
            EACH(i, tile.length) scaled[i] *= factor[i];
        add_squares(numbers, scaled, tile.length, squares);
    }
    return 0;
}

// Sets `out` to (the meaning of a code - its block's zero) * its block's scale, rounded once.
// Without `meanings` the codes are E4M3. `zeros` may be empty. Returns whether a product overflows.
i64 dequantize(IN(Grid, grid), IN(byte, codes), IN(float, meanings), IN(float, scales),
               IN(float, zeros), OUT(byte, out), i64 type) {
    i64 last_code = COUNT(meanings) - 1;
    if (!fits(grid, grid_size, width_of(type), out_size, COUNT(scales)) || type == E4M3 ||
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

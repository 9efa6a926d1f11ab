// Turns weights into codes, given a scale for each block.
//
// The order of the operations decides the bytes, so no expression here may be simplified.

#include "grid.h"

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

// Rounds `numbers` in place, as if they had been computed in `type`.
INLINE void round_to(i64 type, float *numbers, i64 count) {
    if (type == F16) EACH(i, count) numbers[i] = (__fp16)numbers[i];
    if (type == BF16) EACH(i, count) numbers[i] = from_bits(round_to_bf16(numbers[i]) << 16);
}

// Clamps `numbers` and rounds them in place to the nearest values of `kind`. Sets a code for each.
INLINE void encode(i64 kind, float *restrict numbers, i64 count, byte *restrict codes) {
    if (kind == FLOAT8) EACH(i, count) codes[i] = encode_float(E4M3_FORM, numbers + i);
    if (kind == FLOAT4) EACH(i, count) codes[i] = encode_float(E2M1_FORM, numbers + i);
    if (kind == INT4) EACH(i, count) {
        const float magic = 0x1p23f + 8;  // its last bit is worth 1, and a code is its value plus 8
        float clamped = numbers[i] > -8 ? numbers[i] : -8;
        float sum = (clamped < 7 ? clamped : 7) + magic;
        codes[i] = (byte)bits_of(sum);
        numbers[i] = sum - magic;
    }
}

// Two codes of 4 bits share a byte, the first in the low half.
INLINE void pack(i64 kind, const byte *restrict codes, Tile tile, byte *restrict out) {
    if (kind == FLOAT8)
        memcpy(out + tile.first, codes, tile.length);
    else
        EACH(i, tile.length / 2) {
            uint16_t pair = ((const any_u16 *)codes)[i];
            out[tile.first / 2 + i] = (byte)(pair | pair >> 4);
        }
}

INLINE bool fit_codes(const Grid *grid, i64 kind, i64 size) {
    if (kind == FLOAT8) return size == grid->rows * grid->columns;
    bool is_known = kind == INT4 || kind == FLOAT4;
    return is_known && grid->columns % 2 == 0 && size == grid->rows * grid->columns / 2;
}

INLINE void add_errors(const float *weights, const float *restored, i64 count, Sums *sums) {
#pragma clang fp reassociate(on)
    float errors = 0, sizes = 0;
    EACH(i, count) {
        errors += (restored[i] - weights[i]) * (restored[i] - weights[i]);
        sizes += weights[i] * weights[i];
    }
    sums->error_squared += errors, sums->weight_squared += sizes;
}

// Sets `codes` to the nearest values of the weights under `operation` with their block's factor.
i64 quantize(IN(Grid, grid), IN(byte, weights), i64 type, IN(float, factors), i64 kind,
             i64 operation, OUT(byte, codes), OUT(Sums, sums)) {
    if (!fits(grid, grid_size, width_of(type), weights_size, COUNT(factors)) ||
        !fit_codes(grid, kind, codes_size) || COUNT(sums) != 1)
        return REFUSED;
    float numbers[TILE], factor[TILE + STRIDE], scaled[TILE];
    byte unpacked[TILE];
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        i64 count = tile.length;
        load(type, weights + tile.first * width_of(type), count, numbers);
        spread(*grid, tile, factors, factor);
        if (operation == MULTIPLY)  // a zero stays zero under an infinite factor
            EACH(i, count) scaled[i] = numbers[i] * (numbers[i] == 0 ? 1 : factor[i]);
        else
            EACH(i, count) scaled[i] = numbers[i] / factor[i];
        if (operation == DIVIDE_IN_TYPE) round_to(type, scaled, count);
        if (operation == DIVIDE_TIES_AWAY)
            EACH(i, count) scaled[i] = from_bits(bits_of(scaled[i]) | 1);
        else if (kind == FLOAT4)  // compressed-tensors drops the sign of an exact zero
            EACH(i, count) scaled[i] += 0.0f;
        encode(kind, scaled, count, unpacked);
        pack(kind, unpacked, tile, codes);
        if (operation == MULTIPLY)
            EACH(i, count) scaled[i] /= factor[i];
        else
            EACH(i, count) scaled[i] *= factor[i];
        add_errors(numbers, scaled, count, sums);
    }
    return 0;
}

// A number from 0 up to 1, by MurmurHash3's finalizer.
INLINE float random_share(uint32_t seed, uint32_t index) {
    uint32_t hash = index * 0x9E3779B1 + seed;
    hash = (hash ^ hash >> 16) * 0x85EBCA6B;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35;
    return (float)(int32_t)((hash ^ hash >> 16) >> 8) * 0x1p-24f;
}

// Rounds away from zero with the probability of the share of `step` that a number has passed.
INLINE float round_by_chance(float number, float step, float chance) {
    float size = from_bits(magnitude(number) < magnitude(512) ? magnitude(number) : magnitude(512));
    float steps = size / step, whole = (float)(int32_t)steps;
    float rounded = (chance < steps - whole ? whole + 1 : whole) * step;
    return from_bits(bits_of(rounded) | (bits_of(number) & SIGN));
}

INLINE void add_change(const float *weights, const float *restored, const float *before,
                       const float *as_held, i64 count, Sums *sums) {
#pragma clang fp reassociate(on)
    float kept = 0, changes = 0;
    EACH(i, count) {
        kept += (restored[i] - before[i]) * (weights[i] - as_held[i]);
        changes += (weights[i] - as_held[i]) * (weights[i] - as_held[i]);
    }
    sums->kept_times_change += kept, sums->change_squared += changes;
}

// Sets `codes` so that a weight's expected value stays what it is, however little it has moved from
// `before`. A weight that equals `before` in its own type has not moved, and gets the nearest code.
// If `before` is empty, the nearest values stand in for it.
i64 quantize_stochastically(IN(Grid, grid), IN(byte, weights), i64 type, IN(float, scales),
                            i64 kind, IN(float, before), IN(Dither, dither), OUT(byte, codes),
                            OUT(Sums, sums)) {
    if (!fits(grid, grid_size, width_of(type), weights_size, COUNT(scales)) ||
        !fit_codes(grid, kind, codes_size) || COUNT(sums) != 1 || COUNT(dither) != 1 ||
        (before_size && COUNT(before) != weights_size / width_of(type)))
        return REFUSED;
    float numbers[TILE], scale[TILE + STRIDE], scaled[TILE], earlier[TILE], as_held[TILE];
    byte unpacked[TILE];
    FloatForm form = kind == FLOAT8 ? E4M3_FORM : E2M1_FORM;
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        i64 count = tile.length;
        load(type, weights + tile.first * width_of(type), count, numbers);
        spread(*grid, tile, scales, scale);
        EACH(i, count) earlier[i] = numbers[i] / scale[i];
        encode(kind, earlier, count, unpacked);
        EACH(i, count) earlier[i] *= scale[i];
        Sums of_nearest = {0};
        add_errors(numbers, earlier, count, &of_nearest);
        sums->nearest_error_squared += of_nearest.error_squared;
        if (before_size) memcpy(earlier, before + tile.first, count * sizeof(float));
        memcpy(as_held, earlier, count * sizeof(float));
        round_to(type, as_held, count);
        uint32_t first = (uint32_t)dither->first + (uint32_t)row * (uint32_t)dither->pitch;
        EACH(i, count) {
            bool has_moved = numbers[i] != as_held[i];
            float exact = (has_moved ? numbers[i] : earlier[i]) / scale[i];
            float step = kind == INT4 ? 1 : step_at(form, exact);
            float chance = random_share((uint32_t)dither->seed, first + (uint32_t)(column + i));
            scaled[i] = has_moved ? round_by_chance(exact, step, chance) : exact;
        }
        encode(kind, scaled, count, unpacked);
        pack(kind, unpacked, tile, codes);
        EACH(i, count) scaled[i] *= scale[i];
        add_errors(numbers, scaled, count, sums);
        add_change(numbers, scaled, earlier, as_held, count, sums);
    }
    return 0;
}

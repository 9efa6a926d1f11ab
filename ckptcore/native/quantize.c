// Turns weights into codes, given a scale for each block.
//
// The order of the operations decides the bytes, so no expression here may be simplified.

#include "grid.h"

// Raises `maxima` to the largest magnitudes in a tile. Their bits are ordered like the numbers.
INLINE void raise_maxima(Grid grid, Tile tile, const float *numbers, float *maxima) {
    EACH_BLOCK(grid, tile) {
        int32_t most = magnitude(maxima[block]);
#pragma clang loop interleave_count(2)
        for (i64 i = start; i < stop; i++)
            most = magnitude(numbers[i]) > most ? magnitude(numbers[i]) : most;
        maxima[block] = from_bits(most);
    }
}

// The same for bf16, which is compared without being widened.
INLINE void raise_bf16_maxima(Grid grid, Tile tile, const any_u16 *numbers, float *maxima) {
    EACH_BLOCK(grid, tile) {
        uint16_t most = (uint16_t)(bits_of(maxima[block]) >> 16);
#pragma clang loop vectorize_width(16) interleave_count(1)
        for (i64 i = start; i < stop; i++)
            most = __builtin_elementwise_max(most, (uint16_t)(numbers[i] & ~SIGN >> 16));
        maxima[block] = from_bits((uint32_t)most << 16);
    }
}

// Sets `maxima` to the largest magnitude in each block. NaN counts as larger than Inf.
i64 find_maxima(IN(Grid, grid), IN(byte, weights), i64 type, OUT(float, maxima)) {
    if (!fits(grid, grid_size, width_of(type), weights_size, COUNT(maxima))) return REFUSED;
    memset(maxima, 0, maxima_size);
    float numbers[TILE];
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        const byte *elements = weights + tile.first * width_of(type);
        if (type == BF16) {
            raise_bf16_maxima(*grid, tile, (const any_u16 *)elements, maxima);
        } else {
            load(type, elements, tile.length, numbers);
            raise_maxima(*grid, tile, numbers, maxima);
        }
    }
    return 0;
}

// Rounds a number as if it had been computed in `type`.
INLINE float rounded_to(i64 type, float number) {
    if (type == F16) return (__fp16)number;
    return type == BF16 ? from_bits(round_to_bf16(number) << 16) : number;
}

// Clamps a number, rounds it in place to the nearest value of `kind`, and returns its code.
INLINE byte encode(i64 kind, float *number) {
    if (kind != INT4) return encode_float(kind == FLOAT8 ? E4M3_FORM : E2M1_FORM, number);
    const float magic = 0x1p23f + 8;  // its last bit is worth 1, and a code is its value plus 8
    float clamped = *number > -8 ? *number : -8, sum = (clamped < 7 ? clamped : 7) + magic;
    *number = sum - magic;
    return (byte)bits_of(sum);
}

// Runs `statement` with `kind` as a constant, so that the compiler makes a loop for each kind.
#define FOR_THIS_KIND(statement)                                     \
    {                                                                \
        if (kind == FLOAT8) { const i64 kind = FLOAT8; statement; }  \
        else if (kind == INT4) { const i64 kind = INT4; statement; } \
        else { const i64 kind = FLOAT4; statement; }                 \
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

// Sets `restored` to what the `codes` stand for.
INLINE void encode_nearest(i64 kind, i64 operation, i64 type, const float *numbers,
                           const float *factors, i64 count, byte *restrict codes,
                           float *restrict restored) {
    WIDELY(i, count) {
        // A zero stays zero under an infinite factor.
        float scaled = operation != MULTIPLY ? numbers[i] / factors[i]
                                             : numbers[i] * (numbers[i] == 0 ? 1 : factors[i]);
        if (operation == DIVIDE_IN_TYPE) scaled = rounded_to(type, scaled);
        if (operation == DIVIDE_TIES_AWAY)
            scaled = from_bits(bits_of(scaled) | 1);
        else if (kind == FLOAT4)  // compressed-tensors drops the sign of an exact zero
            scaled += 0.0f;
        codes[i] = encode(kind, &scaled);
        restored[i] = operation == MULTIPLY ? scaled / factors[i] : scaled * factors[i];
    }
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
#define ENCODE(operation, type) \
    FOR_THIS_KIND(encode_nearest(kind, operation, type, numbers, factor, count, unpacked, scaled))
        if (operation == MULTIPLY) ENCODE(MULTIPLY, F32)
        else if (operation == DIVIDE_TIES_AWAY) ENCODE(DIVIDE_TIES_AWAY, F32)
        else if (operation == DIVIDE_IN_TYPE && type == BF16) ENCODE(DIVIDE_IN_TYPE, BF16)
        else if (operation == DIVIDE_IN_TYPE && type == F16) ENCODE(DIVIDE_IN_TYPE, F16)
        else ENCODE(DIVIDE, F32)
        pack(kind, unpacked, tile, codes);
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

INLINE float step_of(i64 kind, float number) {
    return kind == INT4 ? 1 : step_at(kind == FLOAT8 ? E4M3_FORM : E2M1_FORM, number);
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
    uint32_t seed = (uint32_t)dither->seed;
    EACH_TILE(*grid, row, column) {
        Tile tile = tile_at(*grid, row, column);
        i64 count = tile.length;
        load(type, weights + tile.first * width_of(type), count, numbers);
        spread(*grid, tile, scales, scale);
        FOR_THIS_KIND(WIDELY(i, count) {
            float scaled = numbers[i] / scale[i];
            encode(kind, &scaled);
            earlier[i] = scaled * scale[i];
        })
        Sums of_nearest = {0};
        add_errors(numbers, earlier, count, &of_nearest);
        sums->nearest_error_squared += of_nearest.error_squared;
        if (before_size) memcpy(earlier, before + tile.first, count * sizeof(float));
        if (type == BF16) EACH(i, count) as_held[i] = rounded_to(BF16, earlier[i]);
        else EACH(i, count) as_held[i] = rounded_to(type, earlier[i]);
        uint32_t first = (uint32_t)dither->first + (uint32_t)row * (uint32_t)dither->pitch;
        first += (uint32_t)column;
        FOR_THIS_KIND(WIDELY(i, count) {
            bool has_moved = numbers[i] != as_held[i];
            float exact = (has_moved ? numbers[i] : earlier[i]) / scale[i];
            float chance = random_share(seed, first + (uint32_t)i);
            float by_chance = round_by_chance(exact, step_of(kind, exact), chance);
            float rounded = has_moved ? by_chance : exact;
            unpacked[i] = encode(kind, &rounded);
            scaled[i] = rounded * scale[i];
        })
        pack(kind, unpacked, tile, codes);
        add_errors(numbers, scaled, count, sums);
        add_change(numbers, scaled, earlier, as_held, count, sums);
    }
    return 0;
}

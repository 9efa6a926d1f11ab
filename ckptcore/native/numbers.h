// Loads and stores a tile of numbers as fp32, with torch's rounding.
//
// The kernels are plain loops over a tile, which the compiler turns into vector instructions.
#pragma once

#include <string.h>

#include "core.h"

#define TILE 512  // elements: a few tiles of fp32 stay in the first-level cache
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (i64 i = 0; i < (count); i++)

// Tensors lie anywhere in a file, so no pointer to their elements is known to be aligned.
typedef double any_f64 __attribute__((aligned(1), may_alias));
typedef _Float16 any_f16 __attribute__((aligned(1), may_alias));
typedef uint64_t any_u64 __attribute__((aligned(1), may_alias));
typedef uint32_t any_u32 __attribute__((aligned(1), may_alias));
typedef uint16_t any_u16 __attribute__((aligned(1), may_alias));

#define SIGN 0x80000000u
#define INFINITE 0x7F800000u
#define BF16_NAN 0xFFFF  // what torch's vectorised cast makes of any NaN

INLINE uint32_t bits_of(float number) { return __builtin_bit_cast(uint32_t, number); }
INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
INLINE int32_t magnitude(float number) { return (int32_t)(bits_of(number) & ~SIGN); }

// The bytes in an element, or -1 if `type` is unknown.
INLINE i64 width_of(i64 type) {
    static const i64 widths[TYPES] = {[F64] = 8, [F32] = 4, [F16] = 2, [BF16] = 2, [E4M3] = 1};
    return 0 <= type && type < TYPES ? widths[type] : -1;
}

INLINE uint32_t round_to_bf16(float number) {
    return (bits_of(number) + 0x7FFF + (bits_of(number) >> 16 & 1)) >> 16;
}

INLINE float from_e4m3(uint32_t code) {
    int32_t size = code & 0x7F;
    uint32_t bits = size < 8 ? bits_of((float)size * 0x1p-9f) : (uint32_t)(size + (120 << 3)) << 20;
    return from_bits((size == 0x7F ? 0x7FC00000 : bits) | (code & 0x80) << 24);
}

// Returns whether a finite number became infinite.
INLINE bool load(i64 type, const byte *restrict source, i64 count, float *restrict out) {
    int overflows = 0;
    switch (type) {
    case F64:
        EACH(i, count) {
            double number = ((const any_f64 *)source)[i];
            out[i] = (float)number;
            overflows |= __builtin_isinf(out[i]) && !__builtin_isinf(number);
        }
        break;
    case F32:
        memcpy(out, source, count * 4);
        break;
    case F16:
        EACH(i, count) out[i] = ((const any_f16 *)source)[i];
        break;
    case BF16:
        EACH(i, count) out[i] = from_bits((uint32_t)((const any_u16 *)source)[i] << 16);
        break;
    case E4M3:
        EACH(i, count) out[i] = from_e4m3(source[i]);
    }
    return overflows;
}

INLINE int is_finite_from(float number, float limit) {
    return (uint32_t)(magnitude(number) - magnitude(limit)) < INFINITE - magnitude(limit);
}

// Rounds to nearest even. Returns whether a finite number became infinite.
INLINE bool store(i64 type, const float *restrict numbers, i64 count, byte *restrict out) {
    int overflows = 0;
    switch (type) {
    case F64:
        EACH(i, count)((any_f64 *)out)[i] = numbers[i];
        break;
    case F32:
        memcpy(out, numbers, count * 4);
        break;
    case F16:
        EACH(i, count) {
            ((any_f16 *)out)[i] = (_Float16)numbers[i];
            overflows |= is_finite_from(numbers[i], 65520.0f);
        }
        break;
    case BF16:
        EACH(i, count) {
            bool is_nan = magnitude(numbers[i]) > (int32_t)INFINITE;
            ((any_u16 *)out)[i] = is_nan ? BF16_NAN : round_to_bf16(numbers[i]);
            overflows |= is_finite_from(numbers[i], 0x1.FFp127f);
        }
    }
    return overflows;
}

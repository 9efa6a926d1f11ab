// Loads and stores a tile of numbers as fp32, with torch's rounding.
//
// The kernels are plain loops over a tile, which the compiler turns into vector instructions.
#pragma once

#include <string.h>

#include "core.h"

#define TILE 512  // elements: a few tiles of fp32 stay in the first-level cache
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (i64 i = 0; i < (count); i++)
// For a long chain of operations: several vectors at once hide each other's latency.
#define WIDELY(i, count) _Pragma("clang loop vectorize_width(32)") EACH(i, count)

// Tensors lie anywhere in a file, so no pointer to their elements is known to be aligned.
typedef double any_f64 __attribute__((aligned(1), may_alias));
typedef __fp16 any_f16 __attribute__((aligned(1), may_alias));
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

// The bits of the fp16 number that is 256 times smaller. The CPU widens those, subnormals too.
INLINE uint16_t e4m3_as_f16(byte code) {
    uint16_t shifted = (uint16_t)((int16_t)(int8_t)code * 128) & 0xBF80;
    return (shifted & 0x3F80) == 0x3F80 ? shifted | 0x7E00 : shifted;
}

// A floating type of a few bits. The exponent is that of an fp32 number.
typedef struct {
    int32_t mantissa_bits, least_exponent, sign_bit;
    float largest;
} FloatForm;

#define E4M3_FORM ((FloatForm){3, 127 - 6, 7, 448})
#define E2M1_FORM ((FloatForm){1, 127, 3, 6})

INLINE int32_t clamped_size(FloatForm form, float number) {
    return magnitude(number) < magnitude(form.largest) ? magnitude(number) : magnitude(form.largest);
}

// The bits of the power of two at which a number's range of evenly spaced values begins.
INLINE int32_t power_in(FloatForm form, float number) {
    int32_t power = clamped_size(form, number) & INFINITE;
    return __builtin_elementwise_max(power, form.least_exponent << 23);
}

// The distance between the two values around a number.
INLINE float step_at(FloatForm form, float number) {
    return from_bits(power_in(form, number) - (form.mantissa_bits << 23));
}

// Clamps a number, rounds it in place to nearest even, and returns its code.
// The CPU does the rounding: a number is added whose last bit is worth as much as the code's.
INLINE byte encode_float(FloatForm form, float *number) {
    uint32_t sign = bits_of(*number) & SIGN;
    int32_t power = power_in(form, *number), dropped = 23 - form.mantissa_bits;
    int32_t first_code = (power >> dropped) - (form.least_exponent << form.mantissa_bits);
    float magic = from_bits(power + (dropped << 23) + first_code);
    float sum = from_bits(clamped_size(form, *number)) + magic;
    *number = from_bits(bits_of(sum - magic) | sign);
    return (byte)(bits_of(sum) | sign >> (31 - form.sign_bit));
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
    case E4M3: {
        uint16_t halves[TILE];
        EACH(i, count) halves[i] = e4m3_as_f16(source[i]);
        EACH(i, count) out[i] = ((const any_f16 *)halves)[i] * 256.0f;
    }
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
            ((any_f16 *)out)[i] = (__fp16)numbers[i];
            overflows |= is_finite_from(numbers[i], 65520.0f);
        }
        break;
    case E4M3:  // which is only stored as a scale, and saturates
        EACH(i, count) out[i] = encode_float(E4M3_FORM, &(float){numbers[i]});
        break;
    case BF16: {
        const float limit = 0x1.FFp127f;
        int32_t most = 0;
        EACH(i, count) {
            ((any_u16 *)out)[i] = round_to_bf16(numbers[i]);
            most = magnitude(numbers[i]) > most ? magnitude(numbers[i]) : most;
        }
        EACH(i, most < magnitude(limit) ? 0 : count) {
            if (magnitude(numbers[i]) > (int32_t)INFINITE) ((any_u16 *)out)[i] = BF16_NAN;
            overflows |= is_finite_from(numbers[i], limit);
        }
    }
    }
    return overflows;
}

// Zip's CRC-32. The loop over pieces runs without Python, so it cannot call zlib-ng's.

#include <stddef.h>

#include "numbers.h"

#define POLYNOMIAL 0xEDB88320
// A blob may be read several times. A stretch is tried against this many earlier rows, so that
// the stretches of each reading are joined.
#define MOST_PASSES 4

static uint32_t table[256];

__attribute__((constructor)) static void fill_table(void) {
    EACH(i, 256) {
        uint32_t crc = (uint32_t)i;
        EACH(bit, 8) crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
        table[i] = crc;
    }
}

static uint32_t by_table(uint32_t crc, const byte *data, i64 size) {
    EACH(i, size) crc = crc >> 8 ^ table[(byte)(crc ^ data[i])];
    return crc;
}

#if defined(__PCLMUL__)
#include <cpuid.h>
#include <immintrin.h>

// A lane of 16 bytes is folded onto a later lane by two carry-less products. The factors are the
// powers of x that span the distance, plus and minus 32 bits, modulo the polynomial.
#define OVER_16_BYTES _mm_set_epi64x(0x0CCAA009E, 0x1751997D0)
#define OVER_128_BYTES _mm_set_epi64x(0x14A7FE880, 0x1E88EF372)
#define LANES 8

static bool has_wide_products;

__attribute__((constructor)) static void ask_cpu(void) {
    uint32_t a, b, c, d;
    has_wide_products = __get_cpuid_count(7, 0, &a, &b, &c, &d) && c & bit_VPCLMULQDQ;
}

INLINE __m128i lane_at(const byte *data) { return _mm_loadu_si128((const __m128i_u *)data); }

INLINE __m128i fold(__m128i lane, __m128i over) {
    return _mm_clmulepi64_si128(lane, over, 0x00) ^ _mm_clmulepi64_si128(lane, over, 0x11);
}

static void fold_rows(__m128i *restrict lanes, const byte *data, i64 rows) {
    EACH(row, rows) EACH(i, LANES) {
        lanes[i] = fold(lanes[i], OVER_128_BYTES) ^ lane_at(data + (row * LANES + i) * 16);
    }
}

__attribute__((target("vpclmulqdq"))) static void fold_rows_wide(__m128i *lanes, const byte *data,
                                                                 i64 rows) {
    __m256i pairs[LANES / 2], over = _mm256_broadcastsi128_si256(OVER_128_BYTES);
    memcpy(pairs, lanes, sizeof pairs);
    EACH(row, rows) EACH(i, LANES / 2) {
        pairs[i] = _mm256_clmulepi64_epi128(pairs[i], over, 0x00) ^
                   _mm256_clmulepi64_epi128(pairs[i], over, 0x11) ^
                   _mm256_loadu_si256((const __m256i_u *)(data + (row * LANES + 2 * i) * 16));
    }
    memcpy(lanes, pairs, sizeof pairs);
}

static uint32_t update(uint32_t crc, const byte *data, i64 size) {
    i64 rows = size / (LANES * 16), at = rows * LANES * 16;
    if (!rows) return by_table(crc, data, size);
    __m128i lanes[LANES];
    EACH(i, LANES) lanes[i] = lane_at(data + i * 16);
    lanes[0] ^= _mm_cvtsi32_si128((int)crc);
    (has_wide_products ? fold_rows_wide : fold_rows)(lanes, data + LANES * 16, rows - 1);
    __m128i last = lanes[0];
    for (i64 i = 1; i < LANES; i++) last = fold(last, OVER_16_BYTES) ^ lanes[i];
    for (; at + 16 <= size; at += 16) last = fold(last, OVER_16_BYTES) ^ lane_at(data + at);
    return by_table(by_table(0, (const byte *)&last, 16), data + at, size - at);
}

#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>

static uint32_t update(uint32_t crc, const byte *data, i64 size) {
    EACH(i, size / 8) crc = __crc32d(crc, ((const any_u64 *)data)[i]);
    return by_table(crc, data + size / 8 * 8, size % 8);
}

#else
#define update by_table
#endif

i64 checksum(IN(byte, data)) { return (uint32_t)~update(~0u, data, data_size); }

// The product of two polynomials, modulo the CRC's. The highest bit stands for 1.
static uint32_t product(uint32_t a, uint32_t b) {
    uint32_t sum = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1 ? POLYNOMIAL : 0)) sum ^= a >> 31 ? b : 0;
    return sum;
}

// The factor by which a CRC changes when `size` more bytes follow: x to the power of 8 * size.
static uint32_t shift_by(uint64_t size) {
    uint32_t factor = 1u << 31;
    for (uint32_t power = 1u << 23; size; size >>= 1, power = product(power, power))
        if (size & 1) factor = product(factor, power);
    return factor;
}

static bool continues(const StretchRow *next, const StretchRow *earlier) {
    return next->start == earlier->stop && !memcmp(next, earlier, offsetof(StretchRow, start));
}

// Joins neighbours among stretches that are sorted by blob and start. Returns how many are left.
i64 join_stretches(OUT(StretchRow, stretches)) {
    i64 kept = 0;
    uint64_t last_size = 0;
    uint32_t shift = shift_by(0);
    EACH(i, COUNT(stretches)) {
        StretchRow next = stretches[i];
        i64 at = kept - 1;
        while (at >= 0 && at >= kept - MOST_PASSES && !continues(&next, stretches + at)) at--;
        if (at < 0 || at < kept - MOST_PASSES) {
            stretches[kept++] = next;
            continue;
        }
        uint64_t size = (uint64_t)next.stop - (uint64_t)next.start;
        if (size != last_size) shift = shift_by(last_size = size);
        stretches[at].crc = product((uint32_t)stretches[at].crc, shift) ^ (uint32_t)next.crc;
        stretches[at].stop = next.stop;
    }
    return kept;
}

// Casts between floating types, and the search for NaN and Inf.

#include "numbers.h"

// Returns whether a finite number became infinite.
i64 cast(IN(byte, source), i64 from, OUT(byte, out), i64 to) {
    i64 from_width = width_of(from), to_width = width_of(to), count = source_size / from_width;
    if (from_width < 0 || to_width < 0 || times(count, to_width) != out_size)
        return REFUSED;
    bool overflows = false;
    float tile[TILE];
    for (i64 at = 0; at < count; at += TILE) {
        i64 length = least(TILE, count - at);
        overflows |= load(from, source + at * from_width, length, tile);
        overflows |= store(to, tile, length, out + at * to_width);
    }
    return overflows;
}

// The least difference is 0 if any element is bad. A minimum keeps the vectors' lanes as narrow as
// the elements, where a truth value would be widened and packed.
#define HAS_BAD(type)                                                      \
    {                                                                      \
        type mask = (type)run.mask, bad = (type)run.bad, nearest = 1;      \
        EACH(i, run.size / run.width) {                                    \
            type difference = (((const type *)data)[i] & mask) ^ bad;      \
            nearest = __builtin_elementwise_min(nearest, difference);      \
        }                                                                  \
        return nearest == 0;                                               \
    }

static bool has_bad(const byte *data, Run run) {
    switch (run.width) {
    case 1:
        HAS_BAD(byte)
    case 2:
        HAS_BAD(any_u16)
    case 4:
        HAS_BAD(any_u32)
    case 8:
        HAS_BAD(any_u64)
    }
    return false;
}

// Sets `found` to 1 for each run with a bad element, and returns the number of such runs.
i64 find_not_finite(IN(byte, data), IN(Run, runs), OUT(byte, found)) {
    if (found_size != COUNT(runs)) return REFUSED;
    i64 total = 0;
    EACH(i, found_size) {
        if (!lies_inside(runs[i].start, runs[i].size, data_size)) return REFUSED;
        total += found[i] = has_bad(data + runs[i].start, runs[i]);
    }
    return total;
}

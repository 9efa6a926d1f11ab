// What the compiled core exports. `library.py` calls these functions through ctypes.
//
// Each buffer is passed with its size in bytes, and no function touches a byte outside a buffer.
// A function returns REFUSED if its arguments do not fit its buffers.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define REFUSED (-1)

typedef int64_t i64;
typedef uint8_t byte;

// The types of numbers, as `tensors/floats.py` counts them.
enum { F64, F32, F16, BF16, E4M3, TYPES };

// A matrix that lies on a grid of blocks. Its first element is at `top` and `left` in a block.
typedef struct {
    i64 rows, columns, block_height, block_width, top, left;
} Grid;

// The kinds of codes, and the ways to scale a weight, as `tensors/kernels.py` counts them.
enum { FLOAT8, INT4, FLOAT4 };
enum { MULTIPLY, DIVIDE, DIVIDE_IN_TYPE, DIVIDE_TIES_AWAY };

// An element's random bits are a hash of `seed` and of its index in its tensor. That index is
// `first` for the matrix's first element, and grows by `pitch` from one row to the next.
typedef struct {
    i64 seed, first, pitch;
} Dither;

// Sums over the elements. The last three are only of stochastic rounding.
typedef struct {
    double error_squared, weight_squared, kept_times_change, change_squared, nearest_error_squared;
} Sums;

// Bytes of a buffer whose elements of `width` bytes must not have `bad` in the bits of `mask`.
typedef struct {
    i64 start, size, width, mask, bad;
} Run;

#define DIMS 4
#define LARGEST ((i64)1 << 56)  // of any offset or size, so that adding a few cannot overflow

typedef struct {
    i64 sizes[DIMS];
} Shape;

typedef struct {
    i64 start[DIMS], shape[DIMS];
} Box;

// A stored chunk of a tensor. Its corner is where it begins in the tensor, and may be negative.
typedef struct {
    int32_t form, file;
    i64 offset, crc, corner[DIMS];
} Chunk;

// What surrounds the elements of a stored chunk. `pattern` is an offset into a buffer that holds
// the `head + tail` expected bytes, and then a mask that is 0 for each byte that may differ.
typedef struct {
    i64 head, tail, pattern;
    i64 crc_in_tail;  // where the elements' CRC is stored, or -1
    i64 width, shape[DIMS];
} Frame;

// A box of a stored chunk, and where it goes. `target` and `steps` count bytes of the output.
typedef struct {
    i64 form, file, offset;
    i64 crc;  // of a chunk whose frame has none, or -1
    i64 start[DIMS], shape[DIMS], target, steps[DIMS];
    i64 tensor;  // for the caller's messages
} Copy;

enum {
    NOT_COPIED,
    FRAME_DIFFERS,  // and so it was not copied
    DONE,           // copied, and any CRC holds
    PARTIAL,        // copied, but the CRC is of more than was read
};

// The bytes `start` to `stop` of a blob, and their CRC. The first four fields describe the blob.
typedef struct {
    i64 file, offset, size, stored_crc, start, stop, crc, tensor;
} StretchRow;

// For a PARTIAL copy, `stretch` is what was read of its chunk's elements.
typedef struct {
    i64 status;
    StretchRow stretch;
} Outcome;

// A frame to write. The head and the tail lie at `pattern`, and the tail has the CRC in two places.
typedef struct {
    i64 head, size, tail, pattern, crc_in_tail[2];
} NewFrame;

#define IN(type, name) const type *name, i64 name##_size
#define OUT(type, name) type *name, i64 name##_size

EXPORT i64 cpu_level(void);
EXPORT i64 checksum(IN(byte, data));
EXPORT i64 join_stretches(OUT(StretchRow, stretches));
EXPORT i64 write_frames(IN(NewFrame, frames), IN(byte, patterns), IN(i64, numbers), OUT(byte, out));
EXPORT i64 cast(IN(byte, source), i64 from, OUT(byte, out), i64 to);
EXPORT i64 find_not_finite(IN(byte, data), IN(Run, runs), OUT(byte, found));
EXPORT i64 find_maxima(IN(Grid, grid), IN(byte, weights), i64 type, OUT(float, maxima));
EXPORT i64 quantize(IN(Grid, grid), IN(byte, weights), i64 type, IN(float, factors), i64 kind,
                    i64 operation, OUT(byte, codes), OUT(Sums, sums));
EXPORT i64 quantize_stochastically(IN(Grid, grid), IN(byte, weights), i64 type, IN(float, scales),
                                   i64 kind, IN(float, before), IN(Dither, dither),
                                   OUT(byte, codes), OUT(Sums, sums));
EXPORT i64 dequantize(IN(Grid, grid), IN(byte, codes), IN(float, meanings), IN(float, scales),
                      IN(float, zeros), OUT(byte, out), i64 type);
EXPORT i64 find_copies(IN(Chunk, chunks), IN(Shape, shapes), i64 axis, i64 width, IN(Box, boxes),
                       IN(i64, targets), i64 most, OUT(Copy, copies));
EXPORT i64 run_copies(IN(Copy, copies), IN(Frame, frames), IN(byte, patterns), IN(char, paths),
                       IN(i64, path_starts), OUT(byte, arena), OUT(byte, out),
                       OUT(Outcome, outcomes));

#define COUNT(name) (name##_size / (i64)sizeof *name)

static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 greatest(i64 a, i64 b) { return a > b ? a : b; }

static inline bool lies_inside(i64 start, i64 size, i64 whole) {
    return start >= 0 && size >= 0 && size <= whole && start <= whole - size;
}

// The product of two sizes, or -1 if one of them is negative or the product overflows.
static inline i64 times(i64 a, i64 b) {
    i64 product;
    return a < 0 || b < 0 || __builtin_mul_overflow(a, b, &product) ? -1 : product;
}

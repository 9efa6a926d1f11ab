// A libFuzzer target for the compiled core. The input chooses a function and all of its arguments.
// Each buffer is allocated at its exact size, so that the sanitiser sees any step outside it.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core.h"

static const byte *input, *input_end;
static void *buffers[16];
static int buffer_count;

static byte next_byte(void) { return input < input_end ? *input++ : 0; }

// Mostly small, so that arguments often fit each other, but sometimes any 64 bits.
static i64 next_number(void) {
    byte first = next_byte();
    if (first < 240) return first < 180 ? first % 6 : first - 182;
    uint64_t number = 0;
    for (int i = 0; i < (first < 250 ? 1 : 8); i++) number = number << 8 | next_byte();
    return (i64)(first < 250 ? number * 8 : number);
}

static void *next_buffer(i64 size) {
    byte *buffer = buffers[buffer_count++] = malloc(size), seed = next_byte();
    for (i64 i = 0; i < size; i++) buffer[i] = (byte)(seed * (i + 1));
    return buffer;
}

static void *next_table(i64 size) {
    i64 *table = next_buffer(size);
    for (i64 i = 0; i < size / 8; i++) table[i] = next_number();
    return table;
}

#define BUFFER(type, name)                                                 \
    i64 name##_size = (next_number() & 0xFFF) * (i64)sizeof(type);         \
    type *name = next_buffer(name##_size)
#define TABLE(type, name, count)                       \
    i64 name##_size = (count) * (i64)sizeof(type);     \
    type *name = next_table(name##_size)
#define WITH_SIZE(name) name, name##_size

static char path[] = "/tmp/ckptflow-fuzz-XXXXXX";
static void remove_file(void) { unlink(path); }

int LLVMFuzzerInitialize(void) {
    static byte zeros[4096];
    int file = mkstemp(path);
    atexit(remove_file);
    return write(file, zeros, sizeof zeros) < 0 || close(file);
}

static void fuzz_copies(void) {
    i64 count = next_byte() % 4, has_paths = next_byte() % 2;
    TABLE(Copy, copies, count);
    TABLE(Frame, frames, 1 + next_byte() % 2);
    TABLE(i64, starts, 1);
    BUFFER(byte, patterns);
    BUFFER(byte, arena);
    BUFFER(byte, out);
    i64 outcomes_size = count * sizeof(Outcome);
    Outcome *outcomes = next_buffer(outcomes_size);
    run_copies(WITH_SIZE(copies), WITH_SIZE(frames), WITH_SIZE(patterns), path,
                has_paths * sizeof path, starts, has_paths * starts_size, WITH_SIZE(arena),
                WITH_SIZE(out), WITH_SIZE(outcomes));
}

static void fuzz_chunks(void) {
    i64 count = next_byte() % 3, axis = next_number(), width = next_number(), most = next_number();
    TABLE(Chunk, chunks, next_byte() % 5);
    TABLE(Shape, shapes, next_byte() % 3);
    TABLE(Box, boxes, count);
    TABLE(i64, targets, count);
    TABLE(Copy, copies, next_byte() % 3);
    find_copies(WITH_SIZE(chunks), WITH_SIZE(shapes), axis, width, WITH_SIZE(boxes),
                WITH_SIZE(targets), most, WITH_SIZE(copies));
}

static void fuzz_numbers(int function) {
    TABLE(Grid, grid, 1);
    i64 type = next_number(), other = next_number();
    BUFFER(byte, data);
    BUFFER(byte, out);
    BUFFER(float, per_block);
    if (function == 0) {
        cast(WITH_SIZE(data), type, WITH_SIZE(out), other);
        checksum(WITH_SIZE(data));
    } else if (function == 1) {
        TABLE(Run, runs, out_size % 4);
        find_not_finite(WITH_SIZE(data), WITH_SIZE(runs), WITH_SIZE(out));
    } else if (function == 2) {
        TABLE(StretchRow, stretches, next_byte() % 8);
        TABLE(NewFrame, frames, next_byte() % 3);
        TABLE(i64, numbers, next_byte() % 4);
        join_stretches(WITH_SIZE(stretches));
        write_frames(WITH_SIZE(frames), WITH_SIZE(data), WITH_SIZE(numbers), WITH_SIZE(out));
    } else if (function == 3) {
        find_maxima(WITH_SIZE(grid), WITH_SIZE(data), type, WITH_SIZE(per_block));
    } else if (function == 4) {
        BUFFER(Sums, sums);
        BUFFER(float, before);
        TABLE(Dither, dither, 1);
        quantize(WITH_SIZE(grid), WITH_SIZE(data), type, WITH_SIZE(per_block), other, next_number(),
                 WITH_SIZE(out), WITH_SIZE(sums));
        quantize_stochastically(WITH_SIZE(grid), WITH_SIZE(data), type, WITH_SIZE(per_block), other,
                                WITH_SIZE(before), WITH_SIZE(dither), WITH_SIZE(out),
                                WITH_SIZE(sums));
    } else {
        BUFFER(float, meanings);
        BUFFER(float, zeros);
        dequantize(WITH_SIZE(grid), WITH_SIZE(data), WITH_SIZE(meanings), WITH_SIZE(per_block),
                   WITH_SIZE(zeros), WITH_SIZE(out), type);
    }
}

int LLVMFuzzerTestOneInput(const byte *data, size_t size) {
    input = data, input_end = data + size;
    int function = next_byte() % 9;
    function < 6 ? fuzz_numbers(function) : function < 8 ? fuzz_copies() : fuzz_chunks();
    while (buffer_count) free(buffers[--buffer_count]);
    return 0;
}

// The loop over a slab's copies: read each box, check its frame and CRC, and put it in its place.
//
// A copy that is at all unusual is left to the caller, who reads it the slow way and names a fault.

#include <fcntl.h>
#include <unistd.h>

#include "numbers.h"

#define MOST_JOINED 256

// What is read of a chunk: its head, the bytes `start` to `stop` of its `size`, and its tail.
typedef struct {
    const Frame *frame;
    i64 size, start, stop, strides[DIMS];
} Reading;

static i64 length_of(const Reading *reading) {
    return reading->frame->head + reading->stop - reading->start + reading->frame->tail;
}

static bool is_whole(const Reading *reading) { return reading->stop - reading->start == reading->size; }

static bool is_sound(const Frame *frame, i64 patterns_size) {
    return lies_inside(0, frame->head, LARGEST) && lies_inside(0, frame->tail, LARGEST) &&
           lies_inside(frame->pattern, 2 * (frame->head + frame->tail), patterns_size) &&
           (frame->crc_in_tail < 0 || lies_inside(frame->crc_in_tail, 4, frame->tail)) &&
           frame->width > 0;
}

static bool fits_output(const Copy *copy, i64 width, i64 out_size) {
    i64 reach = width;
    EACH(dim, DIMS) {
        i64 distance = times(copy->shape[dim] - 1, copy->steps[dim]);
        if (!lies_inside(0, distance, LARGEST)) return false;
        reach += distance;
    }
    return lies_inside(copy->target, reach, out_size);
}

// Works out what to read for a copy. Returns false unless its box lies inside its chunk.
static bool plan_reading(const Copy *copy, const Frame *frame, Reading *reading) {
    i64 stride = frame->width, start = 0, span = frame->width;
    for (i64 dim = DIMS - 1; dim >= 0; dim--) {
        i64 next = times(stride, frame->shape[dim]);
        if (!lies_inside(0, next, LARGEST) || copy->shape[dim] < 1 ||
            !lies_inside(copy->start[dim], copy->shape[dim], frame->shape[dim]))
            return false;
        start += copy->start[dim] * stride;
        span += (copy->shape[dim] - 1) * stride;
        reading->strides[dim] = stride;
        stride = next;
    }
    reading->frame = frame, reading->size = stride;
    reading->start = start, reading->stop = start + span;
    return lies_inside(0, copy->offset, LARGEST);
}

static bool matches(const byte *found, const byte *expected, const byte *mask, i64 size) {
    byte differences = 0;
    EACH(i, size) differences |= (found[i] ^ expected[i]) & mask[i];
    return !differences;
}

static void scatter(const Copy *copy, const Reading *reading, const byte *source, byte *out) {
    const i64 *from = reading->strides, *to = copy->steps, *shape = copy->shape;
    i64 width = reading->frame->width;
    EACH(a, shape[0]) EACH(b, shape[1]) EACH(c, shape[2]) {
        const byte *row = source + a * from[0] + b * from[1] + c * from[2];
        byte *target = out + copy->target + a * to[0] + b * to[1] + c * to[2];
        if (to[3] == width)
            memcpy(target, row, shape[3] * width);
        else
            EACH(d, shape[3]) memcpy(target + d * to[3], row + d * width, width);
    }
}

// Checks and scatters a box whose head, elements and tail lie at `head`, one after the other.
static Outcome take(const Copy *copy, const Reading *reading, const byte *head,
                    const byte *patterns, byte *out) {
    const Frame *frame = reading->frame;
    i64 span = reading->stop - reading->start;
    const byte *elements = head + frame->head, *tail = elements + span;
    const byte *expected = patterns + frame->pattern, *mask = expected + frame->head + frame->tail;
    StretchRow read = {.file = copy->file, .offset = copy->offset + frame->head,
                       .size = reading->size, .stored_crc = copy->crc, .start = reading->start,
                       .stop = reading->stop, .tensor = copy->tensor};
    if (!matches(head, expected, mask, frame->head) ||
        !matches(tail, expected + frame->head, mask + frame->head, frame->tail))
        return (Outcome){.status = FRAME_DIFFERS};
    if (frame->crc_in_tail >= 0) read.stored_crc = *(const any_u32 *)(tail + frame->crc_in_tail);
    bool has_crc = read.stored_crc >= 0;
    if (has_crc) read.crc = checksum(elements, span);
    if (has_crc && is_whole(reading) && read.crc != read.stored_crc)
        return (Outcome){.status = NOT_COPIED};
    scatter(copy, reading, elements, out);
    return (Outcome){has_crc && !is_whole(reading) ? PARTIAL : DONE, read};
}

static bool read_exactly(int file, byte *into, i64 size, i64 offset) {
    return !size || pread(file, into, size, offset) == size;
}

// Reads `size` bytes: one chunk, neighbouring whole chunks, or the three parts of a partial one.
static bool fetch(int file, const Copy *copy, const Reading *reading, byte *arena, i64 size) {
    if (is_whole(reading)) return read_exactly(file, arena, size, copy->offset);
    i64 head = reading->frame->head, tail = reading->frame->tail, elements = copy->offset + head;
    i64 apart = reading->start ? head : 0;  // a head that the box follows is read with the box
    i64 rest = size - apart - tail;
    return read_exactly(file, arena, apart, copy->offset) &&
           read_exactly(file, arena + apart, rest, copy->offset + apart + reading->start) &&
           read_exactly(file, arena + size - tail, tail, elements + reading->size);
}

static bool follows(const Copy *copy, const Reading *reading) {
    return copy->file == copy[-1].file && is_whole(reading) && is_whole(reading - 1) &&
           copy->offset == copy[-1].offset + length_of(reading - 1);
}

// Carries out `copies`, which should be sorted by file and offset. `paths` are strings that end in 0.
// Without paths, the arena holds the whole chunks already, and offsets count from its start.
// Returns the number of copies that are not DONE.
i64 run_copies(IN(Copy, copies), IN(Frame, frames), IN(byte, patterns), IN(char, paths),
                IN(i64, path_starts), OUT(byte, arena), OUT(byte, out), OUT(Outcome, outcomes)) {
    i64 count = COUNT(copies), open_number = -1, done = 0;
    if (COUNT(outcomes) != count || (paths_size && paths[paths_size - 1])) return REFUSED;
    EACH(i, COUNT(path_starts)) if (!lies_inside(path_starts[i], 1, paths_size)) return REFUSED;
    memset(outcomes, 0, outcomes_size);
    Reading readings[MOST_JOINED];
    int file = -1;
    for (i64 first = 0, joined; first < count; first += joined ? joined : 1) {
        i64 size = 0;
        for (joined = 0; joined < least(MOST_JOINED, count - first); joined++) {
            const Copy *copy = copies + first + joined;
            Reading *reading = readings + joined;
            if (!lies_inside(copy->form, 1, COUNT(frames))) break;
            const Frame *frame = frames + copy->form;
            if (!is_sound(frame, patterns_size) || !plan_reading(copy, frame, reading) ||
                !fits_output(copy, frame->width, out_size) ||
                length_of(reading) > arena_size - size || (joined && !follows(copy, reading)))
                break;
            size += length_of(reading);
        }
        const Copy *copy = copies + first;
        if (!joined) continue;
        if (!paths_size) {
            if (!is_whole(readings) || !lies_inside(copy->offset, size, arena_size)) continue;
        } else {
            if (!lies_inside(copy->file, 1, COUNT(path_starts))) continue;
            if (copy->file != open_number) {
                if (file >= 0) close(file);
                file = open(paths + path_starts[copy->file], O_RDONLY | O_CLOEXEC);
                open_number = copy->file;
            }
            if (file < 0 || !fetch(file, copy, readings, arena, size)) continue;
        }
        const byte *head = paths_size ? arena : arena + copy->offset;
        EACH(i, joined) {
            outcomes[first + i] = take(copy + i, readings + i, head, patterns, out);
            done += outcomes[first + i].status == DONE;
            head += length_of(readings + i);
        }
    }
    if (file >= 0) close(file);
    return count - done;
}

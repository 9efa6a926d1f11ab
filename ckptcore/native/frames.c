// The loop over a slab's small tensors that are written as archives: put each one into its frame.

#include "numbers.h"

static bool is_sound(const NewFrame *frame, i64 patterns_size) {
    return lies_inside(frame->pattern, frame->head, patterns_size) &&
           lies_inside(frame->pattern + frame->head, frame->tail, patterns_size) &&
           lies_inside(frame->crc_in_tail[0], 4, frame->tail) &&
           lies_inside(frame->crc_in_tail[1], 4, frame->tail);
}

// `out` holds the archives one after the other, each with its elements in place. `numbers` says
// which of `frames` each archive has.
i64 write_frames(IN(NewFrame, frames), IN(byte, patterns), IN(i64, numbers), OUT(byte, out)) {
    i64 at = 0;
    EACH(i, COUNT(numbers)) {
        if (!lies_inside(numbers[i], 1, COUNT(frames))) return REFUSED;
        const NewFrame *frame = frames + numbers[i];
        if (!is_sound(frame, patterns_size) ||
            !lies_inside(at + frame->head + frame->tail, frame->size, out_size))
            return REFUSED;
        byte *elements = out + at + frame->head, *tail = elements + frame->size;
        memcpy(out + at, patterns + frame->pattern, frame->head);
        memcpy(tail, patterns + frame->pattern + frame->head, frame->tail);
        uint32_t crc = (uint32_t)checksum(elements, frame->size);
        EACH(place, 2) memcpy(tail + frame->crc_in_tail[place], &crc, 4);
        at += frame->head + frame->size + frame->tail;
    }
    return 0;
}

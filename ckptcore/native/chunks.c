// The loop over a tensor's chunks: find the copies that fill some boxes of the tensor.

#include "numbers.h"

static bool is_modest(const i64 *starts, const i64 *sizes) {
    EACH(dim, DIMS) {
        if (starts[dim] < -LARGEST || starts[dim] > LARGEST) return false;
        if (!lies_inside(0, sizes[dim], LARGEST)) return false;
    }
    return true;
}

// The first of the sorted chunks whose corner lies after `place` along `axis`.
static i64 first_after(const Chunk *chunks, i64 count, i64 axis, i64 place) {
    i64 low = 0, high = count;
    while (low < high) {
        i64 middle = (low + high) / 2;
        if (chunks[middle].corner[axis] > place) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Sets the strides of a row-major array in bytes. Returns false if the array is too large.
static bool find_steps(const i64 *shape, i64 width, i64 *steps) {
    for (i64 dim = DIMS - 1; dim >= 0; dim--) {
        steps[dim] = width;
        if (!lies_inside(0, width = times(width, shape[dim]), LARGEST)) return false;
    }
    return true;
}

// Narrows a copy that has the box's target and steps to what the box shares with the chunk.
static bool meet(const Box *box, const Chunk *chunk, const i64 *shape, Copy *copy) {
    EACH(dim, DIMS) {
        i64 corner = chunk->corner[dim], start = greatest(corner, box->start[dim]);
        i64 stop = least(corner + shape[dim], box->start[dim] + box->shape[dim]);
        if (start >= stop) return false;
        copy->start[dim] = start - corner, copy->shape[dim] = stop - start;
        copy->target += (start - box->start[dim]) * copy->steps[dim];
    }
    copy->form = chunk->form, copy->file = chunk->file;
    copy->offset = chunk->offset, copy->crc = chunk->crc;
    return true;
}

// Finds the copies that put each box at its target, with elements of `width` bytes. `chunks` are
// sorted along `axis`, and `shapes` has the shape of each form. Returns the number of copies, but
// stops counting at `most`. As many as fit are stored, each with its chunk's number as its `tensor`.
i64 find_copies(IN(Chunk, chunks), IN(Shape, shapes), i64 axis, i64 width, IN(Box, boxes),
                IN(i64, targets), i64 most, OUT(Copy, copies)) {
    if (!lies_inside(axis, 1, DIMS) || width < 1 || COUNT(targets) != COUNT(boxes)) return REFUSED;
    i64 longest = 0, count = 0;
    EACH(form, COUNT(shapes)) longest = greatest(longest, least(shapes[form].sizes[axis], LARGEST));
    EACH(number, COUNT(boxes)) {
        const Box *box = boxes + number;
        Copy whole = {.target = targets[number]};
        if (!is_modest(box->start, box->shape) || !find_steps(box->shape, width, whole.steps) ||
            !lies_inside(0, whole.target, INT64_MAX - LARGEST))
            return REFUSED;
        i64 start = box->start[axis], stop = start + box->shape[axis];
        i64 row = first_after(chunks, COUNT(chunks), axis, start - longest);
        for (; row < COUNT(chunks) && chunks[row].corner[axis] < stop && count < most; row++) {
            if (!lies_inside(chunks[row].form, 1, COUNT(shapes))) return REFUSED;
            const i64 *shape = shapes[chunks[row].form].sizes;
            if (!is_modest(chunks[row].corner, shape)) return REFUSED;
            Copy copy = whole;
            copy.tensor = row;
            if (!meet(box, chunks + row, shape, &copy)) continue;
            if (count < COUNT(copies)) copies[count] = copy;
            count++;
        }
    }
    return count;
}

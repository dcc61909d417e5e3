/* Layers, on the tiles of whichever processor the compiler was told of. */
#include "common.h"

/* MSVC has no macro for FMA, which its /arch:AVX2 includes, and has its own for Arm. */
#if defined(__AVX512BW__)
#include "avx512.c"
#elif defined(__AVX2__) && (defined(__FMA__) || (defined(_MSC_VER) && !defined(__clang__)))
#include "avx2.c"
#elif (defined(__AARCH64EL__) && defined(__ARM_NEON)) || defined(_M_ARM64)
#include "neon.c"
#else
#ifdef _MSC_VER
#pragma message("This model is built as portable C, which is several times slower than with /arch:AVX2.")
#endif
#include "portable.c"
#endif

/* How a window slides along one axis. */
typedef struct {
    size_t inputs, outputs, size, stride, dilation, padding;
} axis;

/* An example's input is (images, y.inputs, x.inputs, channels). A dense layer has axes of length 1. */
typedef struct {
    size_t images, channels;
    axis y, x;
} window;

/* A set bit where `(x >= level) != flip`. Both are filled up to whole tiles. */
typedef struct {
    const float *levels;
    const uint32_t *flips;
} threshold;

typedef struct {
    window window;
    size_t outputs;
    size_t planes;               /* of packed weights: 1 for signs, or 2 whose mean is ternary */
    const uint32_t *bits;        /* the packed weights, or else */
    const float *weights;        /* the real ones */
    float border;                /* what lies outside an image */
    const uint32_t *border_bits; /* the same for packed inputs, unless it is 0 */
    threshold threshold;         /* if the result is signs */
} layer;

KERNEL size_t words_for(size_t channels) { return (channels + 31) / 32; }

/* Before the start it wraps around, so that one comparison with `inputs` finds both borders. */
KERNEL size_t source(const axis *a, size_t output, size_t tap) {
    return output * a->stride + tap * a->dilation - a->padding;
}

KERNEL int is_inside(const axis *a, size_t output) {
    return source(a, output, 0) < a->inputs && source(a, output, a->size - 1) < a->inputs;
}

/* The index of the pixel under a tap, or SIZE_MAX on the border. */
KERNEL size_t pixel_at(const window *w, size_t image, size_t y, size_t x, size_t tap_y, size_t tap_x) {
    size_t row = source(&w->y, y, tap_y), column = source(&w->x, x, tap_x);
    return row < w->y.inputs && column < w->x.inputs ? (image * w->y.inputs + row) * w->x.inputs + column : SIZE_MAX;
}

#define FOR_EACH_POSITION(w, examples)                                                                                 \
    for (size_t image = 0, position = 0; image < (examples) * (w)->images; image++)                                    \
        for (size_t y = 0; y < (w)->y.outputs; y++)                                                                    \
            for (size_t x = 0; x < (w)->x.outputs; x++, position++)

#define FOR_EACH_TAP(w)                                                                                                \
    UNROLL(4)                                                                                                          \
    for (size_t tap_y = 0; tap_y < (w)->y.size; tap_y++) UNROLL(4)                                                     \
    for (size_t tap_x = 0, tap = tap_y * (w)->x.size; tap_x < (w)->x.size; tap_x++, tap++)

#ifdef CARRY_SAVE /* Its `count` is too long to unroll. */
#define FOR_EACH_COUNTED_TAP(w)                                                                                        \
    for (size_t tap_y = 0, tap = 0; tap_y < (w)->y.size; tap_y++)                                                      \
        for (size_t tap_x = 0; tap_x < (w)->x.size; tap_x++, tap++)
#else
#define FOR_EACH_COUNTED_TAP FOR_EACH_TAP
#endif

KERNEL size_t tile_width(size_t outputs, size_t first) {
    return outputs % TILE ? smaller(TILE, outputs - first) : TILE;
}

KERNEL uint32_t compare(const threshold *t, const float *tile, size_t first, size_t width) {
    return (at_least(tile, t->levels + first) ^ t->flips[first / TILE]) & (UINT32_MAX >> (TILE - width));
}

/* A tile of a layer's sums goes to `result`: as signs if the layer has a threshold, or else as it is. */
KERNEL void store(const layer *l, const float *sums, size_t position, size_t first, void *result) {
    size_t width = tile_width(l->outputs, first);
    if (l->threshold.levels)
        ((uint32_t *)result)[position * words_for(l->outputs) + first / TILE] =
            compare(&l->threshold, sums, first, width);
    else
        for (size_t i = 0; i < width; i++) ((float *)result)[position * l->outputs + first + i] = sums[i];
}

static const tally empty_tally;

/* One tile of outputs, a tap at a time. Its weights stay in the cache while every position uses them. */
KERNEL void sign_tile(const layer *l, size_t examples, const uint32_t *restrict input, void *restrict result,
                      size_t first, size_t width) {
    const window *w = &l->window;
    size_t words = words_for(w->channels), rows = w->y.size * w->x.size * words;
    const uint32_t *weights = l->bits + first * rows * l->planes;
    FOR_EACH_POSITION(w, examples) {
        tally total = empty_tally;
        int32_t terms = 0;
        ALIGNED float sums[TILE];
        FOR_EACH_COUNTED_TAP(w) {
            size_t pixel = pixel_at(w, image, y, x, tap_y, tap_x);
            if (pixel == SIZE_MAX && !l->border_bits) continue;
            const uint32_t *bits = pixel == SIZE_MAX ? l->border_bits : input + pixel * words;
            for (size_t plane = 0; plane < l->planes; plane++)
                count(&total, bits, weights + (plane * rows + tap * words) * width, words, width);
            terms += (int32_t)w->channels;
        }
        to_sums(&total, (float)terms, l->planes == 1 ? 2.0f : 1.0f, sums);
        store(l, sums, position, first, result);
    }
}

#ifdef CARRY_SAVE
#define MOST_TAPS 32      /* of a window that is gathered */
#define MOST_WORDS 256    /* the same */
#define MOST_WINDOWS 128  /* that are gathered at once */
#define WINDOW_WORDS 2048 /* for all of them */

/* The words under a run of positions, each window in one row. A border of zeros is gathered as -1. */
typedef struct {
    size_t first_position, count;
    uint32_t missing[MOST_WINDOWS]; /* a bit for each tap that lies on such a border */
    uint32_t words[WINDOW_WORDS];
} windows;

static const uint32_t minus_ones[MOST_WORDS] = {0};

/* A tile's sums over `taps` taps, whose words lie in a row. */
KERNEL void sign_sums(const layer *l, const uint32_t *x, const uint32_t *weights, size_t taps, size_t width,
                      float *sums) {
    const window *w = &l->window;
    size_t words = words_for(w->channels), rows = w->y.size * w->x.size * words;
    tally total = empty_tally;
    for (size_t plane = 0; plane < l->planes; plane++)
        count(&total, x, weights + plane * rows * width, taps * words, width);
    to_sums(&total, (float)(taps * w->channels), l->planes == 1 ? 2.0f : 1.0f, sums);
}

/* One tile of outputs for gathered windows. What the -1s added to a sum is taken off again. */
KERNEL void windows_tile(const layer *l, const windows *restrict run, void *restrict result, size_t first,
                         size_t width) {
    size_t words = words_for(l->window.channels), taps = l->window.y.size * l->window.x.size;
    const uint32_t *weights = l->bits + first * taps * words * l->planes;
    ALIGNED float border_sums[MOST_TAPS][TILE];
    for (size_t tap = 0; tap < taps && !l->border_bits; tap++)
        sign_sums(l, minus_ones, weights + tap * words * width, 1, width, border_sums[tap]);
    for (size_t index = 0; index < run->count; index++) {
        ALIGNED float sums[TILE];
        sign_sums(l, run->words + index * taps * words, weights, taps, width, sums);
        for (uint32_t tap = 0, missing = l->border_bits ? 0 : run->missing[index]; missing; tap++, missing >>= 1)
            if (missing & 1) subtract(sums, border_sums[tap]);
        store(l, sums, run->first_position + index, first, result);
    }
}

/* Carry-save adders pay only on many words, so a convolution counts a whole window at once. */
KERNEL void product_by_windows(const layer *l, size_t examples, const uint32_t *restrict input, void *restrict result) {
    const window *w = &l->window;
    size_t words = words_for(w->channels), rows = w->y.size * w->x.size * words, whole = l->outputs / TILE * TILE;
    size_t last = examples * w->images * w->y.outputs * w->x.outputs - 1;
    const uint32_t *border = l->border_bits ? l->border_bits : minus_ones;
    windows run;
    run.first_position = run.count = 0;
    FOR_EACH_POSITION(w, examples) {
        uint32_t missing = 0, *row = run.words + run.count * rows;
        if (is_inside(&w->y, y) && is_inside(&w->x, x)) {
            const uint32_t *corner = input + pixel_at(w, image, y, x, 0, 0) * words;
            FOR_EACH_TAP(w) {
                size_t offset = tap_y * w->y.dilation * w->x.inputs + tap_x * w->x.dilation;
                memcpy(row + tap * words, corner + offset * words, words * sizeof *row);
            }
        } else {
            FOR_EACH_TAP(w) {
                size_t pixel = pixel_at(w, image, y, x, tap_y, tap_x);
                memcpy(row + tap * words, pixel == SIZE_MAX ? border : input + pixel * words, words * sizeof *row);
                missing |= (uint32_t)(pixel == SIZE_MAX) << tap;
            }
        }
        run.missing[run.count++] = missing;
        if (run.count < smaller(MOST_WINDOWS, WINDOW_WORDS / rows) && position < last) continue;
        for (size_t first = 0; first < whole; first += TILE) windows_tile(l, &run, result, first, TILE);
        if (whole < l->outputs) windows_tile(l, &run, result, whole, l->outputs - whole);
        run.first_position = position + 1;
        run.count = 0;
    }
}
#endif

/* Packed inputs by packed weights. A last, narrower tile has a call of its own, so that each width is a constant, and
 * the compiler leaves out the vectors beyond it. */
KERNEL void sign_product(const layer *l, size_t examples, const uint32_t *restrict input, void *restrict result) {
    size_t whole = l->outputs / TILE * TILE;
#ifdef CARRY_SAVE
    size_t taps = l->window.y.size * l->window.x.size;
    if (taps > 1 && taps <= MOST_TAPS && taps * words_for(l->window.channels) <= MOST_WORDS) {
        product_by_windows(l, examples, input, result);
        return;
    }
#endif
    for (size_t first = 0; first < whole; first += TILE) sign_tile(l, examples, input, result, first, TILE);
    if (whole < l->outputs) sign_tile(l, examples, input, result, whole, l->outputs - whole);
}

/* The inputs under a window, in a row. It may use `patch`. */
KERNEL const float *gather(const layer *l, const float *input, size_t image, size_t y, size_t x, float *patch) {
    const window *w = &l->window;
    if (w->y.size * w->x.size == 1 && is_inside(&w->y, y) && is_inside(&w->x, x))
        return input + pixel_at(w, image, y, x, 0, 0) * w->channels;
    FOR_EACH_TAP(w) {
        size_t pixel = pixel_at(w, image, y, x, tap_y, tap_x);
        for (size_t i = 0; i < w->channels; i++)
            patch[tap * w->channels + i] = pixel == SIZE_MAX ? l->border : input[pixel * w->channels + i];
    }
    return patch;
}

/* Real inputs by real weights. */
KERNEL void real_product(const layer *l, size_t examples, const float *restrict input, void *restrict result,
                         float *restrict patch) {
    const window *w = &l->window;
    size_t inputs = w->y.size * w->x.size * w->channels;
    FOR_EACH_POSITION(w, examples) {
        const float *row = gather(l, input, image, y, x, patch);
        for (size_t first = 0; first < l->outputs; first += TILE) {
            ALIGNED float sums[TILE] = {0};
            multiply_add(sums, row, l->weights + first * inputs, inputs, tile_width(l->outputs, first));
            store(l, sums, position, first, result);
        }
    }
}

/* The tables for one word of weights. Its first `inputs` bits, up to 32, have an input. */
KERNEL void tabulate(const float *input, size_t inputs, float scale, float *restrict tables) {
    static const float signs[4][16] = {{-1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1},
                                       {-1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1},
                                       {-1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1},
                                       {-1, -1, -1, -1, -1, -1, -1, -1, 1, 1, 1, 1, 1, 1, 1, 1}};
    float x[TABLES * GROUP] = {0};
    for (size_t i = 0; i < smaller(inputs, 32); i++) x[i] = scale * input[i];
    for (size_t table = 0; table < TABLES; table++)
        for (size_t entry = 0; entry < ENTRIES; entry++) {
            float sum = signs[0][entry] * x[table * GROUP];
            UNROLL(4)
            for (size_t bit = 1; bit < GROUP; bit++) sum += signs[bit][entry] * x[table * GROUP + bit];
            tables[table * ENTRIES + entry] = sum;
        }
}

#define CHUNK ((size_t)4) /* the words whose tables are on the stack at once */

/* Real inputs by packed weights. `scratch` holds the sums, filled up to whole tiles, and then a patch. */
KERNEL void mixed_product(const layer *l, size_t examples, const float *restrict input, void *restrict result,
                          float *restrict scratch) {
    const window *w = &l->window;
    size_t inputs = w->y.size * w->x.size * w->channels, words = words_for(inputs);
    size_t filled = words_for(l->outputs) * TILE;
    ALIGNED float tables[CHUNK * TABLES * ENTRIES];
    FOR_EACH_POSITION(w, examples) {
        const float *row = gather(l, input, image, y, x, scratch + filled);
        for (size_t i = 0; i < filled; i++) scratch[i] = 0;
        for (size_t word = 0; word < words; word += CHUNK) {
            size_t chunk = smaller(CHUNK, words - word);
            for (size_t i = 0; i < chunk; i++)
                tabulate(row + 32 * (word + i), inputs - 32 * (word + i), l->planes == 1 ? 1.0f : 0.5f,
                         tables + i * TABLES * ENTRIES);
            for (size_t first = 0; first < l->outputs; first += TILE)
                for (size_t plane = 0; plane < l->planes; plane++) {
                    size_t width = tile_width(l->outputs, first);
                    const uint32_t *weights = l->bits + first * words * l->planes + (plane * words + word) * width;
                    look_up(scratch + first, tables, weights, chunk, width);
                }
        }
        for (size_t first = 0; first < l->outputs; first += TILE) store(l, scratch + first, position, first, result);
    }
}

KERNEL void pack(const threshold *t, size_t rows, size_t channels, const float *input, uint32_t *result) {
    size_t whole = channels / TILE * TILE;
    for (size_t row = 0; row < rows; row++, input += channels) {
        for (size_t first = 0; first < whole; first += TILE) *result++ = compare(t, input + first, first, TILE);
        if (whole < channels) {
            ALIGNED float rest[TILE] = {0};
            memcpy(rest, input + whole, (channels - whole) * sizeof *rest);
            *result++ = compare(t, rest, whole, channels - whole);
        }
    }
}

/* From rows of `from` signs to rows of `to`. */
KERNEL void regroup(size_t signs, size_t from, size_t to, const uint32_t *input, uint32_t *result) {
    memset(result, 0, signs / to * words_for(to) * sizeof *result);
    for (size_t done = 0; done < signs;) {
        size_t from_bit = done % from, to_bit = done % to;
        size_t run = smaller(smaller(from - from_bit, 32 - from_bit % 32), smaller(to - to_bit, 32 - to_bit % 32));
        uint32_t bits =
            (input[done / from * words_for(from) + from_bit / 32] >> (from_bit % 32)) & (UINT32_MAX >> (32 - run));
        result[done / to * words_for(to) + to_bit / 32] |= bits << (to_bit % 32);
        done += run;
    }
}

/* Max-pooling on signs. `flips` then applies a falling norm. */
KERNEL void pool_signs(const window *w, const uint32_t *flips, size_t examples, const uint32_t *restrict input,
                       uint32_t *restrict result) {
    size_t words = words_for(w->channels);
    FOR_EACH_POSITION(w, examples) {
        for (size_t word = 0; word < words; word++) {
            uint32_t any = 0;
            FOR_EACH_TAP(w) {
                size_t pixel = pixel_at(w, image, y, x, tap_y, tap_x);
                if (pixel != SIZE_MAX) any |= input[pixel * words + word];
            }
            result[position * words + word] = any ^ flips[word];
        }
    }
}

/* Unlike `?:`, compilers vectorise this without being allowed to ignore floating-point traps. */
KERNEL float choose(int condition, float if_false, float if_true) {
    uint32_t no, yes, mask = 0u - (uint32_t)condition;
    memcpy(&no, &if_false, sizeof no);
    memcpy(&yes, &if_true, sizeof yes);
    no = (no & ~mask) | (yes & mask);
    memcpy(&if_false, &no, sizeof no);
    return if_false;
}

#define INFINITY_BITS 0x7f800000

/* Tests on these bits survive fast maths, which assumes that every float is finite. */
KERNEL int32_t magnitude_bits(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits & INT32_MAX;
}

/* As in JAX, the maximum and the minimum are NaN if either operand is. */
KERNEL float maximum(float a, float b) { return choose(magnitude_bits(a) > INFINITY_BITS, a > b ? a : b, a); }

KERNEL float minimum(float a, float b) { return choose(magnitude_bits(a) > INFINITY_BITS, a < b ? a : b, a); }

/* To the nearest, with ties to even. */
KERNEL float bfloat16(float x) {
    uint32_t bits;
    float rounded;
    memcpy(&bits, &x, sizeof bits);
    bits = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
    memcpy(&rounded, &bits, sizeof bits);
    return choose(magnitude_bits(x) > INFINITY_BITS, rounded, x);
}

/* Each window's sum, or else its maximum. */
KERNEL void pool(const window *w, int sums, size_t examples, const float *restrict input, float *restrict result) {
    FOR_EACH_POSITION(w, examples) {
        float *out = result + position * w->channels;
        for (size_t i = 0; i < w->channels; i++) out[i] = sums ? 0 : -INFINITY;
        FOR_EACH_TAP(w) {
            size_t pixel = pixel_at(w, image, y, x, tap_y, tap_x);
            if (pixel == SIZE_MAX) continue;
            const float *in = input + pixel * w->channels;
            for (size_t i = 0; i < w->channels; i++) out[i] = sums ? out[i] + in[i] : maximum(out[i], in[i]);
        }
    }
}

/* For each example, NaN if it holds NaN or infinity, as the flags choose, and otherwise 0. It is added to the outputs,
 * because signs cannot carry NaN. */
KERNEL void poison(int nan, int infinity, size_t examples, size_t size, const float *input, float *result) {
    for (size_t example = 0; example < examples; example++, input += size) {
        int is_bad = 0;
        for (size_t i = 0; i < size; i++) {
            int32_t magnitude = magnitude_bits(input[i]);
            is_bad |= !nan ? magnitude == INFINITY_BITS : magnitude > INFINITY_BITS - infinity;
        }
        /* Under fast maths, GCC 13 and later drop a NaN that they can see. */
        volatile int32_t hidden = is_bad ? INT32_MAX : 0;
        int32_t bits = hidden;
        memcpy(result + example, &bits, sizeof bits);
    }
}

/* The next cache line. Vectors that straddle two are slower. */
KERNEL float *aligned(float *reals) { return reals + (64 - (uintptr_t)reals % 64) % 64 / sizeof *reals; }

/* NEON on 64-bit Arm. A tile is eight vectors. */
#include "common.h"

#include <arm_neon.h>

#define GROUP 4

typedef struct {
    uint8x16_t bytes[8];
    uint32x4_t counts[8];
    size_t pending; /* the words that are counted in `bytes`, which can hold 31 */
} tally;

KERNEL void carry(tally *total) {
    UNROLL(8)
    for (size_t v = 0; v < 8; v++) {
        total->counts[v] = vpadalq_u16(total->counts[v], vpaddlq_u8(total->bytes[v]));
        total->bytes[v] = vdupq_n_u8(0);
    }
    total->pending = 0;
}

KERNEL void count(tally *total, const uint32_t *x, const uint32_t *weights, size_t words, size_t width) {
    for (size_t first = 0; first < words; first += 31) {
        size_t last = smaller(first + 31, words);
        if (total->pending + last - first > 31) carry(total);
        total->pending += last - first;
        for (size_t word = first; word < last; word++) {
            UNROLL(8)
            for (size_t v = 0; v < 8; v++) {
                uint32x4_t bits = veorq_u32(vdupq_n_u32(x[word]), vld1q_u32(weights + word * width + 4 * v));
                total->bytes[v] = vaddq_u8(total->bytes[v], vcntq_u8(vreinterpretq_u8_u32(bits)));
            }
        }
    }
}

KERNEL void to_sums(tally *total, float terms, float weight, float *sums) {
    carry(total);
    UNROLL(8)
    for (size_t v = 0; v < 8; v++)
        vst1q_f32(sums + 4 * v, vfmsq_f32(vdupq_n_f32(terms), vdupq_n_f32(weight), vcvtq_f32_u32(total->counts[v])));
}

KERNEL uint32_t at_least(const float *x, const float *levels) {
    static const uint32_t lowest[4] = {1, 2, 4, 8};
    uint32x4_t bits = vdupq_n_u32(0), places = vld1q_u32(lowest);
    UNROLL(8)
    for (size_t i = 0; i < TILE; i += 4, places = vshlq_n_u32(places, 4))
        bits = vorrq_u32(bits, vandq_u32(vcgeq_f32(vld1q_f32(x + i), vld1q_f32(levels + i)), places));
    return vaddvq_u32(bits);
}

KERNEL void multiply_add(float *sums, const float *x, const float *weights, size_t inputs, size_t width) {
    float32x4_t totals[8];
    UNROLL(8)
    for (size_t v = 0; v < 8; v++) totals[v] = vld1q_f32(sums + 4 * v);
    for (size_t input = 0; input < inputs; input++, weights += width) {
        UNROLL(8)
        for (size_t v = 0; v < 8; v++) totals[v] = vfmaq_n_f32(totals[v], vld1q_f32(weights + 4 * v), x[input]);
    }
    UNROLL(8)
    for (size_t v = 0; v < 8; v++) vst1q_f32(sums + 4 * v, totals[v]);
}

KERNEL void look_up(float *sums, const float *tables, const uint32_t *weights, size_t words, size_t width) {
    float32x4_t totals[8];
    UNROLL(8)
    for (size_t v = 0; v < 8; v++) totals[v] = vld1q_f32(sums + 4 * v);
    for (size_t word = 0; word < words; word++, weights += width) {
        uint32x4_t bits[8];
        UNROLL(8)
        for (size_t v = 0; v < 8; v++) bits[v] = vld1q_u32(weights + 4 * v);
        for (size_t table = 0; table < TABLES; table++, tables += ENTRIES) {
            uint8x16x4_t entries = vld1q_u8_x4((const uint8_t *)tables);
            UNROLL(8)
            for (size_t v = 0; v < 8; v++) {
                /* The table is read by bytes: entry i is bytes 4i to 4i + 3. */
                uint32x4_t entry = vandq_u32(bits[v], vdupq_n_u32(ENTRIES - 1));
                uint8x16_t bytes = vreinterpretq_u8_u32(vmlaq_n_u32(vdupq_n_u32(0x03020100), entry, 0x04040404));
                totals[v] = vaddq_f32(totals[v], vreinterpretq_f32_u8(vqtbl4q_u8(entries, bytes)));
                bits[v] = vshrq_n_u32(bits[v], GROUP);
            }
        }
    }
    UNROLL(8)
    for (size_t v = 0; v < 8; v++) vst1q_f32(sums + 4 * v, totals[v]);
}

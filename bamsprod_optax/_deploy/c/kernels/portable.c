/* Any processor. */
#include "common.h"

#define GROUP 4

typedef struct {
    uint32_t counts[TILE];
} tally;

KERNEL uint32_t ones_in(uint32_t word) {
    word -= (word >> 1) & 0x55555555u;
    word = (word & 0x33333333u) + ((word >> 2) & 0x33333333u);
    return (((word + (word >> 4)) & 0x0f0f0f0fu) * 0x01010101u) >> 24;
}

KERNEL void count(tally *restrict total, const uint32_t *x, const uint32_t *weights, size_t words, size_t width) {
    for (size_t word = 0; word < words; word++)
        for (size_t i = 0; i < width; i++) total->counts[i] += ones_in(x[word] ^ weights[word * width + i]);
}

KERNEL void to_sums(tally *total, float terms, float weight, float *sums) {
    for (size_t i = 0; i < TILE; i++) sums[i] = terms - weight * (float)(int32_t)total->counts[i];
}

KERNEL uint32_t at_least(const float *x, const float *levels) {
    uint32_t bits = 0;
    for (size_t i = 0; i < TILE; i++) bits |= (uint32_t)(x[i] >= levels[i]) << i;
    return bits;
}

KERNEL void multiply_add(float *restrict sums, const float *x, const float *weights, size_t inputs, size_t width) {
    for (size_t input = 0; input < inputs; input++)
        for (size_t i = 0; i < width; i++) sums[i] += x[input] * weights[input * width + i];
}

KERNEL void look_up(float *restrict sums, const float *tables, const uint32_t *weights, size_t words, size_t width) {
    for (size_t word = 0; word < words; word++, tables += TABLES * ENTRIES)
        for (size_t i = 0; i < width; i++) {
            uint32_t bits = weights[word * width + i];
            float sum = tables[bits % ENTRIES];
            for (size_t table = 1; table < TABLES; table++)
                sum += tables[table * ENTRIES + (bits >> (table * GROUP)) % ENTRIES];
            sums[i] += sum;
        }
}

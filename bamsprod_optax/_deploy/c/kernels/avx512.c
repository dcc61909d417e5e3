/* AVX-512. A tile is two vectors. */
#include "common.h"

#include <immintrin.h>

#define GROUP 4

typedef struct {
    __m512i counts[2];
} tally;

KERNEL __m512i differing(uint32_t x, const uint32_t *weights) {
    return _mm512_xor_si512(_mm512_set1_epi32((int)x), _mm512_loadu_si512(weights));
}

#ifdef __AVX512VPOPCNTDQ__ /* Intel since Ice Lake, and AMD since Zen 4 */
KERNEL __m512i differences(uint32_t x, const uint32_t *weights) { return _mm512_popcnt_epi32(differing(x, weights)); }

KERNEL void count(tally *total, const uint32_t *x, const uint32_t *weights, size_t words, size_t width) {
    size_t word = 0;
    /* Two words at a time, so that an addition need not wait for the one before. */
    UNROLL(2)
    for (; word + 2 <= words; word += 2)
        for (size_t v = 0; v < 2; v++) {
            const uint32_t *row = weights + word * width + 16 * v;
            __m512i pair = _mm512_add_epi32(differences(x[word], row), differences(x[word + 1], row + width));
            total->counts[v] = _mm512_add_epi32(total->counts[v], pair);
        }
    if (word < words)
        for (size_t v = 0; v < 2; v++)
            total->counts[v] =
                _mm512_add_epi32(total->counts[v], differences(x[word], weights + word * width + 16 * v));
}
#else
#include "carry_save.c"
#endif

KERNEL void to_sums(tally *total, float terms, float weight, float *sums) {
    for (size_t v = 0; v < 2; v++) {
        __m512 counts = _mm512_cvtepi32_ps(total->counts[v]);
        _mm512_storeu_ps(sums + 16 * v, _mm512_fnmadd_ps(_mm512_set1_ps(weight), counts, _mm512_set1_ps(terms)));
    }
}

KERNEL uint32_t at_least(const float *x, const float *levels) {
    uint32_t low = _mm512_cmp_ps_mask(_mm512_loadu_ps(x), _mm512_loadu_ps(levels), _CMP_GE_OQ);
    uint32_t high = _mm512_cmp_ps_mask(_mm512_loadu_ps(x + 16), _mm512_loadu_ps(levels + 16), _CMP_GE_OQ);
    return low | high << 16;
}

KERNEL void multiply_add(float *sums, const float *x, const float *weights, size_t inputs, size_t width) {
    __m512 low = _mm512_loadu_ps(sums), high = _mm512_loadu_ps(sums + 16);
    for (size_t input = 0; input < inputs; input++, weights += width) {
        low = _mm512_fmadd_ps(_mm512_set1_ps(x[input]), _mm512_loadu_ps(weights), low);
        high = _mm512_fmadd_ps(_mm512_set1_ps(x[input]), _mm512_loadu_ps(weights + 16), high);
    }
    _mm512_storeu_ps(sums, low);
    _mm512_storeu_ps(sums + 16, high);
}

/* The permutation reads only the lowest four bits of each lane. Shifts compete with it for the same units on AMD, so
 * most of them are multiplications. */
KERNEL __m512 entries(const float *tables, __m512i bits, unsigned table) {
    if (table >= 4) bits = _mm512_srli_epi32(bits, 16);
    if (table % 4) bits = _mm512_mulhi_epu16(bits, _mm512_set1_epi16((short)(0x10000 >> (GROUP * (table % 4)))));
    return _mm512_permutexvar_ps(bits, _mm512_loadu_ps(tables + table * ENTRIES));
}

KERNEL void look_up(float *sums, const float *tables, const uint32_t *weights, size_t words, size_t width) {
    __m512 totals[2] = {_mm512_loadu_ps(sums), _mm512_loadu_ps(sums + 16)};
    for (size_t word = 0; word < words; word++, tables += TABLES * ENTRIES)
        for (size_t v = 0; v < 2; v++) {
            __m512i bits = _mm512_loadu_si512(weights + word * width + 16 * v);
            __m512 sum = entries(tables, bits, 0);
            UNROLL(8)
            for (unsigned table = 1; table < TABLES; table++) sum = _mm512_add_ps(sum, entries(tables, bits, table));
            totals[v] = _mm512_add_ps(totals[v], sum);
        }
    _mm512_storeu_ps(sums, totals[0]);
    _mm512_storeu_ps(sums + 16, totals[1]);
}

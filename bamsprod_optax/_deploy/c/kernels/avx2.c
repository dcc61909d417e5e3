/* AVX2 with FMA. A tile is four vectors. There is no population count, so a table gives each nibble's. */
#include "common.h"

#include <immintrin.h>

#define GROUP 3

typedef struct {
    __m256i bytes[4], counts[4];
    size_t pending; /* the words that are counted in `bytes`, which can hold 31 */
} tally;

KERNEL void carry(tally *total) {
    UNROLL(4)
    for (size_t v = 0; v < 4; v++) {
        __m256i pairs = _mm256_maddubs_epi16(total->bytes[v], _mm256_set1_epi8(1));
        total->counts[v] = _mm256_add_epi32(total->counts[v], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        total->bytes[v] = _mm256_setzero_si256();
    }
    total->pending = 0;
}

KERNEL void count(tally *total, const uint32_t *x, const uint32_t *weights, size_t words, size_t width) {
    const __m256i ones = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i nibble = _mm256_set1_epi8(15);
    for (size_t first = 0; first < words; first += 31) {
        size_t last = smaller(first + 31, words);
        if (total->pending + last - first > 31) carry(total);
        total->pending += last - first;
        for (size_t word = first; word < last; word++) {
            UNROLL(4)
            for (size_t v = 0; v < 4; v++) {
                __m256i row = _mm256_loadu_si256((const void *)(weights + word * width + 8 * v));
                __m256i bits = _mm256_xor_si256(_mm256_set1_epi32((int)x[word]), row);
                __m256i low = _mm256_shuffle_epi8(ones, _mm256_and_si256(bits, nibble));
                __m256i high = _mm256_shuffle_epi8(ones, _mm256_and_si256(_mm256_srli_epi16(bits, 4), nibble));
                total->bytes[v] = _mm256_add_epi8(total->bytes[v], _mm256_add_epi8(low, high));
            }
        }
    }
}

KERNEL void to_sums(tally *total, float terms, float weight, float *sums) {
    carry(total);
    UNROLL(4)
    for (size_t v = 0; v < 4; v++) {
        __m256 counts = _mm256_cvtepi32_ps(total->counts[v]);
        _mm256_storeu_ps(sums + 8 * v, _mm256_fnmadd_ps(_mm256_set1_ps(weight), counts, _mm256_set1_ps(terms)));
    }
}

KERNEL uint32_t at_least(const float *x, const float *levels) {
    uint32_t bits = 0;
    UNROLL(4)
    for (size_t i = 0; i < TILE; i += 8) {
        __m256 above = _mm256_cmp_ps(_mm256_loadu_ps(x + i), _mm256_loadu_ps(levels + i), _CMP_GE_OQ);
        bits |= (uint32_t)_mm256_movemask_ps(above) << i;
    }
    return bits;
}

KERNEL void multiply_add(float *sums, const float *x, const float *weights, size_t inputs, size_t width) {
    __m256 totals[4];
    UNROLL(4)
    for (size_t v = 0; v < 4; v++) totals[v] = _mm256_loadu_ps(sums + 8 * v);
    for (size_t input = 0; input < inputs; input++, weights += width) {
        UNROLL(4)
        for (size_t v = 0; v < 4; v++)
            totals[v] = _mm256_fmadd_ps(_mm256_set1_ps(x[input]), _mm256_loadu_ps(weights + 8 * v), totals[v]);
    }
    UNROLL(4)
    for (size_t v = 0; v < 4; v++) _mm256_storeu_ps(sums + 8 * v, totals[v]);
}

KERNEL void look_up(float *sums, const float *tables, const uint32_t *weights, size_t words, size_t width) {
    __m256 totals[4];
    UNROLL(4)
    for (size_t v = 0; v < 4; v++) totals[v] = _mm256_loadu_ps(sums + 8 * v);
    for (size_t word = 0; word < words; word++, weights += width) {
        __m256i bits[4];
        UNROLL(4)
        for (size_t v = 0; v < 4; v++) bits[v] = _mm256_loadu_si256((const void *)(weights + 8 * v));
        UNROLL(11)
        for (size_t table = 0; table < TABLES; table++, tables += ENTRIES) {
            UNROLL(4)
            for (size_t v = 0; v < 4; v++) {
                /* The permutation reads only the lowest three bits of each lane. */
                totals[v] = _mm256_add_ps(totals[v], _mm256_permutevar8x32_ps(_mm256_loadu_ps(tables), bits[v]));
                bits[v] = _mm256_srli_epi32(bits[v], GROUP);
            }
        }
    }
    UNROLL(4)
    for (size_t v = 0; v < 4; v++) _mm256_storeu_ps(sums + 8 * v, totals[v]);
}

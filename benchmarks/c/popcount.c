/* How fast one core can XOR, count and add bits that are already in registers. Returns how many it counted. */
#include <immintrin.h>

#define ROUNDS 100000

double count_bits(int seed) {
    __m512i weights[8], totals[8], x = _mm512_set1_epi32(seed);
    for (int i = 0; i < 8; i++) weights[i] = totals[i] = _mm512_set1_epi32(seed + i);
    for (int round = 0; round < ROUNDS; round++) {
        __asm__ volatile("" : "+v"(x)); /* The compiler must not see that it stays the same. */
        for (int i = 0; i < 8; i++)
            totals[i] = _mm512_add_epi32(totals[i], _mm512_popcnt_epi32(_mm512_xor_si512(x, weights[i])));
    }
    for (int i = 0; i < 8; i++) __asm__ volatile("" : : "v"(totals[i]));
    return 512.0 * 8 * ROUNDS;
}

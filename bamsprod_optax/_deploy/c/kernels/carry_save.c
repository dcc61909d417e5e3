/* `count` for AVX-512 with no population count, as on Skylake and Cascade Lake, by carry-save adders (Harley-Seal).
 *
 * Each lane keeps the number of differing bits at each of its 32 places in four bit planes, worth 1, 2, 4 and 8. Only
 * those planes, and one carry for every 16 words, then need their bits counted. */
#define CARRY_SAVE
#define LANES 16
#define ZEROS _mm512_setzero_si512()

/* Truth tables for `vpternlog`, which computes any function of three bits a, b and c. */
#define PARITY 0x96   /* a ^ b ^ c */
#define MAJORITY 0xe8 /* a + b + c >= 2 */
#define FALLS 0x74    /* (a & ~b) | (b & ~c) */

/* Adds two vectors of bits to a plane, and returns the carries. */
KERNEL __m512i add_bits(__m512i *plane, __m512i a, __m512i b) {
    __m512i carries = _mm512_ternarylogic_epi32(a, b, *plane, MAJORITY);
    *plane = _mm512_ternarylogic_epi32(b, a, *plane, PARITY);
    return carries;
}

/* The same for the differing bits of two words. Each toggles the plane, and a bit that falls from 1 to 0 carries. */
KERNEL __m512i add_words(__m512i *plane, const uint32_t *x, const uint32_t *weights, size_t width) {
    __m512i before = *plane;
    __m512i between =
        _mm512_ternarylogic_epi32(_mm512_loadu_si512(weights), before, _mm512_set1_epi32((int)x[0]), PARITY);
    *plane =
        _mm512_ternarylogic_epi32(_mm512_loadu_si512(weights + width), between, _mm512_set1_epi32((int)x[1]), PARITY);
    return _mm512_ternarylogic_epi32(before, between, *plane, FALLS);
}

/* Adds `worth` to each byte for every set bit in that byte of `bits`. A table holds each nibble's count. */
KERNEL __m512i count_bytes(__m512i bytes, __m512i bits, int worth) {
    const __m128i counts =
        _mm_setr_epi32(0x02010100 * worth, 0x03020201 * worth, 0x03020201 * worth, 0x04030302 * worth);
    const __m512i table = _mm512_broadcast_i32x4(counts), nibble = _mm512_set1_epi8(15);
    __m512i low = _mm512_shuffle_epi8(table, _mm512_and_si512(bits, nibble));
    __m512i high = _mm512_shuffle_epi8(table, _mm512_and_si512(_mm512_srli_epi16(bits, 4), nibble));
    return _mm512_add_epi8(bytes, _mm512_add_epi8(low, high));
}

/* Adds `worth` times each lane's four bytes to `counts`. */
KERNEL __m512i sum_bytes(__m512i counts, __m512i bytes, short worth) {
    __m512i pairs = _mm512_maddubs_epi16(bytes, _mm512_set1_epi8(1));
    return _mm512_add_epi32(counts, _mm512_madd_epi16(pairs, _mm512_set1_epi16(worth)));
}

/* Each of these adds twice as many words as the one before it, and returns carries that are worth that many. */
KERNEL __m512i add_4(__m512i *planes, const uint32_t *x, const uint32_t *weights, size_t width) {
    __m512i first = add_words(planes, x, weights, width);
    return add_bits(planes + 1, first, add_words(planes, x + 2, weights + 2 * width, width));
}

KERNEL __m512i add_8(__m512i *planes, const uint32_t *x, const uint32_t *weights, size_t width) {
    __m512i first = add_4(planes, x, weights, width);
    return add_bits(planes + 2, first, add_4(planes, x + 4, weights + 4 * width, width));
}

KERNEL __m512i add_16(__m512i *planes, const uint32_t *x, const uint32_t *weights, size_t width) {
    __m512i first = add_8(planes, x, weights, width);
    return add_bits(planes + 3, first, add_8(planes, x + 8, weights + 8 * width, width));
}

KERNEL __m512i count_lanes(__m512i counts, const uint32_t *x, const uint32_t *weights, size_t words, size_t width) {
    __m512i planes[4] = {ZEROS, ZEROS, ZEROS, ZEROS}, bytes = ZEROS;
    /* The words beyond a multiple of 16 go first, because their carries can start the planes that are still empty. */
    if (words & 1) planes[0] = differing(x[0], weights);
    if (words & 2) planes[1] = add_words(planes, x + words % 2, weights + words % 2 * width, width);
    if (words & 4) planes[2] = add_4(planes, x + words % 4, weights + words % 4 * width, width);
    if (words & 8) planes[3] = add_8(planes, x + words % 8, weights + words % 8 * width, width);
    for (size_t word = words % 16; word < words; word += 16)
        counts = sum_bytes(counts, count_bytes(ZEROS, add_16(planes, x + word, weights + word * width, width), 1), 16);
    UNROLL(4)
    for (int plane = 0; plane < 4; plane++)
        if (words >> plane) bytes = count_bytes(bytes, planes[plane], 1 << plane);
    return sum_bytes(counts, bytes, 1);
}

KERNEL void count(tally *total, const uint32_t *x, const uint32_t *weights, size_t words, size_t width) {
    UNROLL(2)
    for (size_t v = 0; v < TILE / LANES; v++)
        if (v * LANES < width) total->counts[v] = count_lanes(total->counts[v], x, weights + v * LANES, words, width);
}

KERNEL void subtract(float *sums, const float *terms) {
    for (size_t i = 0; i < TILE; i += LANES)
        _mm512_storeu_ps(sums + i, _mm512_sub_ps(_mm512_loadu_ps(sums + i), _mm512_loadu_ps(terms + i)));
}

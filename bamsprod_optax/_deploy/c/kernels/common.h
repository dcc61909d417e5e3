/* What the kernels share.
 *
 * Signs are packed 32 channels to a word, first channel lowest, with 1 for +1 and spare bits 0. A layer's outputs are
 * computed a tile of 32 at a time, and a tile's weights lie together: one row for each word or real input, and in that
 * row one value for each output. The last tile may be narrower. Vector code still reads 32 values of it, so each array
 * of weights ends with some zeros. */
#ifndef BAMSPROD_COMMON
#define BAMSPROD_COMMON

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define TILE 32

#if defined(__GNUC__) && !defined(__OPTIMIZE_SIZE__)
/* Inlined, a kernel is compiled for each layer's own sizes. */
#define KERNEL static inline __attribute__((always_inline, unused))
#elif defined(__GNUC__)
#define KERNEL static inline __attribute__((unused))
#elif defined(_MSC_VER)
#define KERNEL static __forceinline
#else
#define KERNEL static inline
#endif

#ifdef __GNUC__
#define ALIGNED __attribute__((aligned(64)))
#elif defined(_MSC_VER)
#define ALIGNED __declspec(align(64))
#define restrict __restrict
#else
#define ALIGNED
#endif

#if (defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 8)) && !defined(__OPTIMIZE_SIZE__)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(most) PRAGMA(GCC unroll most)
#else
#define UNROLL(most)
#endif

KERNEL size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Each processor's file defines a type and five functions on a tile that is `width` outputs wide:
 *
 * tally         how many bits have differed so far, for each output. It starts as zeros.
 * count         adds the bits in which `words` words of input differ from their rows of weights.
 * to_sums       writes `terms - weight * tally`.
 * at_least      sets bit i where `x[i] >= levels[i]`.
 * multiply_add  adds `inputs` real inputs, each times its row of real weights.
 * look_up       adds real inputs times packed weights. For each GROUP inputs of a word, a table holds their sum under
 *               every choice of signs, so GROUP bits of weights pick one entry. */
#define TABLES ((32 + GROUP - 1) / GROUP) /* for one word */
#define ENTRIES ((size_t)1 << GROUP)

#endif

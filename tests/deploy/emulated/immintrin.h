/* Stands in for the compiler's header, so that the AVX-512 kernels run on any processor. SIMDe does the work. */
#pragma GCC system_header
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifndef __mmask16
typedef simde__mmask16 __mmask16;
#endif

/* SIMDe 0.7 gives this one the wrong arguments, and lacks the next two. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#ifndef _mm512_cvtepi32_ps
static inline simde__m512 _mm512_cvtepi32_ps(simde__m512i a) {
    simde__m512i_private from = simde__m512i_to_private(a);
    simde__m512_private to;
    for (int i = 0; i < 16; i++) to.f32[i] = (float)from.i32[i];
    return simde__m512_from_private(to);
}
#endif

#ifndef _mm512_mulhi_epu16
static inline simde__m512i _mm512_mulhi_epu16(simde__m512i a, simde__m512i b) {
    simde__m512i_private x = simde__m512i_to_private(a), y = simde__m512i_to_private(b);
    for (int i = 0; i < 32; i++) x.u16[i] = (uint16_t)((uint32_t)x.u16[i] * y.u16[i] >> 16);
    return simde__m512i_from_private(x);
}
#endif

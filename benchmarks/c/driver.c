/* Runs an exported net.c on the floats in the file "input", and writes the file "output". */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
/* A bare Cortex-M, whose files are the emulator's. It prints how deep the call went into the stack. */
extern void _start(void);
extern uint32_t stack_top;

static void reset(void) {
    *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* Turns the floating-point unit on. */
    _start();
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*reset)(void);
} vectors = {&stack_top, reset};

static void predict(const float *input, float *output, size_t batch) {
    enum { PAINTED = 16384, PAINT = 0x5aa55aa5 };
    volatile uint32_t *stack;
    int depth = PAINTED;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    for (int i = 1; i <= PAINTED; i++) stack[-i] = PAINT;
    net_predict(input, output, batch);
    while (stack[-depth] == PAINT) depth--;
    printf("%d\n", 4 * depth);
}
#else
#define predict net_predict
#endif

int main(void) {
    FILE *in = fopen("input", "rb"), *out = fopen("output", "wb");
    if (!in || !out || fseek(in, 0, SEEK_END)) return 1;
    size_t batch = (size_t)ftell(in) / sizeof(float[NET_INPUT_SIZE]);
    /* Of the exact size, so that a sanitizer sees any access beyond them. */
    float *input = malloc(batch * sizeof(float[NET_INPUT_SIZE]));
    float *output = malloc(batch * sizeof(float[NET_OUTPUT_SIZE]));
    int failed = fseek(in, 0, SEEK_SET) || fread(input, sizeof(float[NET_INPUT_SIZE]), batch, in) != batch;
    if (!failed) {
        predict(input, output, batch);
        failed = fwrite(output, sizeof(float[NET_OUTPUT_SIZE]), batch, out) != batch;
    }
    free(input);
    free(output);
    return fclose(in) || fclose(out) || failed;
}

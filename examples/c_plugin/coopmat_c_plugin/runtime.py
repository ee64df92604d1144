"""The imaginary machine. Blocks run in turn, and the threads of a block are coroutines."""

RUNTIME = r"""
#define _XOPEN_SOURCE 700
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define EACH(count) for (int i = 0; i < count; i++)
#define BITS(T, U, bits) (((union { U raw; T value; }){bits}).value)
#define SATURATED(T, x, low, high) (x != x ? 0 : x <= low ? (T)low : x >= high ? (T)high : (T)x)
#define OFFERED(T, lane) ((const T *)offers[*thread_id / LANES * LANES + lane])
#define FORMAT(x) _Generic(x, char *: "%s", double: "%.9g", int64_t: "%jd", default: "%ju")
#define PRINT(x) printf(FORMAT(x), x)

enum { STACK = 1 << 20 };
static int thread_id[1], block_id[3], grid_size[3];
static long arrivals[2][THREADS];
static char finished[THREADS];
static ucontext_t scheduler, threads[THREADS];
static const void *offers[THREADS];
static const char *failure;
static void **arguments;
static void kernel(void);

/* Waits until each of these threads has come as often as this one, or has returned. */
static void meet(long *counts, int first, int size) {
    long goal = ++counts[*thread_id];
    for (int i = first; i < first + size; i++)
        while (counts[i] < goal && !finished[i]) swapcontext(&threads[*thread_id], &scheduler);
}
static void block_barrier(void) { meet(arrivals[0], 0, THREADS); }
static void warp_barrier(void) { meet(arrivals[1], *thread_id / LANES * LANES, LANES); }
/* Lets the warp's other lanes read these registers, until the next warp_barrier. */
static void offer(const void *registers) { offers[*thread_id] = registers; warp_barrier(); }
static void run_thread(void) { kernel(); finished[*thread_id] = 1; }

const char *launch(void **given, int x, int y, int z) {
    char *stacks = malloc((size_t)THREADS * STACK);
    failure = stacks ? NULL : "there is no memory for the threads' stacks";
    arguments = given, grid_size[0] = x, grid_size[1] = y, grid_size[2] = z;
    for (int block = 0; block < x * y * z && !failure; block++) {
        block_id[0] = block % x, block_id[1] = block / x % y, block_id[2] = block / x / y;
        memset(arrivals, 0, sizeof arrivals), memset(finished, 0, sizeof finished);
        EACH(THREADS) {
            getcontext(&threads[i]);
            threads[i].uc_stack = (stack_t){.ss_sp = stacks + (size_t)i * STACK, .ss_size = STACK};
            threads[i].uc_link = &scheduler;
            makecontext(&threads[i], run_thread, 0);
        }
        while (!failure && memchr(finished, 0, THREADS))
            EACH(THREADS) if (!finished[*thread_id = i]) swapcontext(&scheduler, &threads[i]);
    }
    free(stacks);
    return failure;
}
"""

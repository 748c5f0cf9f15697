// The tensor cores' instructions.
//
// A tile in shared memory is a row of "planes". A plane holds one piece of each of the tile's rows, so eight rows of
// it are the 128-byte block that both `ldmatrix` and `wgmma` read, and a tile may start at any row. One step of a
// product sums over two pieces' worth of values. Of a warp's 16 x N sums, thread 4g + t holds sums[4j + 2r + e] for
// row g + 8r and column 8j + 2t + e.
#pragma once

#include "common.cuh"

DEVICE void mma(float *sums, const Word *a, const Word *b) {
#ifdef PRODUCTS_HALF
#define MMA_SHAPE "m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define MMA_SHAPE "m16n8k8.row.col.f32.tf32.tf32.f32"
#endif
    asm("mma.sync.aligned." MMA_SHAPE " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Adds one step to 16 x 16 sums.
DEVICE void multiply(float *sums, const Word *a, const Word *b) {
#ifdef PRODUCTS_HALF
    mma(sums, a, b), mma(sums + 4, a, b + 2);
#else
    Word high[8];
    UNROLL for (int i = 0; i < 8; i++) high[i] = round_tf32(i < 4 ? a[i] : b[i - 4]);
#ifdef PRODUCTS_TF32
    mma(sums, high, high + 4), mma(sums + 4, high, high + 6);
#else
    // Each operand is split into two TF32 numbers, which hold 22 of its bits (Ootomo and Yokota 2022). The running
    // sum stays outside the tensor cores, which round towards zero.
    Word low[8];
    UNROLL for (int i = 0; i < 8; i++) {
        float rest = __uint_as_float(i < 4 ? a[i] : b[i - 4]) - __uint_as_float(high[i] & 0xffffe000);
        low[i] = round_tf32(__float_as_uint(rest));
    }
    UNROLL for (int j = 0; j < 2; j++) {
        float step[4] = {};
        mma(step, low, high + 4 + 2 * j), mma(step, high, low + 4 + 2 * j), mma(step, high, high + 4 + 2 * j);
        UNROLL for (int i = 0; i < 4; i++) sums[4 * j + i] += step[i];
    }
#endif
#endif
}

// A right operand for a sum along the pieces: 16 rows from `tile` on, in its plane and the next.
DEVICE void load_along(Word *b, Word tile, int plane) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(tile + lane() / 8 % 2 * plane + (lane() / 16 * 8 + lane() % 8) * 16)
                 : "memory");
}

// A right operand for a sum across the rows: 16 channels from `tile` on. In bf16 a step has a second eight rows,
// `further` bytes on. In f32 thread t takes rows 2t and 2t + 1, which is how it holds sums.
DEVICE void load_across(Word *b, Word tile, int plane, int further = 128) {
#ifdef PRODUCTS_HALF
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(tile + lane() / 16 * plane + lane() / 8 % 2 * further + lane() % 8 * 16)
                 : "memory");
#else
    tile += lane() / 16 * plane + lane() / 4 % 4 * 4 + lane() % 4 * 32;
    UNROLL for (int i = 0; i < 4; i++)
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(b[i]) : "r"(tile + i / 2 * 2 * plane + i % 2 * 16) : "memory");
#endif
}

// Turns what either function loaded into a left operand.
DEVICE void as_left(Word *a) {
    Word second = a[1];
    a[1] = a[2], a[2] = second;
}

#ifdef HOPPER
// An operand of `wgmma`: the bytes between its blocks along the sum, and between those along its other axis.
DEVICE unsigned long long descriptor(Word tile, int summed, int other) {
    return (unsigned long long)(other / 16) << 32 | Word(summed / 16 << 16 | (tile & 0x3ffff) / 16);
}

// Lets `wgmma` see what this thread has written to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the sums across this point.
template <int COUNT> DEVICE void pin(float (&sums)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define NAMES_32 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define NAMES_64 NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define NAMES_96 NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define NAMES_128 NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define NAMES_160 NAMES_128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"
#define NAMES_192 NAMES_160 ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define SUMS_192 SUMS_128, SIXTEEN(64), SIXTEEN(80)

#ifdef PRODUCTS_HALF
#define WGMMA_TEXT(N, across) "k16.f32.bf16.bf16 {" NAMES_##N "}, %0, %1, 1, 1, 1, " #across ", " #across ";"
#else
#define WGMMA_TEXT(N, across) "k8.f32.tf32.tf32 {" NAMES_##N "}, %0, %1, 1, 1, 1;"
#endif
// Four warps add one step to 64 x N sums, along the pieces or (in bf16 only) across the rows of both tiles.
#define WGMMA(name, N, across)                                                                                        \
    DEVICE void name(float (&sums)[N / 2], unsigned long long a, unsigned long long b) {                              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N WGMMA_TEXT(N, across) : "+l"(a), "+l"(b), SUMS_##N);      \
    }
WGMMA(group_along, 32, 0)
WGMMA(group_along, 64, 0)
WGMMA(group_along, 96, 0)
WGMMA(group_along, 128, 0)
WGMMA(group_along, 192, 0)

#ifdef PRODUCTS_HALF
WGMMA(group_across, 32, 1)
WGMMA(group_across, 64, 1)
WGMMA(group_across, 96, 1)
#endif
#endif

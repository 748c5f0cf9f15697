// Convolution as an implicit matrix product, for any window and any GPU.
#pragma once

#include "products.cuh"

// Grid: columns of 32 x pieces x phases.
KERNEL pack(Window w, const float *plain, const float *bias, int inputs, int transposed, uint4 *packed) {
    int column = blockIdx.x * 32 + threadIdx.x, piece = blockIdx.y * blockDim.y + threadIdx.y, phase = blockIdx.z;
    if (piece >= w.pieces) return;
    for (int tap = 0; tap < taps(w); tap++) {
        float values[PIECE];
        UNROLL for (int i = 0; i < PIECE; i++)
            values[i] = packed_weight(w, plain, inputs, transposed, phase, tap, piece * PIECE + i, column);
        uint4 rounded = operand(values);
#ifdef PRODUCTS_TF32
        // Without the ignored bits, rounding once more changes nothing.
        rounded = {rounded.x & ~0x1fff, rounded.y & ~0x1fff, rounded.z & ~0x1fff, rounded.w & ~0x1fff};
#endif
        packed[packed_piece(w, phase, tap, piece, column)] = rounded;
    }
    if (piece == 0 && phase == 0)
        ((float *)(packed + packed_bias(w)))[column] = !transposed && column < w.outputs ? bias[column] : 0;
}

// What a convolution reads and writes besides its input.
struct Ends {
    const uint4 *filter;
    Value *residual, *result;
    int residual_halved;  // whether the residual is to be doubled
    int activation;       // in the order of `Activation`
};

// A thread holds two 16-row blocks of sums, so four pixels. This is channel i of its eight in a block of 32 columns.
template <int COUNT> DEVICE float &sum_at(float (&sums)[2][COUNT], int pixel, int block, int i) {
    return sums[pixel / 2][16 * block + i / 2 * 4 + pixel % 2 * 2 + i % 2];
}

// Starts the sums from the bias and the residual. Only with RAGGED may a block reach beyond the outputs.
template <bool RAGGED, int COUNT>
DEVICE void start_sums(float (&sums)[2][COUNT], const Window &w, const Ends &ends, int column, const int *pixels) {
    int first = column + lane() % 4 * 8;
    UNROLL for (int pixel = 0; pixel < 4; pixel++) UNROLL for (int block = 0; block < COUNT / 16; block++)
        UNROLL for (int i = 0; i < 8; i++) sum_at(sums, pixel, block, i) = 0;
    if (ends.residual) {
        UNROLL for (int pixel = 0; pixel < 4; pixel++) UNROLL for (int block = 0; block < COUNT / 16; block++) {
            // A pixel outside reads the first one instead, which spares a branch between the loads.
            float values[8];
            if (RAGGED) Stack{ends.residual, 0, w.outputs, 0}.load(max(pixels[pixel], 0), first + 32 * block, values);
            else load_eight(ends.residual + size_t(max(pixels[pixel], 0)) * w.outputs + first + 32 * block, values);
            UNROLL for (int i = 0; i < 8; i++) sum_at(sums, pixel, block, i) = values[i];
        }
    }
    const float2 *bias = (const float2 *)(ends.filter + packed_bias(w)) + first / 2;
    UNROLL for (int block = 0; block < COUNT / 16; block++) UNROLL for (int i = 0; i < 4; i++) {
        float2 two = !RAGGED || column + 32 * block < w.padded_outputs ? __ldg(bias + 16 * block + i) : float2{};
        UNROLL for (int pixel = 0; pixel < 4; pixel++)
            sum_at(sums, pixel, block, 2 * i) += two.x, sum_at(sums, pixel, block, 2 * i + 1) += two.y;
    }
}

DEVICE float activate(float x, int activation) {
    if (activation == 1) return x < 0 ? 0 : x;
    if (activation == 2) return 0.5f * x * (1 + erff(x * 0.70710678f));
    return x * sigmoid(1.702f * x);
}

namespace portable {
constexpr int PIXELS = 128, COLUMNS = 64, STAGES = 3;
constexpr int A_PLANE = (PIXELS + 1) * 16, B_PLANE = COLUMNS * 16, STAGE = 8 * (A_PLANE + B_PLANE);
}

// A block makes 128 pixels x 64 outputs, eight pieces of (tap, channel) at a time. Grid: tiles x phases.
SHARED(conv, portable::STAGES * portable::STAGE)
KERNEL __launch_bounds__(128) conv(Window w, const uint4 *input, Ends ends) {
    using namespace portable;
    int across = cover(w.padded_outputs, COLUMNS), phase = blockIdx.y, warp = threadIdx.x / 32;
    int first = blockIdx.x / across * PIXELS, column = blockIdx.x % across * COLUMNS, depth = taps(w) * w.pieces;
    Word base = shared_address(shared_memory);

    Place corners[8];
    UNROLL for (int i = 0; i < 8; i++) corners[i] = first_tap(w, phase, nth_place(w, first + threadIdx.x / 8 + 16 * i));
    auto fetch = [&](int chunk) {
        Word stage = base + chunk % STAGES * STAGE;
        int k = 8 * chunk + threadIdx.x % 8, tap = k / w.pieces, piece = k % w.pieces;
        int dy = tap / w.kernel_columns, dx = tap % w.kernel_columns;
        UNROLL for (int i = 0; i < 8; i++) {
            int pixel = k < depth ? input_pixel(w, {corners[i].picture, corners[i].y + dy, corners[i].x + dx}) : -1;
            copy_piece(stage + threadIdx.x % 8 * A_PLANE + (threadIdx.x / 8 + 16 * i) * 16,
                       input + size_t(max(pixel, 0)) * w.pieces + piece, pixel >= 0);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            int plane = threadIdx.x / COLUMNS + 2 * i, row = threadIdx.x % COLUMNS;
            bool real = 8 * chunk + plane < depth && column + row < w.padded_outputs;
            copy_piece(stage + 8 * A_PLANE + plane * B_PLANE + row * 16,
                       ends.filter + (real ? packed_piece(w, phase, 0, 8 * chunk + plane, column + row) : 0), real);
        }
        commit_copies();
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);

    float sums[2][COLUMNS / 2];
    int pixels[4];
    auto locate = [&](int halved) {
        UNROLL for (int i = 0; i < 4; i++)
            pixels[i] = result_pixel(w, phase, nth_place(w, first + 32 * warp + 8 * i + lane() / 4), halved);
    };
    locate(ends.residual_halved);
    start_sums<true>(sums, w, ends, column, pixels);

    for (int chunk = 0; 8 * chunk < depth; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1);
        Word stage = base + chunk % STAGES * STAGE;
        UNROLL for (int step = 0; step < 4; step++) {
            Word a[2][4], b[4];
            UNROLL for (int m = 0; m < 2; m++)
                load_along(a[m], stage + 2 * step * A_PLANE + (32 * warp + 16 * m) * 16, A_PLANE), as_left(a[m]);
            UNROLL for (int j = 0; j < COLUMNS / 16; j++) {
                load_along(b, stage + 8 * A_PLANE + 2 * step * B_PLANE + j * 256, B_PLANE);
                UNROLL for (int m = 0; m < 2; m++) multiply(sums[m] + 8 * j, a[m], b);
            }
        }
    }
    await_copies<0>();

    locate(0);
    UNROLL for (int pixel = 0; pixel < 4; pixel++) UNROLL for (int block = 0; block < COLUMNS / 32; block++) {
        float values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = sum_at(sums, pixel, block, i);
        if (ends.activation) {
            UNROLL for (int i = 0; i < 8; i++) values[i] = activate(values[i], ends.activation);
        }
        if (pixels[pixel] >= 0)
            Stack{ends.result, 0, w.outputs, 0}.store(pixels[pixel], column + 32 * block + lane() % 4 * 8, values);
    }
}

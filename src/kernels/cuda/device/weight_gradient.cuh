// The gradient of a 3x3 or 1x1 filter: for each tap, the sum over pixels of input x gradient of the result.
//
// A block sums a share of the pixels for 64 inputs x N outputs x all taps; each of its three groups of four warps has
// one row of taps. A second kernel adds the shares in order.
#pragma once

#include "products.cuh"

namespace wgrad {
// A tile is ROWS x 8 pixels.
constexpr int ROWS = PIECE == 8 ? 16 : 4, BORDERED = (ROWS + 2) * 10, X_PIECES = 64 / PIECE;
constexpr int X_PLANE = (BORDERED + 1) * 16, D_PLANE = (ROWS * 8 + 1) * 16;
#ifdef HOPPER_HALF
constexpr int AHEAD = 2, STAGES = 4;
#else
constexpr int AHEAD = 1, STAGES = 2;
#endif
template <int N> constexpr int STAGE = X_PIECES * X_PLANE + N / PIECE * D_PLANE;

// Adds one tile to the sums of the taps FIRST to LAST of a row.
template <int N, int FIRST, int LAST> DEVICE void add_tile(float (&sums)[3][N / 2], Word x, Word d) {
    constexpr int STEP_ROWS = PIECE / 4;
#ifdef HOPPER_HALF
    auto a = descriptor(x, 160, X_PLANE), b = descriptor(d, 128, D_PLANE);
    begin_products();
    UNROLL for (int row = 0; row < ROWS; row += STEP_ROWS) UNROLL for (int dx = FIRST; dx <= LAST; dx++)
        group_across(sums[dx], a + row * 10 + dx, b + row * 8);
    commit_products();
#else
    x += threadIdx.x / 32 % 4 * (16 / PIECE) * X_PLANE;
    _Pragma("unroll 2") for (int row = 0; row < ROWS; row += STEP_ROWS) {
        Word a[3][4], b[4];
        UNROLL for (int dx = FIRST; dx <= LAST; dx++) load_across(a[dx], x + (row * 10 + dx) * 16, X_PLANE, 160), as_left(a[dx]);
        UNROLL for (int j = 0; j < N / 16; j++) {
            load_across(b, d + j * (16 / PIECE) * D_PLANE + row * 128, D_PLANE);
            UNROLL for (int dx = FIRST; dx <= LAST; dx++) multiply(sums[dx] + 8 * j, a[dx], b);
        }
    }
#endif
}

// `d_result` has the padded outputs. `shares` is shares x taps x outputs x inputs. Grid: blocks of channels x shares.
template <int N, bool WIDE>
DEVICE void sum_share(const Window &w, const uint4 *input, const uint4 *d_result, int inputs, float *shares) {
    int across = cover(w.padded_outputs, N), channel = blockIdx.x / across * 64, column = blockIdx.x % across * N;
    long long tiles = (long long)w.pictures * cover(w.rows, ROWS) * cover(w.columns, 8);
    int first = tiles * blockIdx.y / gridDim.y, count = tiles * (blockIdx.y + 1) / gridDim.y - first;
    int dy = __shfl_sync(~0u, threadIdx.x / 128, 0);
    Word base = shared_address(shared_memory);

    Place next = nth_tile(w, first, ROWS, 8);
    auto fetch = [&](int tile) {
        Word x = base + tile % STAGES * STAGE<N>, d = x + X_PIECES * X_PLANE;
        if (tile < count) {
            int piece = channel / PIECE + threadIdx.x % X_PIECES;
            _Pragma("unroll 1") for (int i = threadIdx.x / X_PIECES; i < BORDERED; i += 384 / X_PIECES) {
                int pixel = input_pixel(w, {next.picture, next.y - 1 + i / 10, next.x - 1 + i % 10});
                bool real = pixel >= 0 && piece < w.pieces;
                if (WIDE || (unsigned(i / 10 - 1) < ROWS && unsigned(i % 10 - 1) < 8))
                    copy_piece(x + threadIdx.x % X_PIECES * X_PLANE + i * 16,
                               input + (real ? size_t(pixel) * w.pieces + piece : 0), real);
            }
            constexpr int D_PIECES = N / PIECE;
            int d_piece = column / PIECE + threadIdx.x % D_PIECES, d_pieces = w.padded_outputs / PIECE;
            _Pragma("unroll 1") for (int i = threadIdx.x / D_PIECES; i < ROWS * 8; i += 384 / D_PIECES) {
                int pixel = input_pixel(w, {next.picture, next.y + i / 8, next.x + i % 8});
                bool real = pixel >= 0 && d_piece < d_pieces;
                copy_piece(d + threadIdx.x % D_PIECES * D_PLANE + i * 16,
                           d_result + (real ? size_t(pixel) * d_pieces + d_piece : 0), real);
            }
            if ((next.x += 8) >= w.columns) next.x = 0, next.y += ROWS;
            if (next.y >= w.rows) next.y = 0, next.picture++;
        }
        commit_copies();
    };
    for (int tile = 0; tile < AHEAD; tile++) fetch(tile);

    // A 1x1 filter is the middle tap.
    constexpr int FIRST = WIDE ? 0 : 1, LAST = WIDE ? 2 : 1;
    bool busy = WIDE || dy == 1;
    float sums[3][N / 2] = {};
    for (int tile = 0; tile < count; tile++) {
        await_copies<AHEAD - 1>();
        Word x = base + tile % STAGES * STAGE<N>;
#ifdef HOPPER_HALF
        publish_shared();
        __syncthreads();
        if (busy) add_tile<N, FIRST, LAST>(sums, x + dy * 160, x + X_PIECES * X_PLANE);
        fetch(tile + AHEAD);
        await_products<1>();
#else
        __syncthreads();
        fetch(tile + AHEAD);
        if (busy) add_tile<N, FIRST, LAST>(sums, x + dy * 160, x + X_PIECES * X_PLANE);
#endif
    }
#ifdef HOPPER_HALF
    await_products<0>();
    UNROLL for (int dx = FIRST; dx <= LAST; dx++) pin(sums[dx]);
#endif
    if (!busy) return;
    channel += threadIdx.x / 32 % 4 * 16 + lane() / 4, column += lane() % 4 * 2;
    UNROLL for (int dx = FIRST; dx <= LAST; dx++) {
        float *tap = shares + size_t(WIDE ? blockIdx.y * 9 + dy * 3 + dx : blockIdx.y) * w.outputs * inputs;
        UNROLL for (int i = 0; i < N / 2; i++) {
            int output = column + i / 4 * 8 + i % 2, input = channel + i / 2 % 2 * 8;
            if (output < w.outputs && input < inputs) tap[size_t(output) * inputs + input] = sums[dx][i];
        }
    }
}
}

#define WEIGHT_GRADIENT(side, N)                                                                                      \
    SHARED(weight_gradient_##side##_##N, wgrad::STAGES * wgrad::STAGE<N>)                                             \
    KERNEL __launch_bounds__(384, 1)                                                                                  \
        weight_gradient_##side##_##N(Window w, const uint4 *input, const uint4 *d_result, int inputs, float *shares) { \
        wgrad::sum_share<N, side == 3>(w, input, d_result, inputs, shares);                                           \
    }
WEIGHT_GRADIENT(1, 96)
WEIGHT_GRADIENT(3, 32)
WEIGHT_GRADIENT(3, 64)

// Adds the shares to a gradient of pairs (output, input) x taps. A block is 32 pairs x taps.
KERNEL add_shares(const float *shares, int count, size_t pairs, float *gradient) {
    __shared__ float turned[32 * 9];
    size_t first = size_t(blockIdx.x) * 32, taps = blockDim.y;
    float sum = 0;
    if (first + threadIdx.x < pairs) {
        _Pragma("unroll 8") for (int i = 0; i < count; i++) sum += shares[(i * taps + threadIdx.y) * pairs + first + threadIdx.x];
    }
    turned[threadIdx.x * taps + threadIdx.y] = sum;
    __syncthreads();
    int own = threadIdx.y * 32 + threadIdx.x;
    if (first * taps + own < pairs * taps) gradient[first * taps + own] += turned[own];
}

// Attention without the matrix of scores (Dao 2023).
//
// A block owns 128 tokens of one head, 16 a warp, and the other side passes by in tiles of 64. The way back is two
// kernels, one that owns queries and one that owns keys, so that nothing is summed across blocks.
// Grid: blocks of tokens x heads x pictures.
#pragma once

#include "products.cuh"

namespace attend {
constexpr int PIECES = 64 / PIECE, STEPS = PIECES / 2, PLANE = 65 * 16, TILE = PIECES * PLANE;
// A stage is two tiles, then two numbers for each of their tokens.
constexpr int STAGE = 2 * TILE + 2 * 64 * 4;
// Scores become powers of two: log2(e) / sqrt(64).
constexpr float SCALE = 1.44269504f / 8;

// One head's 64 channels of each token of a picture.
struct Rows {
    Value *first;
    int pitch, count;

    // Part `part` of a tensor that has `parts` for each head.
    DEVICE Rows(Value *tensor, int tokens, int parts, int part) : pitch(gridDim.y * parts * 64), count(tokens) {
        first = tensor + size_t(blockIdx.z) * tokens * pitch + (blockIdx.y * parts + part) * 64;
    }

    DEVICE void fetch(Word tile, int start) const {
        UNROLL for (int i = 0; i < 64 * PIECES; i += 256) {
            int row = (i + threadIdx.x) / PIECES, piece = threadIdx.x % PIECES;
            const Value *from = first + size_t(min(start + row, count - 1)) * pitch + piece * PIECE;
            copy_piece(tile + piece * PLANE + row * 16, from, start + row < count);
        }
    }

    static DEVICE int own(int r) { return blockIdx.x * 128 + threadIdx.x / 32 * 16 + lane() / 4 + 8 * r; }

    // The warp's own tokens, as a left operand.
    DEVICE void load(Word (&a)[STEPS][4]) const {
        UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int i = 0; i < 4; i++)
            a[step][i] = ((const Word *)(first + size_t(min(own(i % 2), count - 1)) * pitch))[8 * step + i / 2 * 4 + lane() % 4];
    }

    DEVICE void store(const float (&sums)[32], float upper, float lower) const {
        UNROLL for (int i = 0; i < 32; i += 2) {
            if (own(i / 2 % 2) >= count) continue;
            Value *to = first + size_t(own(i / 2 % 2)) * pitch + i / 4 * 8 + lane() % 4 * 2;
            float scale = i / 2 % 2 ? lower : upper;
            if (PIECE == 8) *(Word *)to = pair_of_halves(sums[i] * scale, sums[i + 1] * scale);
            else *(float2 *)to = {sums[i] * scale, sums[i + 1] * scale};
        }
    }
};

// The index of this head's first token in a tensor of pictures x heads x tokens.
DEVICE size_t first_token(int tokens) { return size_t(blockIdx.z * gridDim.y + blockIdx.y) * tokens; }

// `scores = a tile^T`.
DEVICE void score(float (&scores)[32], const Word (&a)[STEPS][4], Word tile) {
    UNROLL for (int i = 0; i < 32; i++) scores[i] = 0;
    UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int j = 0; j < 4; j++) {
        Word b[4];
        load_along(b, tile + 2 * step * PLANE + j * 256, PLANE);
        multiply(scores + 8 * j, a[step], b);
    }
}

// `sums += weights tile`.
DEVICE void mix(float (&sums)[32], const float (&weights)[32], Word tile) {
    Word a[STEPS][4];
    UNROLL for (int step = 0; step < STEPS; step++) {
        uint4 piece = narrow(weights + step * PIECE);
        a[step][0] = piece.x, a[step][1] = piece.y, a[step][2] = piece.z, a[step][3] = piece.w;
        if (PIECE == 4) as_left(a[step]);
    }
    UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int j = 0; j < 4; j++) {
        Word b[4];
        load_across(b, tile + j * (16 / PIECE) * PLANE + step * 2 * PIECE * 16, PLANE);
        multiply(sums + 8 * j, a[step], b);
    }
}

// Calls `use(stage, first token)` on each tile of tokens, after `fetch` with the same arguments has brought it.
template <class Fetch, class Use> DEVICE void pass_by(int tokens, Fetch fetch, Use use) {
    Word base = shared_address(shared_memory);
    fetch(base, 0), commit_copies();
    for (int start = 0, stage = 0; start < tokens; start += 64, stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (start + 64 < tokens) fetch(base + (stage ^ 1) * STAGE, start + 64), commit_copies();
        use(base + stage * STAGE, start);
    }
}

DEVICE float row_sum(float value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
}

// The softmax weight of a score. The limit only matters for the zeros beyond the last token.
DEVICE float weight(float score, float log_sum) { return fast_exp2(fminf(score * SCALE - log_sum, 0)); }
}

SHARED(attention, 2 * attend::STAGE)
KERNEL __launch_bounds__(256, PIECE / 4) attention(Value *qkv, int tokens, Value *result, float *log_sums) {
    using namespace attend;
    Rows keys(qkv, tokens, 3, 1), values(qkv, tokens, 3, 2);
    Word queries[STEPS][4];
    Rows(qkv, tokens, 3, 0).load(queries);
    float sums[32] = {}, highest[2] = {-INFINITY, -INFINITY}, total[2] = {};
    auto fetch = [&](Word stage, int start) { keys.fetch(stage, start), values.fetch(stage + TILE, start); };
    pass_by(tokens, fetch, [&](Word stage, int start) {
        float scores[32];
        score(scores, queries, stage);
        if (start + 64 > tokens) {
            UNROLL for (int i = 0; i < 32; i++)
                if (start + i / 4 * 8 + lane() % 4 * 2 + i % 2 >= tokens) scores[i] = -INFINITY;
        }
        UNROLL for (int r = 0; r < 2; r++) {
            float top = -INFINITY;
            UNROLL for (int i = 2 * r; i < 32; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(highest[r], fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * SCALE);
            float fade = fast_exp2(highest[r] - top);
            highest[r] = top, total[r] *= fade;
            UNROLL for (int j = 0; j < 16; j++) {
                int i = j / 2 * 4 + 2 * r + j % 2;
                scores[i] = fast_exp2(scores[i] * SCALE - top), total[r] += scores[i], sums[i] *= fade;
            }
        }
        mix(sums, scores, stage + TILE);
    });
    UNROLL for (int r = 0; r < 2; r++) {
        total[r] = row_sum(total[r]);
        if (Rows::own(r) < tokens) log_sums[first_token(tokens) + Rows::own(r)] = highest[r] + log2f(total[r]);
    }
    Rows(result, tokens, 1, 0).store(sums, 1 / total[0], 1 / total[1]);
}

// Also leaves in `overlaps` each token's product of the result and its gradient, for the next kernel.
SHARED(query_gradient, 2 * attend::STAGE)
KERNEL __launch_bounds__(256) query_gradient(Value *qkv, int tokens, Value *result, Value *d_result,
                                             const float *log_sums, float *overlaps, Value *d_qkv) {
    using namespace attend;
    Rows keys(qkv, tokens, 3, 1), values(qkv, tokens, 3, 2), mixed(result, tokens, 1, 0), d_mixed(d_result, tokens, 1, 0);
    Word queries[STEPS][4], gradients[STEPS][4];
    Rows(qkv, tokens, 3, 0).load(queries), d_mixed.load(gradients);
    float sums[32] = {}, log_sum[2], overlap[2] = {};
    UNROLL for (int r = 0; r < 2; r++) {
        size_t token = min(Rows::own(r), tokens - 1);
        UNROLL for (int half = 0; half < 2; half++) {
            float a[8], b[8];
            size_t at = token * mixed.pitch + lane() % 4 * 16 + half * 8;
            load_eight(mixed.first + at, a), load_eight(d_mixed.first + at, b);
            UNROLL for (int i = 0; i < 8; i++) overlap[r] += a[i] * b[i];
        }
        overlap[r] = row_sum(overlap[r]), log_sum[r] = log_sums[first_token(tokens) + token];
        if (Rows::own(r) < tokens) overlaps[first_token(tokens) + token] = overlap[r];
    }
    auto fetch = [&](Word stage, int start) { keys.fetch(stage, start), values.fetch(stage + TILE, start); };
    pass_by(tokens, fetch, [&](Word stage, int) {
        float scores[32], d_weights[32];
        score(scores, queries, stage), score(d_weights, gradients, stage + TILE);
        UNROLL for (int i = 0; i < 32; i++)
            scores[i] = weight(scores[i], log_sum[i / 2 % 2]) * (d_weights[i] - overlap[i / 2 % 2]);
        mix(sums, scores, stage);
    });
    Rows(d_qkv, tokens, 3, 0).store(sums, 0.125f, 0.125f);
}

SHARED(key_value_gradient, 2 * attend::STAGE)
KERNEL __launch_bounds__(256) key_value_gradient(Value *qkv, int tokens, Value *d_result, const float *log_sums,
                                                 const float *overlaps, Value *d_qkv) {
    using namespace attend;
    Rows queries(qkv, tokens, 3, 0), d_mixed(d_result, tokens, 1, 0);
    Word keys[STEPS][4], values[STEPS][4];
    Rows(qkv, tokens, 3, 1).load(keys), Rows(qkv, tokens, 3, 2).load(values);
    float d_keys[32] = {}, d_values[32] = {};
    auto fetch = [&](Word stage, int start) {
        queries.fetch(stage, start), d_mixed.fetch(stage + TILE, start);
        const float *from = (threadIdx.x % 2 ? overlaps : log_sums) + first_token(tokens);
        if (threadIdx.x < 128)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(stage + 2 * TILE + 4 * threadIdx.x),
                         "l"(from + min(start + int(threadIdx.x / 2), tokens - 1)) : "memory");
    };
    pass_by(tokens, fetch, [&](Word stage, int) {
        auto numbers = (const float2 *)(shared_memory + (stage - shared_address(shared_memory)) + 2 * TILE) + lane() % 4 * 2;
        float weights[32], d_weights[32];
        score(weights, keys, stage);
        UNROLL for (int i = 0; i < 32; i++) weights[i] = weight(weights[i], numbers[i / 4 * 8 + i % 2].x);
        mix(d_values, weights, stage + TILE);
        score(d_weights, values, stage + TILE);
        UNROLL for (int i = 0; i < 32; i++) weights[i] *= d_weights[i] - numbers[i / 4 * 8 + i % 2].y;
        mix(d_keys, weights, stage);
    });
    Rows(d_qkv, tokens, 3, 1).store(d_keys, 0.125f, 0.125f);
    Rows(d_qkv, tokens, 3, 2).store(d_values, 1, 1);
}

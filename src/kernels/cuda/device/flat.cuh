// The small operators: changes of layout, noise, the sampler's step and Adam.
#pragma once

#include "common.cuh"

DEVICE size_t own_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Planes of `channels` x `pixels` into features of `pitch` channels. Grid: pixels x pictures.
KERNEL import_planes(const float *planes, int channels, int pixels, Value *features, int pitch, int first) {
    size_t pixel = own_index(), picture = blockIdx.y;
    if (pixel >= pixels) return;
    for (int c = 0; c < channels; c++)
        features[(picture * pixels + pixel) * pitch + first + c] = Value(planes[(picture * channels + c) * pixels + pixel]);
}

KERNEL export_planes(const Value *features, int channels, int pixels, float *planes) {
    size_t pixel = own_index(), picture = blockIdx.y;
    if (pixel >= pixels) return;
    for (int c = 0; c < channels; c++)
        planes[(picture * channels + c) * pixels + pixel] = float(features[(picture * pixels + pixel) * channels + c]);
}

KERNEL adopt(const float *values, size_t count, Value *features) {
    if (own_index() < count) features[own_index()] = Value(values[own_index()]);
}

// A thread adds eight values.
KERNEL add(const Value *a, const Value *b, size_t count, Value *sum) {
    size_t first = 8 * own_index();
    if (first + 8 > count) {
        for (size_t i = first; i < count; i++) sum[i] = Value(float(a[i]) + float(b[i]));
        return;
    }
    float x[8], y[8];
    load_eight(a + first, x), load_eight(b + first, y);
    UNROLL for (int i = 0; i < 8; i++) x[i] += y[i];
    store_eight(sum + first, x);
}

struct Key {
    Word seed[2], step, tag[2];
};

// Block `index` of `Key::fill_normal`: Philox4x32-10, then the Box-Muller rule.
DEVICE void normals(Key key, Word index, float *values) {
    Word words[4] = {index, key.step, key.tag[0], key.tag[1]};
    UNROLL for (Word round = 0; round < 10; round++) {
        Word a = words[0], c = words[2];
        words[0] = __umulhi(c, 0xCD9E8D57) ^ words[1] ^ (key.seed[0] + round * 0x9E3779B9), words[1] = c * 0xCD9E8D57;
        words[2] = __umulhi(a, 0xD2511F53) ^ words[3] ^ (key.seed[1] + round * 0xBB67AE85), words[3] = a * 0xD2511F53;
    }
    auto unit = [](Word word) { return (float(word >> 9) + 0.5f) / (1 << 23); };
    UNROLL for (int i = 0; i < 4; i += 2) {
        float radius = sqrtf(-2 * logf(unit(words[i]))), sine, cosine;
        sincospif(2 * unit(words[i + 1]), &sine, &cosine);
        values[i] = radius * cosine, values[i + 1] = radius * sine;
    }
}

// A thread makes four of a picture's `count` values. Grid: values x pictures.
KERNEL noise(const Key *keys, size_t count, float *result) {
    float z[4];
    normals(keys[blockIdx.y], own_index(), z);
    UNROLL for (int i = 0; i < 4; i++)
        if (4 * own_index() + i < count) result[blockIdx.y * count + 4 * own_index() + i] = z[i];
}

struct WalkStep {
    Word time;
    float keep, trust, anchor, spread;
};

// Counts a step as begun, and fetches its embedding. One block.
KERNEL begin_step(Word *begun, const float *embeddings, int length, Value *embedding) {
    Word step = *begun;
    for (int i = threadIdx.x; i < length; i += blockDim.x) embedding[i] = Value(embeddings[size_t(step) * length + i]);
    __syncthreads();
    if (threadIdx.x == 0) *begun = step + 1;
}

// `x = keep x + trust (x - output) + anchor start + spread z`, on the grid of `noise`.
KERNEL end_step(const Word *begun, const WalkStep *steps, const Key *keys, const Value *output, int channels, int pixels,
                const float *start, float *state) {
    WalkStep step = steps[*begun - 1];
    Key key = keys[blockIdx.y];
    key.step = step.time;
    float z[4];
    normals(key, own_index(), z);
    size_t first = size_t(blockIdx.y) * channels * pixels;
    UNROLL for (int i = 0; i < 4; i++) {
        int at = 4 * own_index() + i;
        if (at >= channels * pixels) return;
        float x = state[first + at], estimate = x - float(output[first + at % pixels * channels + at / pixels]);
        state[first + at] = step.keep * x + step.trust * estimate + step.anchor * start[first + at] + step.spread * z[i];
    }
}

// Each running mean has its (decay, 1 - decay). `average` may be null.
KERNEL adam(size_t count, float *weights, float *gradients, float *mean, float *mean_square, float *average, float scale,
            float2 first, float2 second, float2 slow, float rate, float unbias, float epsilon) {
    size_t i = own_index();
    if (i >= count) return;
    float gradient = gradients[i] * scale, m = first.x * mean[i] + first.y * gradient;
    float v = second.x * mean_square[i] + second.y * gradient * gradient, old = average ? average[i] : 0;
    float weight = weights[i] - rate * m / (unbias * sqrtf(v) + epsilon);
    weights[i] = weight, gradients[i] = 0, mean[i] = m, mean_square[i] = v;
    if (average) average[i] = slow.x * old + slow.y * weight;
}

// One sum a block.
KERNEL sum_of_squares(const float *values, size_t count, double *sums) {
    double sum = 0;
    _Pragma("unroll 4") for (size_t i = own_index(); i < count; i += gridDim.x * blockDim.x) sum += double(values[i]) * values[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

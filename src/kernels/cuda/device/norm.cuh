// The group norm with its scale-shift, SiLU and resampling, forward and backward.
//
// A norm is one line `a x + b` for each picture and channel, its "affine". The kernels that sweep over features have
// blocks of (eight channels) x pixels, and a grid of spans of pixels x channels x pictures.
#pragma once

#include "common.cuh"

constexpr int GROUPS = 32;

DEVICE int own_channel() { return (blockIdx.y * blockDim.x + threadIdx.x) * 8; }

// Calls `use` with each pixel of the picture that this thread has in its block's span.
template <class Use> DEVICE void sweep(int pixels, int span, Use use) {
    int end = min(pixels, (blockIdx.x + 1) * span);
    _Pragma("unroll 2") for (int pixel = blockIdx.x * span + threadIdx.y; pixel < end; pixel += blockDim.y) use(pixel);
}

// The steps before a filter, for a thread's channels.
struct Lines {
    float2 line[8];
    int silu;

    DEVICE Lines(const float2 *affine, int channels, int silu) : silu(silu) {
        UNROLL for (int i = 0; i < 8; i++) {
            bool given = affine && own_channel() < channels;
            line[i] = given ? affine[size_t(blockIdx.z) * channels + own_channel() + i] : float2{1, 0};
        }
    }

    DEVICE float apply(int i, float x) const {
        x = line[i].x * x + line[i].y;
        return silu ? silu_of_twice(0.5f * x) : x;
    }

    // Carries a gradient back through the activation.
    DEVICE float back(int i, float x, float gradient) const {
        float u = line[i].x * x + line[i].y, s = sigmoid(u);
        return silu ? gradient * s * (1 + u * (1 - s)) : gradient;
    }
};

// `result = factor resample(silu(a x + b))`, of `height` x `width`. `resample` is in the order of `Resample`.
KERNEL __launch_bounds__(256) prepare(int span, Stack input, const float2 *affine, int silu, int resample, float factor,
                                      int height, int width, Stack result) {
    Lines lines(affine, input.channels(), silu);
    size_t first = size_t(blockIdx.z) * height * width;
    sweep(height * width, span, [&](int pixel) {
        float sum[8] = {};
        auto add = [&](size_t from, float share) {
            float values[8];
            input.load(from, own_channel(), values);
            UNROLL for (int i = 0; i < 8; i++) sum[i] += share * lines.apply(i, values[i]);
        };
        if (resample == 0) add(first + pixel, factor);
        else if (resample == 2) add(first / 4 + pixel / width / 2 * (width / 2) + pixel % width / 2, factor);
        else {
            size_t corner = 4 * (first + pixel) - 2 * (pixel % width);
            UNROLL for (int i = 0; i < 4; i++) add(corner + i / 2 * 2 * width + i % 2, factor / 4);
        }
        result.store(first + pixel, own_channel(), sum);
    });
}

// Adds up the threads' pairs, and writes them to this block's row of pictures x spans x channels.
DEVICE void write_sums(const float2 (&own)[8], int channels, float2 *sums) {
    __shared__ float2 all[256 * 8];
    int thread = threadIdx.y * blockDim.x + threadIdx.x, width = 8 * blockDim.x;
    UNROLL for (int i = 0; i < 8; i++) all[8 * thread + i] = own[i];
    __syncthreads();
    for (int i = thread; i < width; i += blockDim.x * blockDim.y) {
        float2 sum = {};
        for (int row = 0; row < blockDim.y; row++) sum.x += all[row * width + i].x, sum.y += all[row * width + i].y;
        sums[size_t(blockIdx.z * gridDim.x + blockIdx.x) * channels + blockIdx.y * width + i] = sum;
    }
}

// Each channel's sum and sum of squares.
KERNEL __launch_bounds__(256) moments(int span, Stack input, int pixels, float2 *sums) {
    float2 own[8] = {};
    sweep(pixels, span, [&](int pixel) {
        float x[8];
        load_eight(input.at(size_t(blockIdx.z) * pixels + pixel, own_channel()), x);
        UNROLL for (int i = 0; i < 8; i++) own[i].x += x[i], own[i].y += x[i] * x[i];
    });
    write_sums(own, input.channels(), sums);
}

// Pairs of sums: pictures x parts x channels.
struct Sums {
    const float2 *pairs;
    int parts, channels;
};

struct NormWeights {
    const float *gamma, *beta;
    const Value *scale_shift;
    int channels, row_pitch;  // the pitch is 0 where all pictures share a scale-shift

    DEVICE float gain(int picture, int c) const { return scale_shift ? 1 + float(scale_shift[picture * row_pitch + c]) : 1; }
    DEVICE float shift(int picture, int c) const {
        return scale_shift ? float(scale_shift[picture * row_pitch + channels + c]) : 0;
    }
};

// From the moments of one or two inputs, the affine and each group's (mean, 1 / deviation). Grid: groups x pictures.
KERNEL __launch_bounds__(256) norm_affine(Sums first, Sums second, int pixels, float epsilon, NormWeights weights,
                                          float2 *affine, float2 *statistics) {
    int width = weights.channels / GROUPS, start = blockIdx.x * width, picture = blockIdx.y;
    double sum = 0, squares = 0;
    auto add = [&](Sums moments, int from) {
        int count = min(from + width, moments.channels) - max(from, 0);
        const float2 *pairs = moments.pairs + size_t(picture) * moments.parts * moments.channels + max(from, 0);
        _Pragma("unroll 4") for (int i = threadIdx.x; i < count * moments.parts; i += blockDim.x) {
            float2 pair = pairs[size_t(i / count) * moments.channels + i % count];
            sum += pair.x, squares += pair.y;
        }
    };
    add(first, start), add(second, start - first.channels);
    double count = double(width) * pixels, mean = block_sum(sum) / count;
    double inverse = rsqrt(fmax(block_sum(squares) / count - mean * mean, 0.0) + epsilon);
    if (threadIdx.x == 0) statistics[picture * GROUPS + blockIdx.x] = {float(mean), float(inverse)};
    for (int c = start + threadIdx.x; c < start + width; c += blockDim.x) {
        double a = inverse * weights.gamma[c], b = weights.beta[c] - a * mean, gain = weights.gain(picture, c);
        affine[size_t(picture) * weights.channels + c] = {float(a * gain), float(b * gain + weights.shift(picture, c))};
    }
}

// With d the gradient of `a x + b`: each channel's sums of d and of d x.
KERNEL __launch_bounds__(256) norm_sums(int span, Stack input, const float2 *affine, int silu, Stack gradient,
                                        int pixels, float2 *sums) {
    Lines lines(affine, input.channels(), silu);
    float2 own[8] = {};
    sweep(pixels, span, [&](int pixel) {
        float x[8], g[8];
        size_t at = size_t(blockIdx.z) * pixels + pixel;
        load_eight(input.at(at, own_channel()), x), load_eight(gradient.at(at, own_channel()), g);
        UNROLL for (int i = 0; i < 8; i++) {
            float d = lines.back(i, x[i], g[i]);
            own[i].x += d, own[i].y += d * x[i];
        }
    });
    write_sums(own, input.channels(), sums);
}

// From those sums: the scale-shift's gradient, each picture's part of gamma's and beta's, and for each group the
// (p, q) of the input's gradient `a d + p x + q`. Grid: groups x pictures.
KERNEL __launch_bounds__(256) norm_gradients(Sums sums, int pixels, NormWeights weights, const float2 *statistics,
                                             Value *d_scale_shift, float2 *d_weights, float2 *slopes) {
    int channels = weights.channels, width = channels / GROUPS, start = blockIdx.x * width, picture = blockIdx.y;
    double mean = statistics[picture * GROUPS + blockIdx.x].x, inverse = statistics[picture * GROUPS + blockIdx.x].y;
    double level = 0, tilt = 0;
    for (int c = start + threadIdx.x / 32; c < start + width; c += blockDim.x / 32) {
        double plain = 0, weighted = 0;
        _Pragma("unroll 4") for (int part = lane(); part < sums.parts; part += 32) {
            float2 pair = sums.pairs[size_t(picture * sums.parts + part) * channels + c];
            plain += pair.x, weighted += pair.y;
        }
        plain = warp_sum(plain), weighted = inverse * (warp_sum(weighted) - mean * plain);
        if (lane() > 0) continue;
        double gain = weights.gain(picture, c), gamma = weights.gamma[c];
        level += gain * gamma * plain, tilt += gain * gamma * weighted;
        d_weights[size_t(picture) * channels + c] = {float(gain * weighted), float(gain * plain)};
        if (!d_scale_shift) continue;
        d_scale_shift[size_t(picture) * 2 * channels + c] = Value(float(gamma * weighted + weights.beta[c] * plain));
        d_scale_shift[size_t(picture) * 2 * channels + channels + c] = Value(float(plain));
    }
    double count = double(width) * pixels, p = -inverse * inverse * block_sum(tilt) / count;
    double q = -inverse * block_sum(level) / count - p * mean;
    if (threadIdx.x == 0) slopes[picture * GROUPS + blockIdx.x] = {float(p), float(q)};
}

KERNEL __launch_bounds__(256) input_gradient(int span, Stack input, const float2 *affine, int silu, Stack gradient,
                                             const float2 *slopes, int pixels, Stack result) {
    Lines lines(affine, input.channels(), silu);
    float2 slope[8];
    UNROLL for (int i = 0; i < 8; i++)
        slope[i] = slopes ? slopes[blockIdx.z * GROUPS + (own_channel() + i) / (input.channels() / GROUPS)] : float2{};
    sweep(pixels, span, [&](int pixel) {
        float x[8] = {}, g[8];
        size_t at = size_t(blockIdx.z) * pixels + pixel;
        if (slopes || silu) input.load(at, own_channel(), x);
        gradient.load(at, own_channel(), g);
        UNROLL for (int i = 0; i < 8; i++)
            g[i] = lines.line[i].x * lines.back(i, x[i], g[i]) + (slope[i].x * x[i] + slope[i].y);
        result.store(at, own_channel(), g);
    });
}

// Adds the sums of one column of pairs a block to two gradients, either of which may be null.
KERNEL __launch_bounds__(128) add_columns(const float2 *pairs, int rows, int pitch, float *first, float *second) {
    double a = 0, b = 0;
    _Pragma("unroll 4") for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        float2 pair = pairs[size_t(row) * pitch + blockIdx.x];
        a += pair.x, b += pair.y;
    }
    a = block_sum(a), b = block_sum(b);
    if (threadIdx.x == 0 && first) first[blockIdx.x] += a;
    if (threadIdx.x == 0 && second) second[blockIdx.x] += b;
}

// The number format, and the moves of values that all kernels share.
//
// No kernel uses atomics: every sum has a fixed order, so results repeat to the bit.
#pragma once

#include <cuda_bf16.h>

#include "layout.h"

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
// Tells the host how much dynamic shared memory a kernel needs.
#define SHARED(kernel, bytes) extern "C" { __device__ int kernel##_shared = bytes; }

// build.rs defines one of PRODUCTS_FULL, PRODUCTS_TF32 and PRODUCTS_HALF.
#ifdef PRODUCTS_HALF
using Value = __nv_bfloat16;
#else
using Value = float;
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(PRODUCTS_FULL)
#define HOPPER
#ifdef PRODUCTS_HALF
#define HOPPER_HALF
#endif
#endif

using Word = unsigned;
// The values of a piece.
constexpr int PIECE = 16 / sizeof(Value);

extern __shared__ __align__(128) char shared_memory[];

DEVICE Word shared_address(const void *pointer) { return Word(__cvta_generic_to_shared(pointer)); }
DEVICE int lane() { return threadIdx.x % 32; }

DEVICE Word pair_of_halves(float low, float high) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<Word &>(pair);
}

DEVICE void widen(uint4 piece, float *values) {
    Word words[4] = {piece.x, piece.y, piece.z, piece.w};
    UNROLL for (int i = 0; i < PIECE; i++) {
        Word half = i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16;
        values[i] = __uint_as_float(PIECE == 8 ? half : words[i % 4]);
    }
}

DEVICE uint4 narrow(const float *values) {
    Word words[4];
    UNROLL for (int i = 0; i < 4; i++)
        words[i] = PIECE == 8 ? pair_of_halves(values[2 * i], values[2 * i + 1]) : __float_as_uint(values[i]);
    return {words[0], words[1], words[2], words[3]};
}

// The tensor cores ignore the low 13 bits of a TF32 operand, so adding half of them rounds it.
DEVICE Word round_tf32(Word value) { return value + 0x1000; }

// A piece as the tensor cores should find it.
DEVICE uint4 operand(const float *values) {
    uint4 piece = narrow(values);
#ifdef PRODUCTS_TF32
    piece = {round_tf32(piece.x), round_tf32(piece.y), round_tf32(piece.z), round_tf32(piece.w)};
#endif
    return piece;
}

DEVICE void load_eight(const Value *from, float *values) {
    UNROLL for (int i = 0; i < 8 / PIECE; i++) widen(__ldg((const uint4 *)from + i), values + i * PIECE);
}

DEVICE void store_eight(Value *to, const float *values) {
    UNROLL for (int i = 0; i < 8 / PIECE; i++) ((uint4 *)to)[i] = narrow(values + i * PIECE);
}

// Features, or two stacked along their channels. Channels beyond them read as zero and are not written.
struct Stack {
    Value *first, *second;
    int first_channels, second_channels;

    DEVICE int channels() const { return first_channels + second_channels; }
    DEVICE bool ragged() const { return (first_channels | second_channels) % 8; }

    DEVICE Value *at(size_t pixel, int channel) const {
        return channel < first_channels ? first + pixel * first_channels + channel
                                        : second + pixel * second_channels + (channel - first_channels);
    }

    DEVICE void load(size_t pixel, int channel, float *values) const {
        if (!ragged() && channel < channels()) return load_eight(at(pixel, channel), values);
        UNROLL for (int i = 0; i < 8; i++) values[i] = channel + i < channels() ? float(*at(pixel, channel + i)) : 0;
    }

    DEVICE void store(size_t pixel, int channel, const float *values) const {
        if (!ragged() && channel < channels()) return store_eight(at(pixel, channel), values);
        UNROLL for (int i = 0; i < 8; i++)
            if (channel + i < channels()) *at(pixel, channel + i) = Value(values[i]);
    }
};

// Starts to copy a piece to shared memory, or to write zeros there.
DEVICE void copy_piece(Word to, const void *from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float sigmoid(float x) {
    return PIECE == 8 ? 0.5f * fast_tanh(0.5f * x) + 0.5f : __fdividef(1, 1 + fast_exp2(-1.44269504f * x));
}

// SiLU of twice the argument: callers fold the half into the multiply-add before it.
DEVICE float silu_of_twice(float half) {
    return PIECE == 8 ? half * fast_tanh(half) + half : 2 * half * sigmoid(2 * half);
}

template <class Number> DEVICE Number warp_sum(Number value) {
    UNROLL for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// The sum over a one-dimensional block, for all of its threads.
DEVICE double block_sum(double value) {
    __shared__ double warps[32];
    value = warp_sum(value);
    __syncthreads();
    if (lane() == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane() < blockDim.x / 32 ? warps[lane()] : 0);
}

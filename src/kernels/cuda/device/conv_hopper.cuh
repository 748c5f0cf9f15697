// The U-Net's convolutions on Hopper, with the norm before them and the moments after them in the same kernel.
//
// One block a multiprocessor works through tiles of 16 x 16 pixels x N outputs. Its warps have three jobs:
// - warp 0 streams the packed filter through a ring of stages, one tap of eight pieces at a time;
// - warps 1 to 3 fetch eight pieces of the tile and its border, and normalise and activate them in place;
// - two groups of four warps multiply. A tap is only another start address in the fetched tile, so each input value
//   is fetched and activated once for all nine.
// The order of a result's sum does not depend on N, the grid or the batch.
#pragma once

#include "conv.cuh"

#ifdef HOPPER
namespace hopper {
constexpr int SIDE = 16, FETCHERS = 96, MOST_STAGES = 8;
// Shared memory: the barriers, each multiplying warp's moments, then the two rings.
constexpr int MOMENTS = 4 * MOST_STAGES * 8, RINGS = MOMENTS + 8 * 192 * 8, BYTES = 227 * 1024;

DEVICE void arrive(Word barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void await(Word barrier, Word parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier), "r"(parity) : "memory");
}

// A position in a ring of stages, each with a barrier for "full" and one for "empty".
struct Ring {
    Word barriers, first;
    int bytes, stages, stage = 0, lap = 0;

    DEVICE Word data() const { return first + stage * bytes; }
    DEVICE Word full() const { return barriers + 16 * stage; }
    DEVICE Word empty() const { return full() + 8; }
    DEVICE void await_full() const { await(full(), lap); }
    DEVICE void await_empty() const { await(empty(), lap ^ 1); }
    DEVICE void advance() {
        if (++stage == stages) stage = 0, lap ^= 1;
    }
};

// How a block divides its work and its shared memory.
template <int N> struct Plan {
    const Window &w;

    DEVICE int side() const { return SIDE + 2 * w.top; }
    // An odd length spreads the pieces of one pixel over the banks.
    DEVICE int plane() const { return (side() * side() + 1) * 16; }
    DEVICE int across() const { return w.padded_outputs / N; }
    DEVICE int parts() const { return cover(w.rows, SIDE) * cover(w.columns, SIDE) * phases(w); }
    DEVICE int tiles() const { return w.pictures * parts() * across(); }
    DEVICE int column(int tile) const { return tile % across() * N; }
    DEVICE int phase(int tile) const { return tile / across() & (phases(w) - 1); }
    DEVICE Place corner(int tile) const { return nth_tile(w, tile / across() >> 2 * w.doubling, SIDE, SIDE); }

    DEVICE Ring inputs() const {
        Word base = shared_address(shared_memory);
        return {base, base + RINGS, 8 * plane(), !w.top ? 4 : N > 128 ? 2 : 3};
    }

    DEVICE Ring filters() const {
        Ring a = inputs();
        int used = a.stages * a.bytes;
        return {a.barriers + 16 * MOST_STAGES, a.first + used, N * 128, min(MOST_STAGES, (BYTES - RINGS - used) / (N * 128))};
    }
};

template <int N> DEVICE void stream_filter(Plan<N> plan, const Ends &ends) {
    const Window &w = plan.w;
    Ring ring = plan.filters();
    for (int tile = blockIdx.x; tile < plan.tiles(); tile += gridDim.x) {
        int phase = plan.phase(tile), column = plan.column(tile);
        for (int piece = 0; piece < w.pieces; piece += 8) {
            int count = min(8, w.pieces - piece), next = tile + gridDim.x;
            if (N > 32 && ends.residual && piece + 8 >= w.pieces && next < plan.tiles()) {
                Place corner = plan.corner(next);
                for (int i = lane(); i < SIDE * SIDE; i += 32) {
                    Place place = {corner.picture, corner.y + i / SIDE, corner.x + i % SIDE};
                    int pixel = result_pixel(w, plan.phase(next), place, ends.residual_halved);
                    const Value *from = ends.residual + size_t(max(pixel, 0)) * w.outputs + plan.column(next);
                    UNROLL for (int j = 0; j < N; j += 4 * PIECE) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + j));
                }
            }
            for (int tap = 0; tap < taps(w); tap++, ring.advance()) {
                ring.await_empty();
                if (lane() == 0)
                    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                                 ::"r"(ring.full()), "r"(count * N * 16) : "memory");
                __syncwarp();
                if (lane() < count)
                    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                                 ::"r"(ring.data() + lane() * N * 16),
                                 "l"(ends.filter + packed_piece(w, phase, tap, piece + lane(), column)), "r"(N * 16),
                                 "r"(ring.full()) : "memory");
            }
        }
    }
}

// Applies `a x + b`, then with SILU the activation, to those of a thread's pieces whose bit in `real` is set.
template <bool SILU> DEVICE void transform(uint4 *pieces, int stride, Word real, const float2 *affine) {
    float2 line[PIECE];
    UNROLL for (int i = 0; i < PIECE; i++) {
        line[i] = affine ? __ldg(affine + i) : float2{1, 0};
        if (SILU) line[i].x *= 0.5f, line[i].y *= 0.5f;
    }
    await_copies<0>();
    // Two at a time, to hide latency. What is read past the last piece is still shared memory, and is not written.
    _Pragma("unroll 1") for (; real; real >>= 2, pieces += 2 * stride) {
        uint4 two[2] = {pieces[0], pieces[stride]};
        UNROLL for (int j = 0; j < 2; j++) {
            float values[PIECE];
            widen(two[j], values);
            UNROLL for (int i = 0; i < PIECE; i++) {
                values[i] = line[i].x * values[i] + line[i].y;
                if (SILU) values[i] = silu_of_twice(values[i]);
            }
            two[j] = operand(values);
            asm volatile("" : "+r"(two[j].x), "+r"(two[j].y), "+r"(two[j].z), "+r"(two[j].w));
        }
        if (real & 1) pieces[0] = two[0];
        if (real & 2) pieces[stride] = two[1];
    }
}

template <int N> DEVICE void fetch_input(Plan<N> plan, const Stack &input, const float2 *affine, int silu) {
    const Window &w = plan.w;
    Ring ring = plan.inputs();
    int thread = threadIdx.x - 32, side = plan.side();
    for (int tile = blockIdx.x; tile < plan.tiles(); tile += gridDim.x) {
        Place corner = first_tap(w, 0, plan.corner(tile));
        for (int piece = 0; piece < w.pieces; piece += 8, ring.advance()) {
            // A thread keeps to one piece, of the eight or the last four, and so to one set of coefficients.
            int shift = w.pieces - piece < 8 ? 2 : 3, own = thread & ((1 << shift) - 1), stride = FETCHERS >> shift;
            int channel = (piece + own) * PIECE, first = thread >> shift;
            int pitch = channel < input.first_channels ? input.first_channels : input.second_channels;
            const Value *from = input.at(size_t(corner.picture) * w.height * w.width, channel);
            Word to = ring.data() + own * plan.plane(), real = 0, bit = 1, inverse = w.top ? 3641 : 4096;
            ring.await_empty();
            _Pragma("unroll 3") for (int i = first; i < side * side; i += stride, bit *= 2) {
                int row = i * inverse >> 16, y = corner.y + row, x = corner.x + i - row * side;
                bool inside = unsigned(y) < unsigned(w.height) && unsigned(x) < unsigned(w.width);
                copy_piece(to + i * 16, from + size_t(inside ? unsigned(y * w.width + x) : 0) * unsigned(pitch), inside);
                real |= inside ? bit : 0;
            }
            if (PIECE == 8 && !affine) {
                asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
                continue;
            }
            commit_copies();
            uint4 *pieces = (uint4 *)(shared_memory + (to - shared_address(shared_memory))) + first;
            const float2 *line = affine ? affine + size_t(corner.picture) * w.pieces * PIECE + channel : nullptr;
            if (silu) transform<true>(pieces, stride, real, line);
            else transform<false>(pieces, stride, real, line);
            publish_shared();
            arrive(ring.full());
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Adds up eight channels' moments over the eight rows of threads. Row g is left with channel g's in `moments[0]`.
DEVICE void fold(float2 (&moments)[8]) {
    UNROLL for (int count = 4; count; count /= 2) UNROLL for (int i = 0; i < count; i++) {
        bool upper = lane() & 4 * count;
        float2 kept = upper ? moments[i + count] : moments[i], sent = upper ? moments[i] : moments[i + count];
        moments[i] = {kept.x + __shfl_xor_sync(~0u, sent.x, 4 * count), kept.y + __shfl_xor_sync(~0u, sent.y, 4 * count)};
    }
}

// Writes a group's 8 x 16 pixels, and each channel's sum and sum of squares over them to `moments`.
template <int N>
DEVICE void finish(float (&sums)[2][N / 2], const Window &w, Value *result, int column, const int *pixels,
                   float2 *moments, int group) {
    UNROLL for (int pixel = 0; pixel < 4; pixel++) UNROLL for (int block = 0; block < N / 32; block++) {
        float values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = sum_at(sums, pixel, block, i);
        int channel = column + lane() % 4 * 8;
        if (pixels[pixel] < 0) continue;
        if (N == 32) Stack{result, 0, w.outputs, 0}.store(pixels[pixel], channel, values);
        else store_eight(result + size_t(pixels[pixel]) * w.outputs + channel + 32 * block, values);
    }
    if (!moments) return;
    float2 *warps = (float2 *)(shared_memory + MOMENTS) + group * 4 * N;
    asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
    UNROLL for (int block = 0; block < N / 32; block++) {
        float2 own[8] = {};
        UNROLL for (int pixel = 0; pixel < 4; pixel++) UNROLL for (int i = 0; i < 8; i++) {
            float value = sum_at(sums, pixel, block, i);
            if (pixels[pixel] >= 0) own[i].x += value, own[i].y = fmaf(value, value, own[i].y);
        }
        fold(own);
        warps[threadIdx.x / 32 % 4 * N + 32 * block + lane() % 4 * 8 + lane() / 4] = own[0];
    }
    asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
    for (int i = threadIdx.x % 128; i < N; i += 128) {
        float2 a = warps[i], b = warps[N + i], c = warps[2 * N + i], d = warps[3 * N + i];
        moments[column + i] = {a.x + b.x + c.x + d.x, a.y + b.y + c.y + d.y};
    }
}

// `published` says whether the fetching warps have made their writes visible to the tensor cores.
template <int N> DEVICE void multiply_tiles(Plan<N> plan, bool published, const Ends &ends, float2 *moments, int group) {
    const Window &w = plan.w;
    Ring inputs = plan.inputs(), filters = plan.filters();
    int side = plan.side(), plane = plan.plane();
    for (int tile = blockIdx.x; tile < plan.tiles(); tile += gridDim.x) {
        float sums[2][N / 2];
        int pixels[4], phase = plan.phase(tile);
        // Each block of 64 rows of sums is a square of 8 x 8 pixels.
        auto locate = [&](int halved) {
            Place corner = plan.corner(tile);
            int y = corner.y + 8 * group + threadIdx.x / 32 % 4 * 2, x = corner.x + lane() / 4;
            UNROLL for (int i = 0; i < 4; i++)
                pixels[i] = result_pixel(w, phase, {corner.picture, y + i % 2, x + i / 2 * 8}, halved);
        };
        locate(ends.residual_halved);
        start_sums<N == 32>(sums, w, ends, plan.column(tile), pixels);
        pin(sums[0]), pin(sums[1]);

        // The stages that the products still in flight read.
        Word held_filter = 0, held_input = 0;
        auto release = [&] {
            if (held_filter && lane() == 0) arrive(held_filter);
            if (held_input && lane() == 0) arrive(held_input);
        };
        auto add_pieces = [&](int steps) {
            inputs.await_full();
            if (!published) publish_shared();
            Word origin = inputs.data() + ((8 * group + phase / 2) * side + phase % 2) * 16;
            _Pragma("unroll 1") for (int tap = 0, dx = 0; tap < taps(w); tap++, filters.advance()) {
                auto a = descriptor(origin + dx * 16, plane, side * 16), b = descriptor(filters.data(), N * 16, 128);
                filters.await_full();
                begin_products();
                UNROLL for (int step = 0; step < steps; step++) UNROLL for (int m = 0; m < 2; m++)
                    group_along(sums[m], a + step * (plane / 8) + 8 * m, b + step * 2 * N);
                commit_products();
                await_products<1>();
                release();
                held_filter = filters.empty(), held_input = tap + 1 == taps(w) ? inputs.empty() : 0;
                if (++dx == w.kernel_columns) dx = 0, origin += side * 16;
            }
            inputs.advance();
        };
        _Pragma("unroll 1") for (int left = w.pieces; left >= 8; left -= 8) add_pieces(4);
        if (w.pieces % 8) add_pieces(2);
        await_products<0>();
        pin(sums[0]), pin(sums[1]);
        release();

        locate(0);
        float2 *part = moments ? moments + size_t(tile / plan.across() * 2 + group) * w.outputs : nullptr;
        finish<N>(sums, w, ends.result, plan.column(tile), pixels, part, group);
    }
}

// `affine` is each picture's and channel's (a, b), or null. `moments` is pictures x parts x 2 x outputs, or null.
template <int N>
DEVICE void convolve(const Window &w, const Stack &input, const float2 *affine, int silu, const Ends &ends, float2 *moments) {
    Plan<N> plan{w};
    if (threadIdx.x < 4 * MOST_STAGES) {
        int arrivals = threadIdx.x % 2 ? 8 : threadIdx.x < 2 * MOST_STAGES ? FETCHERS : 1;
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                     ::"r"(shared_address(shared_memory) + 8 * threadIdx.x), "r"(arrivals) : "memory");
        publish_shared();
    }
    __syncthreads();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N > 128 ? 56 : 88));
        if (warp == 0) stream_filter(plan, ends);
        else fetch_input(plan, input, affine, silu);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N > 128 ? 224 : 208));
        multiply_tiles(plan, PIECE == 4 || affine, ends, moments, warp / 4 - 1);
    }
}
}

#define TILED_CONV(N)                                                                                                 \
    SHARED(tiled_conv_##N, hopper::BYTES)                                                                             \
    KERNEL __launch_bounds__(384, 1)                                                                                  \
        tiled_conv_##N(Window w, Stack input, const float2 *affine, int silu, Ends ends, float2 *moments) {           \
        hopper::convolve<N>(w, input, affine, silu, ends, moments);                                                   \
    }
TILED_CONV(32)
TILED_CONV(64)
TILED_CONV(96)
TILED_CONV(128)
TILED_CONV(192)
#endif

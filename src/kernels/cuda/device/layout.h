// The index arithmetic of the convolutions. It is plain C++, so that a test can run it without a GPU.
//
// The channels of a pixel move in "pieces" of 16 bytes: eight bf16 or four f32 values.
#pragma once

#ifdef __CUDACC__
#define INDEX __host__ __device__ __forceinline__
#else
#define INDEX inline
#endif

// A convolution's geometry; `Window` in window.rs has the same fields.
//
// A 3x3 filter after doubling runs on the small picture, as four 2x2 filters, or "phases". Phase p makes the pixels
// (2y + p / 2, 2x + p % 2) of the result.
struct Window {
    int pictures, height, width, pieces;  // the input
    int rows, columns;                    // the pixels of one phase of the result
    int outputs, padded_outputs;
    int kernel_rows, kernel_columns, stride, top, left;
    int doubling;  // 1 with four phases, 0 with one
};

struct Place {
    int picture, y, x;
};

INDEX int phases(const Window &w) { return 1 + 3 * w.doubling; }
INDEX int taps(const Window &w) { return w.kernel_rows * w.kernel_columns; }
INDEX int cover(int length, int side) { return (length + side - 1) / side; }

// The input pixel at this place, or -1 in the padding.
INDEX int input_pixel(const Window &w, Place p) {
    bool inside = p.picture < w.pictures && unsigned(p.y) < unsigned(w.height) && unsigned(p.x) < unsigned(w.width);
    return inside ? (p.picture * w.height + p.y) * w.width + p.x : -1;
}

// The place of the input that tap (0, 0) reads for this place of a phase.
INDEX Place first_tap(const Window &w, int phase, Place p) {
    return {p.picture, p.y * w.stride - w.top + phase / 2, p.x * w.stride - w.left + phase % 2};
}

// The pixel of the result, or with `halved` of a tensor of half its sides, at this place of a phase; -1 outside.
INDEX int result_pixel(const Window &w, int phase, Place p, int halved = 0) {
    int y = (p.y << w.doubling) + phase / 2, x = (p.x << w.doubling) + phase % 2;
    int height = w.rows << w.doubling >> halved, width = w.columns << w.doubling >> halved;
    bool inside = p.picture < w.pictures && p.y < w.rows && p.x < w.columns;
    return inside ? (p.picture * height + (y >> halved)) * width + (x >> halved) : -1;
}

// The places of a phase, counted along rows through all pictures.
INDEX Place nth_place(const Window &w, int index) {
    return {index / (w.rows * w.columns), index / w.columns % w.rows, index % w.columns};
}

// The corner of a tile, counted in the same order.
INDEX Place nth_tile(const Window &w, int index, int height, int width) {
    int across = cover(w.columns, width), down = cover(w.rows, height);
    return {index / (across * down), index / across % down * height, index % across * width};
}

// A packed filter is phases x taps x pieces x padded outputs of pieces, then the padded bias in f32.
INDEX long long packed_piece(const Window &w, int phase, int tap, int piece, int column) {
    return ((long long)(phase * taps(w) + tap) * w.pieces + piece) * w.padded_outputs + column;
}
INDEX long long packed_bias(const Window &w) { return packed_piece(w, phases(w), 0, 0, 0); }

// The tensor cores give a thread columns 2t and 2t + 1 of every eight. With the outputs in this order, its share of
// 32 columns is eight neighbouring channels.
INDEX int output_of_column(int column) { return (column & ~31) + (column & 6) * 4 + (column & 24) / 4 + (column & 1); }

// A packed filter's weight, given the plain one of outputs x `inputs` x taps. With `transposed` the plain filter is
// `inputs` x outputs x taps, and the packed one carries gradients back through it.
INDEX float packed_weight(const Window &w, const float *plain, int inputs, int transposed, int phase, int tap,
                          int input, int column) {
    int output = output_of_column(column);
    if (input >= inputs || output >= w.outputs) return 0;
    if (transposed) return plain[((long long)input * w.outputs + output + 1) * taps(w) - 1 - tap];
    long long pair = (long long)output * inputs + input;
    if (!w.doubling) return plain[pair * taps(w) + tap];
    float sum = 0;
    for (int y = 0; y < 3; y++)
        for (int x = 0; x < 3; x++)
            if ((phase / 2 + y + 1) / 2 == phase / 2 + tap / 2 && (phase % 2 + x + 1) / 2 == phase % 2 + tap % 2)
                sum += plain[pair * 9 + y * 3 + x];
    return sum;
}

// A convolution on the CPU through the kernels' index arithmetic, for layout_tests.rs.
//
// It reads a Window, the Options, the input, the plain filter and the residual, and writes the result. An index out
// of bounds aborts it, and a pixel that is written twice or never is not a number.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "layout.h"

struct Options {
    int piece, inputs, transposed, residual_halved, tile, weights;
};

template <class T> std::vector<T> read(size_t count) {
    std::vector<T> values(count);
    if (fread(values.data(), sizeof(T), count, stdin) != count) abort();
    return values;
}

int main() {
    const Window w = read<Window>(1)[0];
    const Options o = read<Options>(1)[0];
    size_t count = size_t(w.pictures) * w.rows * w.columns * phases(w) * w.outputs;
    auto input = read<float>(w.pictures * w.height * w.width * o.inputs), plain = read<float>(o.weights);
    auto residual = read<float>(count >> 2 * o.residual_halved);

    std::vector<float> packed(packed_bias(w) * o.piece, NAN), result(count, NAN);
    auto weight = [&](int phase, int tap, int input, int column) -> float & {
        return packed.at(packed_piece(w, phase, tap, input / o.piece, column) * o.piece + input % o.piece);
    };
    for (int phase = 0; phase < phases(w); phase++)
        for (int tap = 0; tap < taps(w); tap++)
            for (int input = 0; input < w.pieces * o.piece; input++)
                for (int column = 0; column < w.padded_outputs; column++)
                    weight(phase, tap, input, column) = packed_weight(w, plain.data(), o.inputs, o.transposed, phase, tap, input, column);

    auto compute = [&](int phase, Place place) {
        int pixel = result_pixel(w, phase, place);
        Place corner = first_tap(w, phase, place);
        for (int column = 0; pixel >= 0 && column < w.padded_outputs; column++) {
            // Where a thread stores this column's sum: thread t has eight neighbouring channels of each 32.
            int output = column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
            if (output >= w.outputs) continue;
            float sum = residual.at(result_pixel(w, phase, place, o.residual_halved) * w.outputs + output);
            for (int tap = 0; tap < taps(w); tap++) {
                int from = input_pixel(w, {place.picture, corner.y + tap / w.kernel_columns, corner.x + tap % w.kernel_columns});
                // The padding channels are 1 here, so that a weight there shows.
                for (int c = 0; from >= 0 && c < w.pieces * o.piece; c++)
                    sum += (c < o.inputs ? input.at(from * o.inputs + c) : 1) * weight(phase, tap, c, column);
            }
            float &to = result.at(pixel * w.outputs + output);
            to = std::isnan(to) ? sum : INFINITY;
        }
    };
    for (int phase = 0; phase < phases(w); phase++) {
        for (int i = 0; !o.tile && i < cover(w.pictures * w.rows * w.columns, 128) * 128; i++) compute(phase, nth_place(w, i));
        for (int tile = 0; o.tile && tile < w.pictures * cover(w.rows, o.tile) * cover(w.columns, o.tile); tile++) {
            Place corner = nth_tile(w, tile, o.tile, o.tile);
            for (int i = 0; i < o.tile * o.tile; i++) compute(phase, {corner.picture, corner.y + i / o.tile, corner.x + i % o.tile});
        }
    }
    return fwrite(result.data(), sizeof(float), count, stdout) != count;
}

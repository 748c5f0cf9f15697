//! The GPU kernels' index arithmetic, run on the CPU by device/host.cpp against the plain twins. It needs `c++`.

#[path = "window.rs"]
mod window;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use candle_core::{DType, Device, Tensor};

use self::window::Window;
use super::twins::relative_error;
use super::{Conv, Features, Filter, Resample, plain};
use crate::random::Key;

fn random(name: &str, dims: &[usize]) -> Tensor {
    let mut values = vec![0.0; dims.iter().product()];
    Key::new(1, name).fill_normal(&mut values);
    Tensor::from_vec(values, dims, &Device::Cpu).unwrap()
}

fn run_host(program: &Path, window: Window, options: [usize; 6], operands: [&Tensor; 3]) -> Tensor {
    // SAFETY: a window is `repr(C)` and all `u32`, and the sizes are checked when this compiles.
    let mut words = unsafe { std::mem::transmute::<Window, [u32; 14]>(window) }.to_vec();
    words.extend(options.map(|option| option as u32));
    words.extend(operands.iter().flat_map(|x| x.flatten_all().unwrap().to_vec1().unwrap()).map(f32::to_bits));
    let mut child = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytemuck::cast_slice(&words)).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{window:?}");
    Tensor::from_raw_buffer(&output.stdout, DType::F32, &window.result_dims(), &Device::Cpu).unwrap()
}

#[test]
fn packed_filters_and_pixel_indices_give_the_twins_results() {
    let folder = tempfile::tempdir().unwrap();
    let (program, source) = (folder.path().join("host"), "src/kernels/cuda/device/host.cpp");
    assert!(Command::new("c++").args(["-std=c++17", source, "-o"]).arg(&program).status().unwrap().success());
    // The input, the outputs, the kernel, stride and padding, what precedes the filter, and what the residual needs.
    let cases = [
        ([2, 18, 6, 10], 37, [3, 3], (1, [1, 1]), Resample::Same, Resample::Up),
        ([2, 3, 17, 33], 5, [3, 3], (1, [1, 1]), Resample::Up, Resample::Same),
        ([3, 5, 7, 40], 64, [1, 1], (1, [0, 0]), Resample::Same, Resample::Same),
        ([1, 23, 30, 3], 9, [11, 11], (4, [2, 2]), Resample::Same, Resample::Same),
        ([2, 4, 9, 12], 3, [1, 7], (1, [0, 3]), Resample::Same, Resample::Same),
    ];
    for (dims, outputs, [rows, columns], (stride, padding), before, added) in cases {
        let (input, weight) = (random("input", &dims), random("weight", &[outputs, dims[3], rows, columns]));
        let filter = Filter::new(weight.clone(), Tensor::zeros(outputs, DType::F32, &Device::Cpu).unwrap()).unwrap();
        let filter = filter.with_window(stride, padding).after(before);
        let op = Conv::new(&filter, &[&Features::new(&input).unwrap()]);
        let ([pictures, height, width, _], halved) = (op.output_dims(), usize::from(added == Resample::Up));
        let residual = random("residual", &[pictures, height >> halved, width >> halved, outputs]);
        let forward = plain::conv(&op.clone().plus(&Features::new(&residual).unwrap(), added)).unwrap();
        for (piece, tile) in [(4, 0), (8, 16)] {
            let window = Window::of(&filter, piece).on(dims);
            assert!(
                window.packed_words() * piece > 4 * weight.elem_count() && window.phases() == before.side(1).pow(2)
            );
            let options = [piece, dims[3], 0, halved, tile, weight.elem_count()];
            let found = run_host(&program, window, options, [&input, &weight, &residual]);
            assert!(relative_error(&found, forward.view()).unwrap() < 1e-5, "{window:?}");
            if window::keeps_size(&filter) && before == Resample::Same {
                let back = Window::between(outputs, dims[3], &filter, piece).on(forward.dims());
                let options = [piece, outputs, 1, 0, tile, weight.elem_count()];
                let found = run_host(&program, back, options, [forward.view(), &weight, &input.zeros_like().unwrap()]);
                let expected = plain::conv_backward(&op, &forward, true).unwrap();
                assert!(relative_error(&found, expected.inputs[0].view()).unwrap() < 1e-5, "{back:?}");
            }
        }
    }
}

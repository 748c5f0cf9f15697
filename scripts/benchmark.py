"""Times detfill beside its peers and prints the tables of docs/performance.md.

    pip install -r scripts/requirements.txt   # and GNU time
    cargo build --release
    python scripts/benchmark.py [network] [training] [commands]

detfill is timed from outside. Its time for a step is the difference between a long and a short run; a peer's is its
fastest step after a warm-up. Before a network is timed, its picture must agree with PyTorch's in f32.
"""

import argparse
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from peer import bridge, checkpoint, inputs
from peer.unet import Shape, UNet, seeded_weights

SCRIPTS = Path(__file__).resolve().parent
EXAMPLES = SCRIPTS.parent / "assets/examples"
DETFILL = Path(os.environ.get("DETFILL", SCRIPTS.parent / "target/release/detfill")).resolve()
# The peers get an allocator that keeps its pages, which is their best setting.
KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
AVX2 = {"DETFILL_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
F32, BF16 = ("nhwc-f32", "openvino-f32"), ("nhwc-bf16", "openvino-bf16")
# Channels, size, precision, peers, environment.
NETWORKS: list[tuple[int, int, str, tuple[str, ...], dict[str, str]]] = [
    (96, 256, "exact", (*F32, "ncnn-f32"), {}),
    (96, 256, "fast", BF16, {}),
    (96, 256, "exact", F32[:1], AVX2),
    (96, 200, "exact", F32, {}),
    (96, 200, "fast", BF16, {}),
    (64, 256, "exact", F32, {}),
    (64, 256, "fast", BF16, {}),
    (32, 128, "exact", F32, {}),
]


def detfill(*args: object, env: dict[str, str] | None = None) -> tuple[float, float]:
    """The seconds and the peak gigabytes of one command."""
    start = time.perf_counter()
    with tempfile.NamedTemporaryFile("r") as peak:
        # GNU time, since a child of this large process would report its parent's memory.
        command = ["time", "-f", "%M", "-o", peak.name, str(DETFILL), *map(str, args)]
        done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return time.perf_counter() - start, int(peak.read()) / 1e6


def fresh(*args: object, runs: int = 2, env: dict[str, str] | None = None) -> tuple[float, float]:
    """The quickest of some runs, each with a new path in place of `{}`."""
    results = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            results.append(detfill(*(str(arg).replace("{}", f"{folder}/out") for arg in args), env=env))
    return min(results)


def per_step(args: tuple[object, ...], short: int, long: int, env: dict[str, str] | None = None) -> tuple[float, float]:
    """`args` ends in the flag that takes the steps."""
    (few, _), (many, peak) = (fresh(*args, steps, "--out", "{}", env=env) for steps in (short, long))
    return (many - few) / (long - short), peak


def peers(engines: tuple[str, ...], env: dict[str, str], *flags: object) -> dict[str, float]:
    command = [sys.executable, "-m", "peer.bench", *engines, "--runs=2", *map(str, flags)]
    lines = subprocess.run(command, cwd=SCRIPTS, env=os.environ | KEEP_PAGES | env, check=True, text=True, stdout=subprocess.PIPE).stdout
    return {row["engine"]: row["min_s"] for row in map(json.loads, lines.splitlines())}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def beside(ours: float, theirs: dict[str, float]) -> tuple[str, str, str]:
    """ncnn runs the 3x3 convolutions alone, so it is shown but is no rival."""
    fastest = min(seconds for engine, seconds in theirs.items() if not engine.startswith("ncnn"))
    return f"{ours:.3g} s", ", ".join(f"{engine} {s:.3g} s" for engine, s in theirs.items()), f"{fastest / ours:.2f}x"


@functools.cache
def model(channels: int) -> str:
    checkpoint.write(Path(f"{channels}.pth"), seeded_weights(Shape(channels), 1))
    detfill("convert", f"{channels}.pth", f"{channels}.safetensors")
    return f"{channels}.safetensors"


@functools.cache
def reference(channels: int, size: int) -> np.ndarray:
    first, shape = inputs.image_ids(EXAMPLES)[0], Shape(channels)
    y = inputs.load(EXAMPLES, first, "xdog", "scribble", 0.1, "area", size)[1][None]
    x0 = bridge.sample(UNet(shape, seeded_weights(shape, 1)), y, [first], 3, "paper", 1234)
    return np.asarray(inputs.to_image(x0[0]), float)


def network() -> None:
    header("channels", "size", "precision", "a pass", "peers", "speed-up", "peak memory", "against PyTorch f32")
    for channels, size, precision, engines, env in NETWORKS:
        args: tuple[object, ...] = ("sample", "--model", model(channels), "--ratio", 0.1, "--limit", 1, "--size", size)
        args += ("--precision", precision, "--sampler", "paper", "--steps")
        detfill(*args, 3, "--out", "check", env=env)
        ours = np.asarray(Image.open(next(Path("check/xdog/0.10").iterdir())), float)
        shutil.rmtree("check")
        psnr = 10 * math.log10(255**2 / (np.mean((ours - reference(channels, size)) ** 2) + 1e-6))
        if psnr < {"exact": 60, "fast": 50}[precision]:
            raise RuntimeError(f"only {psnr:.1f} dB from PyTorch's picture")
        theirs = peers(engines, env, f"--channels={channels}", f"--size={size}")
        seconds, peak = per_step(args, 3, 9 if channels > 32 else 40, env)
        row(channels, size, precision + ", AVX2" * bool(env), *beside(seconds, theirs), f"{peak:.1f} GB", f"{psnr:.0f} dB")


def training() -> None:
    header("network", "a step", "peer", "speed-up", "peak memory")
    for shape, size, batch, long in ((Shape(96), 256, 1, 5), (Shape(32, (1, 1, 2, 2, 4), 1), 128, 4, 41)):
        unet = {"model_channels": shape.channels, "channel_mult": list(shape.mult), "num_res_blocks": shape.blocks}
        Path("train.yaml").write_text(json.dumps({
            "training": {"accumulate_grad_batches": 1, "sample_interval": 0, "save_interval": 0},
            "data": {"dataset_config": {"image_size": size}, "train": {"batch_size": batch}},
            "model": {"BB": {"params": {"lpips_weight": 0, "UNetParams": unet}}},
        }))
        flags = ("--channels", shape.channels, "--blocks", shape.blocks, "--size", size, "--batch", batch)
        theirs = peers(F32[:1], {}, "--train", *flags, "--mult", *shape.mult)
        seconds, peak = per_step(("train", "--config", "train.yaml", "--data", EXAMPLES, "--max-steps"), 1, long)
        row(f"{shape.channels} x {shape.mult}, {batch} of {size} px", *beside(seconds, theirs), f"{peak:.1f} GB")


def timed(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def pictures(folder: str, count: int, size: tuple[int, int], kind: str = "segmentations/originals") -> list[Path]:
    originals = sorted((EXAMPLES / kind).iterdir())
    Path(folder).mkdir()
    for number in range(count):
        picture = Image.open(originals[number % len(originals)]).convert("RGB").resize(size)
        picture.rotate(7 * number, fillcolor="white").save(f"{folder}/{number}.png", compress_level=1)
    return sorted(Path(folder).iterdir())


def commands() -> None:
    import hintauc
    import torch

    def command(name: str, *args: object, peer: tuple[str, Callable[[], object]] | None = None, runs: int = 2) -> None:
        seconds, peak = fresh(*args, runs=runs)
        theirs = timed(peer[1]) if peer else 0
        row(name, f"{seconds:.3g} s", f"{peak:.2f} GB", *((f"{peer[0]} {theirs:.3g} s", f"{theirs / seconds:.1f}x") if peer else ("", "")))

    def their_hints(files: list[Path], method: str) -> Callable[[], object]:
        return lambda: [hintauc.generate_hints(file, path_method=method).save(f"theirs/{file.stem}") for file in files]

    def their_convert() -> None:
        from safetensors.torch import save_file

        save_file(torch.load("96.pth")["ema"], "theirs.safetensors")

    header("command", "time", "peak memory", "peer, without its start-up", "speed-up")
    command("`--version`", "--version")
    some, one = pictures("some", 8, (512, 512)), pictures("one", 1, (800, 1100))
    for name, files, flags in (("8 of 512 px", some, ()), ("800 x 1100, one thread", one, ("--threads", 1))):
        geodesic = ("hints", *files, "-o", "{}/", "--path_method", "geodesic", *flags)
        command(f"`hints`, geodesic, {name}", *geodesic, peer=("hintauc", their_hints(files, "geodesic")))
    command("`hints`, default path, 800 x 1100", "hints", *one, "-o", "{}/", peer=("hintauc", their_hints(one, "filfinder")))
    command("`hints`, 4000 x 6000", "hints", *pictures("huge", 1, (4000, 6000)), "-o", "{}/", runs=1)
    pictures("truth", 200, (512, 512))
    pictures("guess", 200, (256, 256))
    command("`prepare`, 8 of 512 px", "prepare", "some", "{}")
    command("`prepare`, 200 of 512 px", "prepare", "truth", "{}", runs=1)
    evaluator = hintauc.Evaluator(metrics=("mse", "psnr", "ssim"))
    evaluator(some[0], some[0])
    command("`eval`, one pair", "eval", some[0], some[1], peer=("hintauc", lambda: evaluator(some[0], some[1])))
    scoring = ("hintauc", lambda: hintauc.evaluate_dirs("guess", "truth", evaluator, pairing="name"))
    command("`eval`, 200 pairs", "eval", "guess", "truth", peer=scoring)
    command("`export`, 4 pictures x 8 ratios", "export", "{}")
    command("`sample --ratio 0.1`, 4 pictures x 200 steps", "sample", "--ratio", 0.1, "--out", "{}", runs=1)
    command("`hauc --steps 10`, 4 pictures x 8 ratios", "hauc", "--steps", 10, "--out", "{}", runs=1)
    large = ("sample", "--model", model(96), "--ratio", 0.1, "--limit", 1, "--size", 256, "--out", "{}")
    command("`sample`, 96 channels, 10 steps, `fast`", *large, "--steps", 10, "--precision", "fast", runs=1)
    command("`convert`, 96 channels", "convert", "96.pth", "{}.safetensors", peer=("PyTorch", their_convert))
    for size in ((400, 600), (2000, 3000), (6300, 9500)):
        drawing = pictures(f"drawing{size[0]}", 1, size, "sketch/XDoG")
        command(f"`colorize`, {size[0]} x {size[1]}", "colorize", *drawing, "-o", "{}.png")


def main() -> None:
    tables = {table.__name__: table for table in (network, training, commands)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help="of " + ", ".join(tables) + " (default: all)")
    chosen = [tables[name] for name in parser.parse_args().tables or tables]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for table in chosen:
            table()


if __name__ == "__main__":
    main()

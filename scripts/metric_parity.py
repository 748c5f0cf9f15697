"""Compares every metric, and the embeddings behind them, with the Python packages at the paper's versions.

    pip install -r scripts/requirements-metrics.txt
    cargo build --release --bin detfill --example embed
    python scripts/metric_parity.py [--seeded NAME...] [--record]

Both sides read the same weight files: the published ones, except those named by --seeded, which are replaced by seeded
files of the same layout. --record seeds them all and rewrites the values that `cargo test` checks.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import hintauc
import numpy as np
import torch
from metric_peers import WRITERS, noise, peers
from PIL import Image
from torchmetrics.image.fid import NoTrainInceptionV3

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/metrics"
EXAMPLES = Path(__file__).resolve().parent.parent / "assets/examples/segmentations/originals"
NETWORKS = ["lpips", "openclip", "dino", "dreamsim", "lpips_vgg", "dists"]
# torchmetrics' f32 variances cancel on flat colour, which is why SSIM has more room than the rest.
PIXEL = {"mse": 1e-7, "psnr": 1e-4, "mae": 1e-7, "ssim": 5e-4, "ms_ssim": 5e-4, "deltae": 1e-4}
TOLERANCE = 1e-5


def inputs(peer: Any, picture: Image.Image) -> dict[str, torch.Tensor]:
    return {
        "openclip": peer._openclip()[1](picture)[None],
        "dino": peer._dino()[1](images=picture, return_tensors="pt")["pixel_values"],
        "dreamsim": peer._dreamsim()[1](picture),
    }


@torch.no_grad()
def embeddings(peer: Any, path: Path) -> dict[str, np.ndarray]:
    x = inputs(peer, Image.open(path).convert("RGB"))
    levels = (torch.from_numpy(peer._read_01(path)).permute(2, 0, 1)[None] * 255).byte()
    found = {
        "openclip": peer._openclip()[0].encode_image(x["openclip"]),
        "dino": peer._dino()[0](x["dino"]).last_hidden_state.mean(1),
        "dreamsim": peer._dreamsim()[0].embed(x["dreamsim"]),
        "inception": NoTrainInceptionV3("inception-v3-compat", ["2048"])(levels),
    }
    return {name: unit(vector[0].numpy()) for name, vector in found.items()}


def unit(vector: Any) -> np.ndarray:
    return np.asarray(vector, np.float64) / np.linalg.norm(np.asarray(vector, np.float64))


def write_pictures(folder: Path) -> None:
    """Three pairs: a texture, and two drawings of odd sizes whose predictions have another size and other colours."""
    for side, name in (("pred", "guess"), ("truth", "truth")):
        (folder / side).mkdir()
        Image.open(FIXTURES / f"{name}.png").save(folder / side / "pattern.png")
    for path, size in zip(sorted(EXAMPLES.iterdir()), ((448, 594), (150, 97))):
        drawing = Image.open(path).convert("RGB")
        drawing.resize(size).save(folder / "truth" / path.name)
        Image.merge("RGB", drawing.split()[::-1]).resize((256, 256)).rotate(2).save(folder / "pred" / path.name)


def compare(build: Path, peer: Any, folder: Path) -> bool:
    def ours(program: str, *args: object) -> Any:
        return json.loads(subprocess.run([build / program, *map(str, args)], check=True, stdout=subprocess.PIPE).stdout)

    write_pictures(folder)
    errors: dict[str, list[float]] = {}
    for truth in sorted((folder / "truth").iterdir()):
        guess = folder / "pred" / truth.name
        scores, vectors = ours("detfill", "eval", guess, truth, "--metrics", "all"), ours("examples/embed", truth)
        for metric, score in peer(guess, truth).items():
            errors.setdefault(metric, []).append(abs(scores[metric] - score))
        for name, vector in embeddings(peer, truth).items():
            errors.setdefault(f"{name} embedding", []).append(float(np.linalg.norm(unit(vectors[name]) - vector)))
    sets = ours("detfill", "eval", folder / "pred", folder / "truth", "--metrics", "none", "--set_metrics")
    theirs = hintauc.metrics.evaluate_set(folder / "pred", folder / "truth", device="cpu")
    # These two are f32 and unbounded, so above 1 their error is taken as a share of the value.
    errors |= {name: [abs(sets[name] - theirs[name]) / max(1, abs(theirs[name]))] for name in ("fid", "kid")}
    for name, found in errors.items():
        print(f"{name:22}{max(found):9.1e}  of {PIXEL.get(name, TOLERANCE):.0e} allowed")
    return all(error <= PIXEL.get(name, TOLERANCE) for name, found in errors.items() for error in found)


def record(peer: Any) -> None:
    guess, truth = FIXTURES / "guess.png", FIXTURES / "truth.png"
    vectors = {name: vector[::32].tolist() for name, vector in embeddings(peer, truth).items()}
    squares = {}
    for width, height in ((403, 300), (224, 297), (299, 224), (37, 61), (256, 299)):
        picture = Image.open(truth).crop((0, 0, width, height))
        arrays = {"stretch": peer._read_01(np.asarray(picture))}
        for name, x in inputs(peer, picture).items():
            black, white = (inputs(peer, Image.new("RGB", (9, 9), level))[name] for level in ("black", "white"))
            arrays[name] = ((x - black) / (white - black) * 255).round().byte()[0].permute(1, 2, 0).numpy()
        squares[f"{width} {height}"] = {k: hashlib.sha256(a.tobytes()).hexdigest()[:16] for k, a in arrays.items()}
    # The left of the prediction is flat, so that pooling windows have equal maxima.
    prediction, target = (noise(name, (2, 3, 45, 70)) for name in ("prediction", "target"))
    prediction[..., :30] = 0.5
    loss = peer._lpips_model("alex")(prediction.requires_grad_(), target).mean()
    gradient = torch.autograd.grad(loss, prediction)[0].flatten()[::101].tolist()
    peer.resize = 72
    values = {"scores": peer(guess, truth), "embeddings": vectors, "inputs": squares, "loss": loss.item()}
    (FIXTURES / "recorded.json").write_text(json.dumps(values | {"gradient": gradient}) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeded", nargs="+", choices=WRITERS, default=[])
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--build", type=Path, default=Path("target/release"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as scratch:
        for name in WRITERS if args.record else args.seeded:
            WRITERS[name](Path(own))
        os.environ["DETFILL_WEIGHTS"] = own
        peer = peers(args.build / "detfill", NETWORKS + ([] if args.record else list(PIXEL)), Path(scratch))
        if args.record:
            record(peer)
            return 0
        return int(not compare(args.build, peer, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())

"""Try few-step samplers in PyTorch and score them with detfill.

    python scripts/compare-samplers.py MODEL.safetensors ROOT WORK [PICTURES]

Scores are Hint-AUC over the ratios 0, 0.05 and 1 at 128 px.
"""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from peer import inputs
from peer.bridge import M, Net, noise, timesteps
from peer.unet import UNet, shape_of

RATIOS = (0.0, 0.05, 1.0)


def spaced(steps: int, power: float) -> list[int]:
    """From 999 down, without the last steps at t = 1 and 0."""
    return [999 - round(999 * (i / steps) ** power) for i in range(steps)]


# The times, the share of the noise that is fresh, and whether the estimate is extrapolated from the one before.
SAMPLERS = {
    "posterior, 10 steps": (timesteps(10), 1, False),
    "even times, 10": (spaced(10, 1), 1, False),
    "dense at the start, 10": (spaced(10, 2), 1, False),
    "deterministic, 10 steps": (timesteps(10), 0, False),
    "deterministic, even times, 10": (spaced(10, 1), 0, False),
    "deterministic, even times and 0, 10": ([*spaced(9, 1), 0], 0, False),
    "second order, even times, 10": (spaced(10, 1), 1, True),
    "posterior, 5 steps": (timesteps(5), 1, False),
    "deterministic, 5 steps": (timesteps(5), 0, False),
    "even times, 5": (spaced(5, 1), 1, False),
    "even times, 3": (spaced(3, 1), 1, False),
}


@torch.no_grad()
def sample(net: Net, y: torch.Tensor, ids: list[str], times: list[int], fresh: float, second: bool) -> torch.Tensor:
    x, before = y, None
    for t, s in zip(times, [*times[1:], -1]):
        x0 = x - net(x, y, torch.full((len(y),), t))
        if s < 0:
            break
        aim, before = (1.5 * x0 - 0.5 * before if second and before is not None else x0), x0
        added = fresh * 2 * M[s] * (1 - M[s] / M[t])
        kept = math.sqrt((2 * M[s] * (1 - M[s]) - added) / (2 * M[t] * (1 - M[t])))
        z = torch.stack([noise(1234, i, t, y.shape[1:]) for i in ids])
        x = (1 - M[s]) * aim + M[s] * y + kept * (x - (1 - M[t]) * aim - M[t] * y) + math.sqrt(added) * z
    return x0


def main() -> None:
    model, root, work = map(Path, sys.argv[1:4])
    ids = inputs.image_ids(root)[: int(sys.argv[4]) if sys.argv[4:] else None]
    weights = {k: v.float().to(memory_format=torch.channels_last) if v.dim() == 4 else v.float() for k, v in load_file(model).items()}
    net = UNet(shape_of(weights), weights)
    (work / "truth").mkdir(parents=True, exist_ok=True)
    for i in ids:
        shutil.copyfile(root / f"segmentations/originals/{i}.image.png", work / f"truth/{i}.png")
    for name, sampler in SAMPLERS.items():
        for ratio in RATIOS:
            y = torch.stack([inputs.load(root, i, "xdog", "scribble", ratio, "area", 128)[1] for i in ids])
            (work / f"{name}/{ratio:.2f}").mkdir(parents=True, exist_ok=True)
            for i, x0 in zip(ids, sample(net, y, ids, *sampler)):
                inputs.to_image(x0).save(work / f"{name}/{ratio:.2f}/{i}.png")
        command = [os.environ.get("DETFILL", "target/release/detfill"), "curve", str(work / name), str(work / "truth")]
        report = subprocess.check_output([*command, "--metrics", "psnr", "ssim", "lpips_vgg"], stderr=subprocess.DEVNULL)
        print(name, *(f"{metric} {value:.4g}" for metric, value in json.loads(report)["hint_auc"].items()), sep=" | ", flush=True)


if __name__ == "__main__":
    main()

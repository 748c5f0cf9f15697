"""Times `detfill curve` beside hintauc on one grid of files: python scripts/metric_speed.py [--metrics NAME...]

The time for each prediction leaves out start-up and loading: hintauc is timed with its networks loaded, and detfill's
time for a grid of one picture is taken off that for --pictures more. The whole times are printed too. The scores must
agree to 1e-5.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hintauc
from metric_peers import peers
from PIL import Image, ImageFilter

EXAMPLES = Path(__file__).resolve().parent.parent / "assets/examples/segmentations/originals"


def write_grid(folder: Path, pictures: int) -> None:
    """Ground truths of 512 pixels and predictions of 256, as in the paper."""
    originals = sorted(EXAMPLES.iterdir())
    for number in range(pictures):
        truth = Image.open(originals[number % len(originals)]).convert("RGB").resize((512, 512)).rotate(number)
        (folder / "truth").mkdir(parents=True, exist_ok=True)
        truth.save(folder / f"truth/{number}.png")
        for ratio in hintauc.DEFAULT_ALPHAS:
            (folder / f"pred/{ratio:.2f}").mkdir(parents=True, exist_ok=True)
            guess = truth.resize((256, 256)).filter(ImageFilter.GaussianBlur(4 - 3 * ratio))
            guess.save(folder / f"pred/{ratio:.2f}/{number}.png")


def timed(job: Callable[[Path], Any], folder: Path) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(folder)
    return time.perf_counter() - start, result["hint_auc"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--metrics", nargs="+", default=["dino", "lpips_vgg"])
    parser.add_argument("--pictures", type=int, default=4)
    parser.add_argument("--at-least", type=float, default=2)
    parser.add_argument("--detfill", type=Path, default=Path("target/release/detfill"))
    args = parser.parse_args()

    def ours(folder: Path) -> Any:
        line = [args.detfill, "curve", folder / "pred", folder / "truth", "--device", "cpu", "--metrics", *args.metrics]
        return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)

    def theirs(folder: Path) -> Any:
        folders = {float(path.name): path for path in (folder / "pred").iterdir()}
        return hintauc.evaluate_hint_curve(folders, folder / "truth", evaluator=peer, pairing="name")

    with tempfile.TemporaryDirectory() as scratch:
        short, long = Path(scratch, "short"), Path(scratch, "long")
        write_grid(short, 1)
        write_grid(long, 1 + args.pictures)
        peer = peers(args.detfill, args.metrics, Path(scratch))
        peer(short / "truth/0.png", short / "truth/0.png")
        theirs_s, expected = timed(theirs, long)
        short_s = min(timed(ours, short)[0] for _ in range(2))
        ours_s, found = timed(ours, long)
    ratios = len(hintauc.DEFAULT_ALPHAS)
    each = theirs_s / (1 + args.pictures) / ratios, (ours_s - short_s) / args.pictures / ratios
    gap = max(abs(found[metric] - expected[metric]) for metric in args.metrics)
    print(f"whole grid: hintauc {theirs_s:.2f} s with its networks loaded, detfill {ours_s:.2f} s from its start")
    print(f"each prediction: hintauc {each[0]:.3f} s, detfill {each[1]:.3f} s, {each[0] / each[1]:.2f}x; gap {gap:.0e}")
    return int(each[0] / each[1] < args.at_least or gap > 1e-5)


if __name__ == "__main__":
    sys.exit(main())

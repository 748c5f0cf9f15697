"""Measure what `detfill colorize` gains by guided enlargement over bicubic, with the same lines on top.

    python scripts/compare-enlargement.py /usr/share/openclipart/png WORK [flags for `detfill colorize`]

The pictures are a seeded sample of the coloured ones, of 1000 px or more, that the built-in model was not trained on.
Flags, which would be most of them, are left out.
Each is inked along its colour edges, which gives the drawing and the truth; its strokes are those of `detfill hints`.
"""

import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageFilter

COUNT = 20
DETFILL = os.environ.get("DETFILL", "target/release/detfill")


def detfill(*args: object) -> None:
    subprocess.run([DETFILL, *map(str, args)], check=True, stdout=subprocess.DEVNULL)


def unseen(package: Path) -> Iterator[Image.Image]:
    Image.MAX_IMAGE_PIXELS = None
    names = (Path(__file__).parent / "mini/sources.txt").read_text().splitlines()
    files = sorted({file.resolve() for file in package.rglob("*.png")} - {(package / name).resolve() for name in names})
    random.Random(0).shuffle(files)
    for picture in (Image.open(file) for file in files if "flags" not in file.parts):
        if 1000 <= max(picture.size) <= 2500:
            flat = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
            if (np.ptp(np.asarray(flat), axis=2) > 30).mean() > 0.1:
                yield flat


def inked(picture: Image.Image) -> Image.Image:
    """Black on the picture's own blacks, and about three pixels wide along its sharp edges."""
    spread = ImageChops.difference(picture.filter(ImageFilter.MaxFilter(3)), picture.filter(ImageFilter.MinFilter(3)))
    return Image.fromarray((np.asarray(spread).max(2) < 40) & (np.asarray(picture).max(2) > 48)).convert("RGB")


def psnr(a: Path, b: Path) -> float:
    difference = np.asarray(Image.open(a), float) - np.asarray(Image.open(b), float)
    return float(10 * np.log10(255**2 / np.mean(difference**2)))


def main() -> None:
    package, work = map(Path, sys.argv[1:3])
    names = [f"{number:02}" for number in range(COUNT)]
    if not (work / f"strokes/{names[-1]}.png").exists():
        for folder in ("truth", "lines", "strokes"):
            (work / folder).mkdir(parents=True, exist_ok=True)
        for name, picture in zip(names, unseen(package)):
            lines = inked(picture)
            lines.save(work / f"lines/{name}.png")
            ImageChops.multiply(picture, lines).save(work / f"truth/{name}.png")
            picture.save(work / "picture.png", compress_level=1)
            detfill("hints", work / "picture.png", "-o", work / "map")
            strokes = Image.open(work / "map_scribble_col64.png")
            strokes.putalpha(Image.open(work / "map_scribble_mask64.png"))
            strokes.resize(picture.size, Image.Resampling.NEAREST).save(work / f"strokes/{name}.png")

    scores = {}
    for way in ("bicubic", "guided"):
        detfill("colorize", work / "lines", "--hints", work / "strokes", "-o", work / way, "--enlarge", way, *sys.argv[3:])
        scores[way] = np.array([psnr(work / f"{way}/{name}.png", work / f"truth/{name}.png") for name in names])
        print(f"{way}: {scores[way].mean():.2f} dB")
    gains = scores["guided"] - scores["bicubic"]
    print(f"gain: {gains.mean():.2f} dB on average, from {gains.min():.2f} to {gains.max():.2f}, over {COUNT} pictures")


if __name__ == "__main__":
    main()

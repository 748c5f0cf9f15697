"""Compare `detfill hints` with hintauc on a seeded sample of a folder of pictures.

    python scripts/compare-hints.py /usr/share/openclipart/png WORK --count 100 --path_method geodesic

hintauc's maps are kept in WORK, so a second run only repeats ours. hintauc runs with a stable sort and without
NumPy's AVX-512 code, because its maps otherwise depend on the processor.
"""

import argparse
import functools
import os
import random
import subprocess
from pathlib import Path

os.environ["NPY_DISABLE_CPU_FEATURES"] = "AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL"

import numpy as np
from PIL import Image

KINDS = ("region", "flatten_img", "scribble_mask", "scribble_col", "dot_mask", "dot_col")


def sample(folder: Path, work: Path, count: int, max_pixels: int) -> list[Path]:
    """Copies of the chosen pictures laid on white, since hintauc would drop their transparency."""
    Image.MAX_IMAGE_PIXELS = None
    files = sorted(folder.rglob("*.png"))
    random.Random(0).shuffle(files)
    work.mkdir(parents=True, exist_ok=True)
    chosen: list[Path] = []
    for file in files:
        if len(chosen) == count:
            break
        picture = Image.open(file)
        if picture.width * picture.height <= max_pixels:
            chosen.append(work / f"{len(chosen):03}.png")
            if not chosen[-1].exists():
                ground = Image.new("RGBA", picture.size, "white")
                Image.alpha_composite(ground, picture.convert("RGBA")).convert("RGB").save(chosen[-1])
    return chosen


def reference(picture: Path, stem: Path, segmenter: str, path_method: str) -> None:
    if not Path(f"{stem}_dot_col64.png").exists():
        import hintauc

        hintauc.generate_hints(picture, segmenter=segmenter, path_method=path_method).save(stem)


def read(folder: Path, picture: Path, kind: str) -> np.ndarray:
    return np.asarray(Image.open(folder / f"{picture.stem}_{kind}64.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--max-pixels", type=int, default=200_000)
    parser.add_argument("--segmenter", default="felzenszwalb")
    parser.add_argument("--path_method", default="geodesic")
    parser.add_argument("--detfill", default="target/release/detfill")
    args = parser.parse_args()

    setattr(np, "argsort", functools.partial(np.argsort, kind="stable"))  # noqa: B010
    pictures = sample(args.pictures, args.work / "pictures", args.count, args.max_pixels)
    theirs, ours = (args.work / who / f"{args.segmenter}-{args.path_method}" for who in ("hintauc", "detfill"))
    for picture in pictures:
        reference(picture, theirs / picture.stem, args.segmenter, args.path_method)
    flags = ["--segmenter", args.segmenter, "--path_method", args.path_method, "-o", f"{ours}/"]
    subprocess.run([args.detfill, "hints", *pictures, *flags], check=True, stdout=subprocess.DEVNULL)

    for kind in KINDS:
        pairs = [(read(theirs, picture, kind), read(ours, picture, kind)) for picture in pictures]
        line = f"{kind}: {sum(np.array_equal(a, b) for a, b in pairs)} of {len(pairs)} identical"
        if kind.endswith("mask"):
            both, either = (sum(int(np.count_nonzero(join(a, b))) for a, b in pairs) for join in (np.minimum, np.maximum))
            line += f", pooled IoU {both / either:.3f}"
        print(line)


if __name__ == "__main__":
    main()

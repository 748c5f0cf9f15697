"""Cut the Open Clip Art pictures of sources.txt down to their content, as small WebP files.

    python scripts/mini/shrink.py /usr/share/openclipart/png SOURCES
"""

import io
import sys
from multiprocessing import Pool
from pathlib import Path

from PIL import Image

SIDE = 288
BYTES = 14_000


def shrink(source: Path, target: Path) -> None:
    picture = Image.open(source).convert("RGBA")
    picture = picture.crop(picture.getchannel("A").getbbox())
    picture = picture.resize((min(picture.width, SIDE), min(picture.height, SIDE)), Image.Resampling.LANCZOS, reducing_gap=2)
    # Flat pictures fit without loss; shaded ones get the best quality that fits.
    for lossless, quality in ((True, 25), (False, 94), (False, 80), (False, 60)):
        file = io.BytesIO()
        picture.save(file, "WEBP", lossless=lossless, quality=quality, method=2)
        if file.tell() <= BYTES:
            break
    target.write_bytes(file.getvalue())


def main() -> None:
    package, folder = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    names = Path(__file__).with_name("sources.txt").read_text().splitlines()
    with Pool() as pool:
        pool.starmap(shrink, [(package / name, folder / f"{number:04}.webp") for number, name in enumerate(names)], 16)


if __name__ == "__main__":
    main()

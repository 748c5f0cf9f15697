"""Seeded training pictures for a small model. `train.sh` shows the order of the steps.

    pictures.py clipart SOURCES OUT COUNT   recoloured crops in OUT/colour, and plain drawings of them in OUT/plain
    pictures.py pages SOURCES OUT COUNT     the same, but each is one picture somewhere on a white page
    pictures.py sparse ROOT                 leaves some pictures of a prepared root the hints of their large regions only
    pictures.py shapes ROOT SIZE COUNT      adds scenes of flat shapes, hinted by strokes such as a person makes
    pictures.py few-shapes ROOT SIZE COUNT  the same, with a few large shapes in each
    pictures.py warm-cool ROOT SIZE COUNT   a few large shapes in oranges and blues
    pictures.py apart ROOT SIZE COUNT       a few large shapes side by side, in strong colours
    pictures.py join SMALL LARGE OUT        links the files of two roots into one
"""

import functools
import sys
from collections.abc import Callable, Sequence
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng
from PIL import Image, ImageDraw

SIDE = 256
MAP = 64
SPECKS = 32
FIRST_PAGE = 20000
WHITE = (255, 255, 255)
Colour = tuple[int, ...]


def save(picture: Image.Image | np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, compress_level=1)


def any_colour(rng: Generator) -> Colour:
    """Vivid, ordinary or pale."""
    rgb = [255 * rng.beta(0.5, 0.5, 3), rng.uniform(0, 255, 3), rng.uniform(150, 255, 3)][rng.choice(3, p=[0.35, 0.45, 0.2])]
    return tuple(int(value) for value in rgb)


def warm_or_cool(rng: Generator) -> Colour:
    """From orange to blue, the axis of colour that the network is last to carry far from a stroke."""
    rgb = 128 + 220 * (rng.beta(0.4, 0.4) - 0.5) * np.array([1, 0, -1]) + rng.uniform(-60, 60, 3)
    return tuple(int(value) for value in rgb.clip(0, 255))


def strong_colour(rng: Generator) -> Colour:
    """Neighbours far apart in colour, which the network tends to push further apart."""
    return warm_or_cool(rng) if rng.random() < 0.4 else tuple(int(value) for value in 255 * rng.beta(0.7, 0.7, 3))


def grow(mask: np.ndarray, steps: int = 1) -> np.ndarray:
    for _ in range(steps):
        padded = np.pad(mask, 1)
        mask = mask | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    return mask


def cut_out(rng: Generator, sources: Sequence[Path], side: int) -> Image.Image:
    """One source, stretched to a square, and at times cropped or turned."""
    picture = Image.open(sources[rng.integers(len(sources))]).convert("RGBA")
    if rng.random() < 0.25:
        picture = picture.transpose(Image.Transpose(rng.integers(1, 7)))
    share = rng.uniform(0.5, 1, 2) if rng.random() < 0.4 else np.ones(2)
    low = rng.uniform(0, 1 - share) * picture.size
    high = np.minimum(low + share * picture.size, picture.size)
    return picture.resize((side, side), Image.Resampling.BICUBIC, (low[0], low[1], high[0], high[1]))


def recolour(rng: Generator, picture: Image.Image) -> Image.Image:
    """Half stay as they are. The rest turn round the grey axis, which keeps outlines black and paper white."""
    if rng.random() < 0.5:
        return picture
    angle, vividness = rng.uniform(0, 2 * np.pi), rng.uniform(0.7, 1.3)
    grey, cross = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.ones(3) / np.sqrt(3))
    matrix = grey + vividness * (np.cos(angle) * (np.eye(3) - grey) + np.sin(angle) * cross)
    return picture.convert("RGB", tuple(np.pad(matrix, ((0, 0), (0, 1))).flat))


def plain_drawing(rng: Generator, picture: Image.Image) -> np.ndarray:
    """Lines of even weight where the colour changes sharply, and over the picture's own thin dark outlines."""
    rgb = np.stack([np.asarray(band, np.int16) for band in picture.split()])
    padded = np.pad(rgb, ((0, 0), (1, 1), (1, 1)), "edge")
    ink, least = np.zeros((SIDE, SIDE), bool), rng.uniform(25, 60)
    for axis, change in enumerate((padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1], padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2])):
        step = np.abs(change).max(0)
        ink |= (step > least) & (step >= np.roll(step, 1, axis)) & (step > np.roll(step, -1, axis))
    weight = rng.random()
    if weight < 0.6:
        ink = ink | np.roll(ink, 1, 0) | np.roll(ink, 1, 1) if weight < 0.45 else grow(ink)
    dark = rgb.max(0) < 70
    ink |= dark & ~grow(~grow(~dark, 3), 4)
    return np.where(ink, 0 if rng.random() < 0.7 else rng.integers(90), 255).astype(np.uint8)


def clipart(sources: Sequence[Path], out: Path, number: int) -> None:
    rng = default_rng([1, number])
    picture = Image.new("RGB", (SIDE, SIDE), WHITE if rng.random() < 0.8 else any_colour(rng))
    sides = [SIDE] if rng.random() < 0.8 else sorted(rng.integers(90, 230, rng.integers(1, 4)), reverse=True)
    for side in map(int, sides):
        layer = cut_out(rng, sources, side)
        x, y = rng.integers(0, SIDE - side + 1, 2)
        picture.paste(layer, (int(x), int(y)), layer)
    finish(rng, picture, out, number)


def page(sources: Sequence[Path], out: Path, number: int) -> None:
    rng = default_rng([4, number])
    sides = rng.integers(100, SIDE, 2)
    layer = cut_out(rng, sources, SIDE).resize((int(sides[0]), int(sides[1])), Image.Resampling.BICUBIC)
    x, y = rng.integers(0, SIDE - sides + 1)
    picture = Image.new("RGB", (SIDE, SIDE), WHITE)
    picture.paste(layer, (int(x), int(y)), layer)
    finish(rng, picture, out, number)


def finish(rng: Generator, picture: Image.Image, out: Path, number: int) -> None:
    picture = recolour(rng, picture)
    save(picture, out / f"colour/{number:05}.png")
    save(plain_drawing(rng, picture), out / f"plain/{number:05}.png")


def sparse(root: Path, regions: Path) -> None:
    """A picture has a hundred regions or more, but people hint only a few large ones, and seldom a page's paper."""
    name = regions.name.removesuffix("_region64.png")
    rng = default_rng([2, *name.encode()])
    mask = root / f"hint_from_regions_64_rev/{name}_scribble_mask64.png"
    if rng.random() < 0.3:
        labels = np.asarray(Image.open(regions), np.int64) @ [1, 256, 65536]
        found, areas = np.unique(labels, return_counts=True)
        largest = found[np.argsort(-areas, kind="stable")[: 3 + int(len(found) * 0.5 * rng.random() ** 2)]]
        save(np.asarray(Image.open(mask)) * np.isin(labels, largest), mask)
    if int(name.removesuffix(".image")) >= FIRST_PAGE and rng.random() < 0.4:
        colours = np.asarray(Image.open(root / f"hint_from_regions_64_rev/{name}_scribble_col64.png"))
        save(np.asarray(Image.open(mask)) * (colours.min(2) < 248), mask)


def outline(rng: Generator, side: int, reach: float) -> list[tuple[float, float]]:
    """The corners of an ellipse, a box, a polygon or a blob whose radius is about `reach` of the side."""
    kind = rng.integers(4)
    angles = np.linspace(0, 2 * np.pi, [72, 4, rng.integers(3, 11), 72][kind], endpoint=False) + np.pi / 4
    radii = np.ones_like(angles)
    if kind == 2:
        radii = rng.uniform(0.5, 1.3, len(angles))
    if kind == 3:
        radii += sum(rng.uniform(0, 0.45 / wave) * np.sin(wave * angles + rng.uniform(0, 7)) for wave in range(2, 7))
    points = radii * (np.cos(angles) * rng.uniform(0.45, 1.2) + 1j * np.sin(angles) * rng.uniform(0.45, 1.2))
    turn = np.exp(1j * rng.uniform(0, 7) * rng.integers(2))
    return [(point.real, point.imag) for point in side * (points * turn * reach + complex(*rng.uniform(0.12, 0.88, 2)))]


def places(rng: Generator, side: int, count: int) -> list[np.ndarray]:
    """The low and high corners of boxes that do not overlap, made by cutting the largest in two."""
    boxes = [np.array([[0.0, 0.0], [side, side]])]
    while len(boxes) < count:
        boxes.sort(key=lambda box: float(np.ptp(box, axis=0).prod()))
        first, second = boxes[-1], boxes[-1].copy()
        axis = np.argmax(np.ptp(first, axis=0) + rng.random(2))
        first[1, axis] = second[0, axis] = np.interp(rng.uniform(0.35, 0.65), [0, 1], first[:, axis])
        boxes.append(second)
    return [box + np.ptp(box, axis=0) * rng.uniform(0, 0.2, (2, 2)) * [[1], [-1]] for box in boxes]


def stroke(rng: Generator, region: np.ndarray) -> np.ndarray:
    """A dot, a line or a zigzag, inside the region and mostly clear of its outline."""
    inner = ~grow(~region, int(rng.integers(1, 5)))
    room = inner if inner.any() else region
    rows, columns = np.nonzero(room)
    points = [(int(columns[at]), int(rows[at])) for at in rng.integers(len(rows), size=rng.choice([1, 2, 2, 2, 3, 4]))]
    if len(points) == 2 and rng.random() < 0.3:
        points[1] = (points[0][0], points[1][1]) if rng.random() < 0.5 else (points[1][0], points[0][1])
    layer = Image.new("1", (MAP, MAP))
    ImageDraw.Draw(layer).line([points[0], *points], 1, int(rng.choice([1, 1, 1, 2, 2, 3])))
    return np.asarray(layer) & room


def shapes(root: Path, size: int, paint: Callable[[Generator], Colour], simple: float, apart: bool, number: int) -> None:
    """One scene. A share `simple` of them have one to four shapes, all large. They overlap unless `apart`."""
    rng, side = default_rng([3, size, number]), 2 * size
    labels, lines = Image.new("L", (side, side)), Image.new("L", (side, side), 255)
    brush, pen, width = ImageDraw.Draw(labels), ImageDraw.Draw(lines), int(rng.choice([2, 2, 3, 4, 4, 5, 7]))
    count = rng.integers(1, 5) if rng.random() < simple else rng.integers(5, 16)
    reaches = sorted(rng.uniform(0.2 if count < 5 else 0.04, 0.5, count), reverse=True)
    boxes = places(rng, side, int(count)) if apart else []
    for label, reach in enumerate(reaches, 1):
        corners = outline(rng, side, reach)
        if apart:
            low, high = boxes[label - 1]
            corners = [(x, y) for x, y in low + (high - low) * (corners - np.min(corners, 0)) / np.ptp(corners, 0)]
        brush.polygon(corners, label)
        pen.polygon(corners, 255)
        pen.line(corners + corners[:2], 0, width, "curve" if len(corners) < 12 else None)
    # Open strokes such as folds, and gaps in the outlines, which colour must ignore.
    for _ in range(rng.integers(8) * rng.integers(2)):
        arc = outline(rng, side, rng.uniform(0.05, 0.25))
        pen.line(arc[: max(2, len(arc) // 4)], 0, width)
    for x, y in rng.uniform(0, side, (40 * (rng.random() < 0.3), 2)):
        pen.ellipse((x - 3, y - 3, x + 3, y + 3), 255)

    white_ground = rng.random() < 0.7
    palette = np.array([WHITE if white_ground else paint(rng), *(paint(rng) for _ in reaches)], np.uint8)
    colour = Image.fromarray(palette[np.asarray(labels)])
    if rng.random() < 0.6:
        colour = Image.composite(colour, Image.new("RGB", colour.size), lines)
    small = np.asarray(labels.resize((MAP, MAP), Image.Resampling.NEAREST))
    mask = np.zeros((MAP, MAP), bool)
    for label in np.unique(small):
        if label > 0 or not white_ground or rng.random() < 0.4:
            mask |= stroke(rng, small == label)

    name = f"shapes{number:05}"
    save(lines.reduce(2), root / f"sketch/pysimp/{name}.png")
    save(lines.resize((size, size), Image.Resampling.NEAREST), root / f"sketch/XDoG/{name}.png")
    # Most regions of a real map are specks. With some here too, the shapes nearly always keep their strokes.
    regions = small.copy()
    regions[0, :SPECKS] = 100 + np.arange(SPECKS)
    save(regions, root / f"hint_from_regions_256/{name}.image_region64.png")
    save(mask * np.uint8(255), root / f"hint_from_regions_64_rev/{name}.image_scribble_mask64.png")
    save(palette[small] * mask[..., None], root / f"hint_from_regions_64_rev/{name}.image_scribble_col64.png")
    save(colour.reduce(2), root / f"segmentations/originals/{name}.image.png")


def join(small: Path, large: Path, out: Path) -> None:
    for root, prefix in ((small, ""), (large, "large")):
        for file in root.rglob("*.png"):
            link = (out / file.relative_to(root)).with_name(prefix + file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.hardlink_to(file)


def main() -> None:
    job: Callable[[Any], None]
    items: Sequence[Any]
    match sys.argv[1:]:
        case ["clipart", sources, out, count]:
            job, items = functools.partial(clipart, sorted(Path(sources).glob("*.webp")), Path(out)), range(int(count))
        case ["pages", sources, out, count]:
            job = functools.partial(page, sorted(Path(sources).glob("*.webp")), Path(out))
            items = range(FIRST_PAGE, FIRST_PAGE + int(count))
        case ["sparse", root]:
            job, items = functools.partial(sparse, Path(root)), sorted(Path(root).glob("hint_from_regions_256/[0-9]*"))
        case ["shapes" | "few-shapes" | "warm-cool" | "apart" as kind, root, size, count]:
            paint = {"warm-cool": warm_or_cool, "apart": strong_colour}.get(kind, any_colour)
            job = functools.partial(shapes, Path(root), int(size), paint, 0.5 if kind == "shapes" else 1, kind == "apart")
            items = range(int(count))
        case ["join", small, large, out]:
            return join(Path(small), Path(large), Path(out))
        case _:
            sys.exit(__doc__)
    with Pool() as pool:
        pool.map(job, items)


if __name__ == "__main__":
    main()

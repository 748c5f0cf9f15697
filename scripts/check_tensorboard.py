"""Check a training run's events against its log.csv, with TensorBoard's own reader: check_tensorboard.py RUN_FOLDER."""

import csv
import struct
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main(run: Path) -> None:
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0, "images": 0}).Reload()
    with (run / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    for column in ("loss", "l1", "lpips", "learning_rate"):
        expected = [(int(row["step"]), struct.unpack("f", struct.pack("f", float(row[column])))[0]) for row in rows]
        assert rows and [(event.step, event.value) for event in events.Scalars(f"train/{column}")] == expected, column
    previews = [path.read_bytes() for path in sorted(run.glob("previews/*.png"))]
    assert previews and [event.encoded_image_string for event in events.Images("preview")] == previews
    print(f"TensorBoard reads all {len(rows)} updates and {len(previews)} previews")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

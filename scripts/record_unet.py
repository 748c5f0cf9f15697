"""Record one pass of the PyTorch U-Net, its gradients and a sampled picture, in f64, for src/model/tests.rs."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from peer.bridge import noise, sample
from peer.unet import Shape, UNet, layers
from record_training import seeded

CASES = {"paper": (Shape(32, (1, 4, 8), 2), 12, 20), "odd": (Shape(64, (1, 3), 1), 18, 14)}
PROBES = 8


def main() -> None:
    record = {}
    for case, (shape, height, width) in CASES.items():
        dims = {f"{name}.{kind}": d for name, w in layers(shape).items() for kind, d in (("weight", w), ("bias", w[:1]))}
        net = UNet(shape, {name: seeded(name, d).double() for name, d in dims.items()})
        x_t, y, d_output = (noise(0, name, 0, (2, 5, height, width)).double() for name in ("x_t", "y", "d_output"))
        output = net(x_t, y, torch.tensor([7, 850]))
        output.backward(d_output)
        record[f"{case}.output"] = output.detach()
        # A gradient is its length and its products with random vectors, in the order of the names.
        gradients = {name: net.p[name.replace(".", "/")].grad for name in sorted(dims)}
        rows = [[g.norm(), *((g * noise(1, name, i, g.shape)).sum() for i in range(PROBES))] for name, g in gradients.items()]
        record[f"{case}.gradients"] = torch.tensor(rows)
        narrow = UNet(shape, {name: seeded(name, d) for name, d in dims.items()})
        with torch.autocast("cpu", torch.bfloat16):
            narrow(x_t.float(), y.float(), torch.tensor([7, 850])).float().backward(d_output.float())
        gaps = [(narrow.p[name.replace(".", "/")].grad - g).norm() / g.norm() for name, g in gradients.items() if g.norm() > 1e-9]
        print(f"{case}: bf16 autocast's gradients are off by {torch.stack(gaps).median():.1e}, at most {max(gaps):.1e}")
        for sampler in ("paper", "posterior"):
            record[f"{case}.{sampler}"] = sample(net, y[:1], ["a"], 5, sampler, 1234)
    path = Path(__file__).resolve().parent.parent / "tests/fixtures/unet.safetensors"
    save_file({name: x.float().contiguous() for name, x in record.items()}, path)


if __name__ == "__main__":
    main()

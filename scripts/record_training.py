"""Record ten updates of the training recipe in PyTorch, in f64, for src/train/tests.rs. Needs the `lpips` package.

A tensor is recorded as its length and its products with a few random vectors, from which the test estimates a relative
L2 error without storing the tensor.
"""

import json
import math
from pathlib import Path

import lpips
import torch
from peer.bridge import noise, training_pair
from peer.unet import Shape, UNet, layers

SHAPE, SIZE, BATCH, ACCUMULATE, UPDATES, PROBES = Shape(64, (1, 1), 1), 32, 2, 2, 10, 3
CLIP, EMA_DECAY, EMA_INTERVAL, EMA_START = 2.0, 0.7, 2, 12


def seeded(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Weights none of which is zero, and which keep activations near 1."""
    z = noise(0, name, 0, shape)
    if len(shape) > 1:
        return z * (1 / math.sqrt(math.prod(shape[1:])))
    return z * 0.1 + (1 if name.endswith("weight") else 0)


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """x0, y, t and the noise."""
    index = torch.arange(8 * BATCH * SIZE * SIZE)
    planes = ((index * index // 7 + index // 3 + 31 * step) % 256).view(8, BATCH, SIZE, SIZE).transpose(0, 1).double()
    signed, mask = planes / 127.5 - 1, planes[:, 1:2] / 255
    x0, y = (torch.cat([signed[:, :1], mask, colour], 1) for colour in (signed[:, 5:], signed[:, 2:5] * mask))
    numbers = range(step * BATCH, (step + 1) * BATCH)
    z = torch.stack([noise(0, "noise", n, (5, SIZE, SIZE)) for n in numbers])
    return x0, y, torch.tensor([n * 383 % 1000 for n in numbers]), z.double()


def sketch(tensors: dict[str, torch.Tensor]) -> dict[str, list[float]]:
    def one(name: str, x: torch.Tensor) -> list[float]:
        products = [(x * noise(1, name, probe, tuple(x.shape))).sum() for probe in range(PROBES)]
        return [float(f"{value:.7g}") for value in (x.norm(), *products)]

    return {name: one(name, x) for name, x in tensors.items()}


def main() -> None:
    shapes = {f"{name}.{kind}": dims for name, w in layers(SHAPE).items() for kind, dims in (("weight", w), ("bias", w[:1]))}
    start = {name: seeded(name, dims).double() for name, dims in shapes.items()}
    net = UNet(SHAPE, {name: x.clone() for name, x in start.items()})
    weights = {name: net.p[name.replace(".", "/")] for name in start}
    distance = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False).eval().requires_grad_(False)
    for name, parameter in distance.net.named_parameters():
        parameter.copy_(seeded("features." + name.split(".", 1)[1], tuple(parameter.shape)))
    distance.double()

    adam = torch.optim.Adam(net.parameters(), lr=1e-4)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=1, threshold=0.1, cooldown=1, min_lr=2e-5)
    average = dict(start)
    record: dict[str, object] = {}
    losses, rates, norms = [], [], []
    for update in range(1, UPDATES + 1):
        total = 0.0
        for step in range((update - 1) * ACCUMULATE, update * ACCUMULATE):
            x0, y, t, z = batch(step)
            x_t, target = training_pair(x0, y, t, z)
            output = net(x_t, y, t)
            loss = (output - target).abs().mean() + 0.1 * distance(output[:, 2:], target[:, 2:]).mean()
            loss.backward()
            total += loss.item() / ACCUMULATE
        if update == 1:
            record["gradients"] = sketch({name: w.grad for name, w in weights.items()})
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP).item())
        rates.append(adam.param_groups[0]["lr"])
        losses.append(total)
        adam.step()
        adam.zero_grad()
        plateau.step(total)
        if update % EMA_INTERVAL == 0:
            decay = EMA_DECAY if update * ACCUMULATE >= EMA_START else 0
            average = {name: decay * average[name] + (1 - decay) * w.detach() for name, w in weights.items()}
    assert min(norms) < CLIP < max(norms) and len(set(rates)) > 2, (norms, rates)
    record |= {"losses": losses, "rates": rates}
    for key, end in (("weights", weights), ("average", average)):
        record[key] = sketch({name: end[name].detach() - start[name] for name in start})
    path = Path(__file__).resolve().parent.parent / "tests/fixtures/train/ten_updates.json"
    path.write_text(json.dumps(record, separators=(",", ":")).replace("],", "],\n") + "\n")


if __name__ == "__main__":
    main()

"""Train the U-Net, on a GPU if there is one. Running it again resumes from the checkpoint.

python -m training.unet.train LABEL_MAPS.npz CHECKPOINT.pt
"""

import time
from dataclasses import fields
from pathlib import Path

import click
import numpy as np
import torch

from training.unet.loss import WEIGHTS, compute_losses
from training.unet.model import UNet
from training.unet.muon import Muon
from training.unet.phantom import HEAD_EXTENT_MM, PhantomFactory
from training.unet.sampler import Sampler
from training.unet.surfaces import load_surfaces
from training.unet.synthesis import Example, synthesise_example

STEP_COUNT = 16_100
LEARNING_RATE = 3e-3
WARMUP_STEPS = 60
DECAY_FRACTION = 0.7  # of the steps, over which the learning rate falls to zero
WEIGHT_DECAY = 0.03
MAX_GRADIENT_NORM = 2.0
PAIR_COUNT = 5  # of phantoms that take turns, since a phantom costs more than a scan of it
SCANS_PER_PHANTOM = 5
# A CPU learns fastest from small patches. Larger ones then accustom the coarse levels to a head.
SMALL_PATCH_MM, LARGE_PATCH_MM, LARGE_PATCH_PROGRESS = 64, 96, 0.985
CHECKPOINT_STEPS = 100


def train_unet(
    maps_path: Path,
    checkpoint_path: Path,
    step_count: int = STEP_COUNT,
    patch_mm: int | None = None,
    timeout_s: float = np.inf,
    seed: int = 0,
) -> UNet:
    """Train up to `step_count` steps, each on two whole heads (GPU) or two patches (CPU)."""
    deadline = time.monotonic() + timeout_s
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    maps, factory = load_surfaces(maps_path), None
    model = UNet().to(device)
    optimisers = _build_optimisers(model)
    parts, step = [model, *optimisers], 0
    if checkpoint_path.exists():
        step, states = torch.load(checkpoint_path, map_location=device)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    history = []
    while step < step_count:
        shape = _choose_shape(device, step / step_count) if patch_mm is None else (patch_mm,) * 3
        if factory is None or factory.sampler.shape != shape:
            factory = PhantomFactory(maps, Sampler(shape, device))
        factory.sampler.set_seed(seed, step)
        pairs = [[factory.draw_phantom() for _ in range(2)] for _ in range(PAIR_COUNT)]
        for pair in (pairs * SCANS_PER_PHANTOM)[: step_count - step]:
            batch = _stack([synthesise_example(phantom, factory.sampler) for phantom in pair])
            decay = (1 - step / step_count) / DECAY_FRACTION
            rate = LEARNING_RATE * min((step + 1) / WARMUP_STEPS, 1, decay)
            history.append(_run_step(model, optimisers, batch, rate))
            step += 1
        is_last = step == step_count or time.monotonic() > deadline
        if is_last or step % CHECKPOINT_STEPS == 0:
            means = zip(WEIGHTS, torch.stack(history).mean(0).tolist(), strict=True)
            print(time.strftime("%X"), step, *(f"{n} {mean:.4f}" for n, mean in means), flush=True)
            history.clear()
            partial_path = checkpoint_path.with_suffix(".partial")
            torch.save((step, [part.state_dict() for part in parts]), partial_path)
            partial_path.replace(checkpoint_path)
        if is_last:
            break
    return model


def export_weights(checkpoint_path: Path, output_path: Path) -> None:
    """Write the weights in half precision, for `segment.segmentation.unet`."""
    _, (weights, *_) = torch.load(checkpoint_path, map_location="cpu")
    np.savez(output_path, **{name: value.half().numpy() for name, value in weights.items()})


def _choose_shape(device: str, progress: float) -> tuple[int, ...]:
    if device == "cpu":
        return (SMALL_PATCH_MM if progress < LARGE_PATCH_PROGRESS else LARGE_PATCH_MM,) * 3
    return tuple(HEAD_EXTENT_MM.tolist())


def _build_optimisers(model: UNet) -> list[torch.optim.Optimizer]:
    """Use Muon for the large matrices, and Adam for the rest."""
    prefixes = ("encoder", "decoder", "down", "up", "contrast.first", "contrast.second")
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        (matrices if name.startswith(prefixes) and parameter.ndim == 2 else others).append(
            parameter
        )
    return [
        Muon(matrices, WEIGHT_DECAY),
        torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0),
    ]


def _stack(examples: list[Example]) -> Example:
    return Example(*(torch.stack([getattr(e, f.name) for e in examples]) for f in fields(Example)))


def _run_step(
    model: UNet,
    optimisers: list[torch.optim.Optimizer],
    batch: Example,
    learning_rate: float,
) -> torch.Tensor:
    with torch.autocast(batch.mask.device.type, torch.bfloat16, enabled=batch.mask.is_cuda):
        logits = model(batch.relative, batch.mask, batch.positions, batch.measured_contrast)
    losses = compute_losses(*logits, batch)
    model.zero_grad()
    sum(weight * losses[name] for name, weight in WEIGHTS.items()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.step()
    return torch.stack([losses[name] for name in WEIGHTS]).detach()


@click.command(help=__doc__)
@click.argument("maps_path", type=click.Path(exists=True, path_type=Path))
@click.argument("checkpoint_path", type=click.Path(path_type=Path))
@click.option("--steps", "step_count", default=STEP_COUNT, show_default=True)
@click.option("--patch-mm", type=int, help="Side of the patches, a multiple of 16.")
@click.option("--timeout-s", default=np.inf, help="Save the checkpoint and stop after this time.")
@click.option("--seed", default=0, show_default=True)
def main(**options: object) -> None:
    torch.set_flush_denormal(True)  # subnormal numbers slow a CPU severalfold
    train_unet(**options)


if __name__ == "__main__":
    main()

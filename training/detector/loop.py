"""The training loop: AdamW with a cosine schedule, a step or time limit, and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

CHECKPOINT_SECONDS = 20
_WARM_UP_STEPS = 30

LossFunction = Callable[[torch.nn.Module, np.random.Generator], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Training ends after `steps` or `seconds`, whichever is first; the learning rate has decayed by then.

    Without `seconds`, a `seed` reproduces an uninterrupted run on a CPU.
    """

    steps: float
    seconds: float = math.inf
    learning_rate: float = 1e-3
    seed: int = 0
    freeze_batch_norm: bool = False
    """Keep a trained network's statistics. Those of a few crops, some with intense disease, are too noisy."""


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormal numbers as zero: confident outputs give such gradients, on which a CPU is slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@flush_denormals()
def fit_network(
    network: torch.nn.Module,
    compute_loss: LossFunction,
    schedule: Schedule,
    *,
    checkpoint: Path | None = None,
    on_progress: Callable[[float], None] = lambda progress: None,
) -> int:
    """Train `network` in place, resuming from `checkpoint` if it exists, and return the number of steps taken."""
    device = get_device()
    resumed, step = _load_checkpoint(network, checkpoint)
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    for module in network.modules():
        if schedule.freeze_batch_norm and isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    optimiser = _make_optimiser(network)
    random = np.random.default_rng([schedule.seed, step])
    torch.manual_seed(schedule.seed)
    started = saved = time.monotonic()
    first_step, progress = step, resumed
    while progress < 1 and schedule.seconds > 0:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            loss = compute_loss(network, random)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 10)
        step += 1
        factor = min(1, (step - first_step) / _WARM_UP_STEPS) * (0.505 + 0.495 * math.cos(math.pi * progress))
        for group in optimiser.param_groups:
            group["lr"] = schedule.learning_rate * factor
        optimiser.step()
        optimiser.zero_grad()
        now = time.monotonic()
        progress = min(1, max(step / schedule.steps, resumed + (1 - resumed) * (now - started) / schedule.seconds))
        on_progress(progress)
        if checkpoint and (progress == 1 or now - saved > CHECKPOINT_SECONDS):
            _save_checkpoint(network, progress, step, checkpoint)
            saved = now
    network.cpu().eval()
    return step


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether `device` computes in bfloat16 natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _make_optimiser(network: torch.nn.Module) -> torch.optim.Optimizer:
    """Make an optimiser that applies weight decay only to the kernels."""
    options = [
        {"params": [parameter for parameter in network.parameters() if parameter.ndim > 1], "weight_decay": 0.05},
        {"params": [parameter for parameter in network.parameters() if parameter.ndim <= 1], "weight_decay": 0},
    ]
    return torch.optim.AdamW(options, betas=(0.9, 0.99), fused=True)


def _save_checkpoint(network: torch.nn.Module, progress: float, step: int, checkpoint: Path) -> None:
    state = {key: tensor.contiguous() for key, tensor in network.state_dict().items()}
    partial = checkpoint.with_suffix(".partial")
    save_file(state | {"progress": torch.tensor([progress, step], dtype=torch.float64)}, partial)
    partial.replace(checkpoint)


def _load_checkpoint(network: torch.nn.Module, checkpoint: Path | None) -> tuple[float, int]:
    if checkpoint is None or not checkpoint.exists():
        return 0, 0
    state = load_file(checkpoint)
    progress, step = state.pop("progress").tolist()
    network.load_state_dict(state)
    return progress, int(step)

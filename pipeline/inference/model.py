"""A bundle's networks, run by ONNX Runtime."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pipeline.inference.bundle import SHIPPED_BUNDLE, Bundle, BundleError
from pipeline.scan import Image

# ONNX Runtime reads this once, on import; its telemetry is otherwise on.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

# One arena for all the networks, which run in turn. Each would otherwise keep its own at its largest size.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({}),
)

Value = TypeVar("Value")


class Model:
    """A verified bundle, ready to run. Its outputs are the same on any number of `cores`."""

    def __init__(self, directory: Path = SHIPPED_BUNDLE, *, threshold: float | None = None, cores: int = 1) -> None:
        """`threshold` moves the score from which a spot is a metastasis; the equivocal band moves in proportion."""
        self.card = Bundle.open(directory).card
        self.id = self.card.id
        self.thresholds = self.card.thresholds
        if threshold is not None:
            equivocal = threshold * self.thresholds.equivocal / self.thresholds.metastasis
            self.thresholds = self.thresholds.model_copy(update={"metastasis": threshold, "equivocal": equivocal})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Canvases differ in size, and a memory pattern would be planned and kept for each.
        options.enable_mem_pattern = False
        self._sessions = {
            Path(name).stem: onnxruntime.InferenceSession(directory / name, options, ["CPUExecutionProvider"])
            for name in self.card.sha256
            if name.endswith(".onnx")
        }
        self._threads = ThreadPoolExecutor(cores) if cores > 1 else None

    def map_views(self, step: Callable[..., Value], *arguments: Iterable[Any]) -> tuple[Value, ...]:
        """Call `step` as `map` does, with each view on its own core. That gains more than dividing a layer's work."""
        return tuple((self._threads.map if self._threads else map)(step, *arguments))

    def run(self, network: str, batch: Image) -> Image:
        """Run one of the networks on a tensor of shape (batch, channels, rows, columns)."""
        if network not in self._sessions:
            raise BundleError(f"model {self.id} has no {network} network")
        output: Image = self._sessions[network].run(None, {"planes": np.ascontiguousarray(batch)})[0]
        return output

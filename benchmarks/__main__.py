"""Speed and memory, as a Markdown table: `python -m benchmarks [NAME...] [--size N | --quick] [--data DIR]`."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.speed import backlog, commands, end_to_end, endurance, ingest
from benchmarks.speed.measurement import TABLE_HEADER, Measurement
from benchmarks.speed.scans import ScanSource


class Benchmark(NamedTuple):
    measure: Callable[[ScanSource, Path, int], Iterator[Measurement]]
    default_size: int
    quick_size: int


BENCHMARKS = {
    "pacs": Benchmark(end_to_end.measure_camera_to_pacs, 200, 50),
    "ingest": Benchmark(ingest.measure_ingest, 200, 100),
    "backlog": Benchmark(backlog.measure_latency_under_backlog, 2000, 200),
    "training": Benchmark(backlog.measure_latency_during_training, 5, 5),
    "startup": Benchmark(commands.measure_startup, 9, 3),
    "analyse": Benchmark(commands.measure_analyse, 2000, 100),
    "lesions": Benchmark(commands.measure_many_lesions, 100, 100),
    "restart": Benchmark(endurance.measure_restart, 10_000, 300),
    "soak": Benchmark(endurance.measure_soak, 5000, 300),
}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(BENCHMARKS)}; all if none.")] = None,
    size: Annotated[int | None, typer.Option(min=1, help="The number of scans, results, lesions or runs.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Use small sizes.")] = False,
    data: Annotated[Path | None, typer.Option(exists=True, help="Scans laid out as BS-80K; else phantoms.")] = None,
) -> None:
    if unknown := set(names or ()) - set(BENCHMARKS):
        raise typer.BadParameter(f"there is no benchmark {', '.join(sorted(unknown))}")
    source = ScanSource(data)
    print(f"On {source}.\n\n{TABLE_HEADER}")
    for name in names or BENCHMARKS:
        measure, default_size, quick_size = BENCHMARKS[name]
        with tempfile.TemporaryDirectory(prefix=f"bonescan-{name}-") as directory:
            for measurement in measure(source, Path(directory), size or (quick_size if quick else default_size)):
                print(measurement, flush=True)


typer.run(main)

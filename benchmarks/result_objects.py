"""Measures the CPU time to build and encode a result's objects, by the number of marks."""

import time
from timeit import repeat

from pipeline.analyse import analyse_reviewed_scan
from pipeline.analysis import Label, LesionClass
from pipeline.dicom.reading import read_scan
from pipeline.inference.model import Model
from pipeline.scan import Box, ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from sr_templates.objects import build_result_objects
from sr_templates.result import ResultSettings


def measure_seconds(mark_count: int, model: Model) -> float:
    """Return the shortest of three runs, for a grid of `mark_count` marks on the posterior view."""
    datasets = [make_nm_dataset(make_phantom())]
    scan = read_scan(datasets, model)
    corners = [(84 + 20 * (index % 5), 170 + 20 * (index // 5)) for index in range(mark_count)]
    labels = [Label(LesionClass.METASTASIS, Box(x, y, x + 10, y + 10)) for x, y in corners]
    analysis = analyse_reviewed_scan(scan, model, {ViewPosition.POSTERIOR: labels})
    settings = ResultSettings()
    timings = repeat(
        lambda: build_result_objects(analysis, scan, datasets, settings),
        setup="gc.enable()",
        timer=time.process_time,
        repeat=3,
        number=1,
    )
    return min(timings)


if __name__ == "__main__":
    shipped_model = Model()
    for count in (0, 6, 20, 100):
        print(f"{count} marks: {1000 * measure_seconds(count, shipped_model):.0f} ms")

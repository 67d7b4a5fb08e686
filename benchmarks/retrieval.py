"""The cost of retrieval by date, for STUDIES and a tenth as many, from an Orthanc that caps its matches at 20.

python -m benchmarks.retrieval [STUDIES]
"""

import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

from pydicom.uid import generate_uid

from node.archive.retrieval import StudyRetriever
from node.config import Config
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.servers import Orthanc

FIRST_DAY = date(2025, 1, 1)


def measure_retrieval(config: Config, count: int) -> str:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    studies = StudyRetriever(config).retrieve_period(FIRST_DAY, FIRST_DAY + timedelta(days=count - 1)).studies
    wall_ms, core_ms = (
        1000 * seconds / count for seconds in (time.perf_counter() - wall_start, time.process_time() - cpu_start)
    )
    return f"{len(studies)} of {count} studies, {wall_ms:.1f} ms and {core_ms:.1f} core-ms each"


def main(directory: Path, study_count: int) -> None:
    scan = make_phantom()
    with Orthanc(directory / "orthanc", settings={"LimitFindResults": 20}) as orthanc:
        for index in range(study_count):
            day = f"{FIRST_DAY + timedelta(days=index):%Y%m%d}"
            orthanc.store(make_nm_dataset(scan, StudyInstanceUID=generate_uid(), StudyDate=day))
        unthrottled = orthanc.peer | {"studies_per_minute": 1_000_000}
        for count in sorted({max(1, study_count // 10), study_count}):
            config = Config.model_validate({"node": {"data_dir": directory / str(count)}, "archive": unthrottled})
            print(f"first run: {measure_retrieval(config, count)}")
            print(f"second run: {measure_retrieval(config, count)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]) if len(sys.argv) > 1 else 200)

"""`node demo`: sends one phantom and saves the results."""

from contextlib import closing
from pathlib import Path

from rich.console import Console
from sqlalchemy import select

from node.cli.listing import render_findings
from node.demo.site import DemoSite
from node.errors import NodeError
from node.storage.database import Database
from node.storage.database.scans import ResultRow
from pipeline.analysis import Analysis, Status
from pipeline.dicom.objects import read_instance
from pipeline.impression import format_location
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import DEFAULT_LESIONS, make_phantom
from sr_templates.rendering.png import encode_png

_FILE_NAMES = {"SR": "report.dcm", "PR": "overlay.dcm", "OT": "summary.dcm"}
"""By modality."""


def run_phantom_demo(site: DemoSite, output_directory: Path) -> None:
    """Send the phantom, and write the objects that reach the PACS to `output_directory`."""
    console = Console(soft_wrap=True, highlight=False, markup=False)
    node, pacs = site.config.node, site.config.destinations[0]
    console.print(f"The node is on port {node.port}, and a stand-in PACS on port {pacs.port}.")
    locations = ", ".join(format_location(spot.site, spot.side) for spot in DEFAULT_LESIONS)
    console.print(f"Sending a phantom: an average of many scans, with noise and added lesions ({locations}).")
    site.send_scan(make_nm_dataset(make_phantom()))

    received = [site.receive_result()]
    analysis = _load_analysis(site)
    if analysis.status is not Status.ANALYSED:
        raise NodeError(f"the phantom was not analysed: {analysis.reason}")
    received += [site.receive_result() for _ in range(len(_FILE_NAMES) - 1)]
    console.print(render_findings(analysis))

    files = {_FILE_NAMES[read_instance(content, pixels=False).Modality]: content for content in received}
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for name, content in (files | {"summary.png": encode_png(files["summary.dcm"])}).items():
            (output_directory / name).write_bytes(content)
    except OSError as error:
        raise NodeError(
            f"cannot write to {output_directory}: {error.strerror}; name another directory with --out"
        ) from error
    console.print(f"\nThe PACS received a structured report, an overlay and a summary image: {', '.join(files)}")
    console.print(f"Picture: {output_directory.absolute() / 'summary.png'}")


def _load_analysis(site: DemoSite) -> Analysis:
    with closing(Database.open(site.config)) as database, database.read() as session:
        return Analysis.from_dict(session.scalars(select(ResultRow.analysis)).one())

"""Time instance page of the console on a node that holds 5,000 scans, and then 50,000.

python -m benchmarks.console

The demo's phantoms go through a real node. The other scans are copies of their rows: five years of three cameras,
three scans to a patient, nine in ten signed, with their results, deliveries and audit entries.
"""

import json
import random
import re
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

import httpx
import psutil
from sqlalchemy import func, insert, select

from node.demo.examples import USER, add_demo_user, make_example_datasets
from node.demo.site import DemoSite, run_demo_site
from node.storage.database import Database
from node.storage.database.accounts import AuditRow
from node.storage.database.base import utc_now
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import DeliveryRow, InstanceRow, ResultObjectRow, ResultRow, ScanRow
from pipeline.dicom.objects import read_instance

SCAN_COUNTS = 5_000, 50_000
REPEAT_COUNT = 7
BATCH_SIZE = 1000
CAMERAS = "GE Discovery 670", "Siemens Symbia Intevo", "Mediso AnyScan"
PAGES = {
    "Worklist": "/",
    "Worklist, all scans": "/?show=all",
    "Worklist, all scans, page 90": "/?show=all&page=90",
    "Worklist, search": "/?show=all&search=family1234",
    "Next scan": "/scans/{scan}/next",
    "Scan page, with two earlier scans": "/scans/{scan}",
    "Its images": "/scans/{scan}/pixels?inputs={inputs}",
    "Models and drift": "/models",
    "Operations": "/operations",
    "Audit log": "/audit",
    "Audit log, part of a patient's name": "/audit?patient=family1234",
    "/health": "/health",
    "/metrics": "/metrics",
    "Worklist as CSV, all scans": "/worklist.csv?show=all",
}


def main() -> None:
    with run_demo_site() as site, closing(Database.open(site.config)) as database:
        scan_id = send_examples(site)
        client = sign_in(site)
        node = psutil.Process(site.node.pid)
        columns = []
        for size in SCAN_COUNTS:
            grow_database(database, size, template_id=scan_id)
            columns.append(
                {name: time_request(node, request) for name, request in build_requests(client, scan_id).items()}
            )
    print(f"Median milliseconds of {REPEAT_COUNT}: wall time (and CPU time, in the node and its workers)\n")
    print("| Page |", " | ".join(f"{size:,} scans" for size in SCAN_COUNTS), "|\n|---|---|---|")
    for name in columns[0]:
        print(f"| {name} |", " | ".join(column[name] for column in columns), "|")


def send_examples(site: DemoSite) -> int:
    """Send the demo's phantoms, wait for their results, and return the last scan's number."""
    datasets = list(make_example_datasets())
    for dataset in datasets:
        site.send_scan(dataset)
    pending_uids = {dataset.StudyInstanceUID for dataset in datasets}
    while pending_uids:
        pending_uids.discard(read_instance(site.receive_result(), pixels=False).StudyInstanceUID)
    return len(datasets)


def sign_in(site: DemoSite) -> httpx.Client:
    client = httpx.Client(base_url=site.config.web.url, timeout=600, trust_env=False)
    fields = {"name": USER, "password": add_demo_user(site), "token": get_csrf_token(client)}
    client.post("/sign-in", data=fields)
    client.headers["X-Token"] = get_csrf_token(client)
    return client


def get_csrf_token(client: httpx.Client) -> str:
    return str(re.findall(r'name="token" content="(.+?)"', client.get("/sign-in").text)[0])


def build_requests(client: httpx.Client, scan_id: int) -> dict[str, Callable[[], httpx.Response]]:
    page = client.get(f"/scans/{scan_id}").text
    [(inputs, state)] = re.findall(r"""data-inputs="(\d+)" data-state='(.+?)'""", page)
    version = json.loads(state)["version"]

    def save_verdict() -> httpx.Response:
        nonlocal version
        mark = {"aspect": "anterior", "kind": "benign", "box": [10, 10, 20, random.randint(20, 99)]}
        response = client.post(f"/scans/{scan_id}/verdicts", json={"version": version, "marks": [mark]})
        version = response.json()["state"]["version"]
        return response

    pages = {name: partial(client.get, path.format(scan=scan_id, inputs=inputs)) for name, path in PAGES.items()}
    return {"Saving a verdict": save_verdict, **pages}


def time_request(node: psutil.Process, request: Callable[[], httpx.Response]) -> str:
    def get_cpu_seconds() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in (node, *node.children())))

    assert not request().is_error
    seconds, before = [], get_cpu_seconds()
    for _ in range(REPEAT_COUNT):
        start = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - start)
    return f"{1000 * statistics.median(seconds):.0f} ({1000 * (get_cpu_seconds() - before) / REPEAT_COUNT:.0f})"


def grow_database(database: Database, size: int, *, template_id: int) -> None:
    with database.read() as session:
        template = session.get_one(ScanRow, template_id)
        for first in range(session.scalars(select(func.max(ScanRow.id))).one() + 1, size + 1, BATCH_SIZE):
            scans = [make_scan_rows(number, template) for number in range(first, min(first + BATCH_SIZE, size + 1))]
            with database.write() as write_session:
                for table in scans[0]:
                    write_session.connection().execute(insert(table), [row for scan in scans for row in scan[table]])


def make_scan_rows(number: int, template: ScanRow) -> dict[type, list[dict[str, Any]]]:
    draw_random = random.Random(number).random
    at = utc_now() - timedelta(days=5 * 365 * (1 - number / SCAN_COUNTS[-1]))
    patient, analysed, result = number % (SCAN_COUNTS[-1] // 3), draw_random() > 0.02, template.results[0]
    suspicious, object_ids = draw_random() < 0.3 if analysed else None, range(3 * number, 3 * number + 3)
    scan = {
        "id": number,
        "state": "analysed" if analysed else "not_assessable",
        "received_at": at,
        "acquired_on": at.date(),
        "caller": "CAMERA",
        "camera": CAMERAS[number % len(CAMERAS)],
        "study_uid": f"2.25.{number}",
        "accession_number": f"A{number:08}",
        "patient_id": f"P{patient:06}",
        "patient_name": f"Family{patient}^Given",
        "score": draw_random() if analysed else None,
        "suspicious": suspicious,
        "review": "signed" if analysed and draw_random() < 0.9 else "none",
    }
    review = {
        "scan_id": number,
        "revision": 1,
        **dict.fromkeys(("changed_by", "signed_by"), USER),
        **dict.fromkeys(("changed_at", "signed_at"), at),
        **dict.fromkeys(("excluded", "superscan", "amended", "signed_superscan"), False),
        **dict.fromkeys(("marks", "signed_marks"), [{"padding": "x" * 200}] * 3),
        "signed_suspicious": suspicious,
        "rejected": int(draw_random() < 0.3),
        "added": int(draw_random() < 0.1),
    }
    entry = {"at": at, "user": USER, "address": "", "action": "viewed", "scan_id": number, "detail": ""}
    output = {"result_id": number, "type": "sr", "sop_class_uid": "", "file": result.objects[0].file}
    return {
        ScanRow: [scan],
        InstanceRow: [
            {"scan_id": number, "file": instance.file, "caller": "", "assigned": True, "header": instance.header}
            for instance in template.instances
        ],
        ResultRow: [
            {"id": number, "scan_id": number, "number": 1, "model_id": result.model_id, "analysis": result.analysis}
        ],
        ResultObjectRow: [
            {"id": object_id, "sop_instance_uid": f"2.25.{object_id}", **output} for object_id in object_ids
        ],
        DeliveryRow: [
            {"object_id": object_id, "destination": "pacs", "state": "sent", "sent_at": at} for object_id in object_ids
        ],
        ReviewRow: [review] if scan["review"] == "signed" else [],
        AuditRow: [entry | {"patient_id": scan["patient_id"]}] * 3,
    }


if __name__ == "__main__":
    main()

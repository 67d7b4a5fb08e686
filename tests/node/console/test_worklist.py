import csv
import html
import io
import re
from datetime import date, datetime

import pytest

from node.console.context import PAGE_SIZE
from node.storage.database.accounts import AuditRow, Role
from node.storage.database.scans import ScanRow, ScanState
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.console_client import ConsoleClient, create_user, serve_console
from tests.running_node import RunningNode


def insert_scans(node, *rows):
    """Insert scan rows without instances, which is all that the worklist reads, and return their IDs."""
    rows = [ScanRow(study_uid="1.2", **{"state": ScanState.ANALYSED, "suspicious": False} | row) for row in rows]
    with node.database.write() as session:
        session.add_all(rows)
    return [row.id for row in rows]


def list_scan_ids(client, **query):
    return [
        int(scan_id) for scan_id in re.findall(r'whole-row" href="/scans/(\d+)', client.get("/", params=query).text)
    ]


def read_csv(client, path, **query):
    return list(csv.DictReader(io.StringIO(client.get(path, params=query).content.decode("utf-8-sig"))))


def test_worklist_sorts_urgent_scans_first_except_in_first_look(node):
    suspicious, refused, plain, skipped = insert_scans(
        node,
        {"patient_id": "ORDER", "suspicious": True, "score": 0.87},
        {"patient_id": "ORDER", "state": ScanState.NOT_ASSESSABLE, "suspicious": None},
        {"patient_id": "ORDER"},
        {"patient_id": "ORDER", "state": ScanState.SKIPPED, "suspicious": None},
    )
    create_user(node, "blind")
    with ConsoleClient(node) as reader:
        reader.sign_in("blind")
        assert list_scan_ids(reader, search="ORDER") == [refused, suspicious, plain]
        assert list_scan_ids(reader, search="ORDER", show="all") == [refused, suspicious, skipped, plain]
        assert list_scan_ids(reader, search="ORDER", result="suspicious") == [suspicious]
        assert list_scan_ids(reader, search="ORDER", result="unmarked") == [plain]
        assert reader.get(f"/scans/{refused}/next").headers["location"] == f"/scans/{suspicious}"

        reader.submit_form("/first-look", on="True")
        assert list_scan_ids(reader, search="ORDER") == [refused, plain, suspicious]
        rows = reader.get_text("/", search="ORDER").partition("Received")[2]
        assert not re.search(r"uspicious|0\.87", rows)


def test_search_ignores_case_and_treats_wildcards_as_text(node, ada):
    one, other = insert_scans(
        node,
        {"patient_name": "MÜLLER^JÖRG", "accession_number": "50%_A", "acquired_on": date(2020, 5, 1)},
        {"patient_name": "Müller^Eva", "accession_number": "50XXA", "acquired_on": date(2020, 6, 1)},
    )
    assert list_scan_ids(ada, search="müller") == [other, one]
    assert list_scan_ids(ada, search="Müller, jörg") == list_scan_ids(ada, search="50%_") == [one]
    assert list_scan_ids(ada, search="müller", since="2020-06-01", until="") == [other]
    assert list_scan_ids(ada, search="müller", until="2020-05-01") == [one]


def test_worklist_is_paginated(node, ada):
    ids = insert_scans(node, *[{"patient_id": "PAGED"}] * (PAGE_SIZE + 3))
    assert list_scan_ids(ada, search="PAGED") + list_scan_ids(ada, search="PAGED", page=2) == ids[::-1]


def test_pages_and_exports_escape_sender_text(root, send_scan):
    name, formula = "<b>O'Hara</b>^\"Zoë", "=1+1;=2"
    scan = send_scan(PatientName=name, PatientID=formula, AccessionNumber="<b>", StationName="@<b>")
    for path in (
        "/?search=Hara",
        "/?search=%22><b>",
        f"/scans/{scan.id}",
        f"/scans/{scan.id}/retract",
        "/models",
        "/audit",
    ):
        assert "<b>" not in root.get(path).text
    assert "<b>O'Hara</b>, \"Zoë" in root.get_text(f"/scans/{scan.id}")

    for path, query in (("/worklist.csv", {"search": "Hara"}), ("/audit.csv", {"patient": formula})):
        rows = read_csv(root, path, **query)
        assert {row["patient_id"] for row in rows} == {f"'{formula}"}


def test_search_ignores_accents_on_each_database(tmp_path, database_settings):
    searches = {
        "Núñez^José": "nunez jose",
        "NUNEZ^MARIA": "Núñez^María",
        "Nun\u0303ez^Ana": "nuñez ana",
        "Strauß^Søren": "STRAUSS soren",
        "Łukasz^Nguyễn": "lukasz nguyen",
        "СЕМЁНОВ": "семенов",
        "山田^太郎": "山田",
        "a[b]\\c^(d-e).*": "[b]\\c (d-e).*",
    }
    node = RunningNode(tmp_path, node=database_settings)
    create_user(node, "root", Role.ADMINISTRATOR)
    scan_ids = insert_scans(node, *({"patient_name": name} for name in searches))
    with serve_console(node), ConsoleClient(node) as client:
        client.sign_in("root")
        for scan_id, search in zip(scan_ids, searches.values(), strict=True):
            assert list_scan_ids(client, search=search) == [scan_id]
            assert [row["id"] for row in read_csv(client, "/worklist.csv", search=search)] == [str(scan_id)]
            assert not list_scan_ids(client, search=f"{search}x")
        assert "signed in" in client.get_text("/audit", user="RÖO").partition("Detail")[2]
        location = client.get(f"/scans/{scan_ids[1]}/next?show=all&priority=1&listed_at=1").headers["location"]
        assert location.startswith(f"/scans/{scan_ids[0]}?show=all")


def test_search_finds_scan_number(node, ada):
    [scan_id] = insert_scans(node, {"patient_id": "NUMBERED"})
    assert list_scan_ids(ada, search=f"#{scan_id}") == list_scan_ids(ada, search=f"numbered {scan_id}") == [scan_id]
    assert not list_scan_ids(ada, search="9" * 30)


@pytest.mark.parametrize("show", ["open", "all"])
def test_next_scan_follows_filtered_list_once_and_skips_deferred_scans(node, ada, send_scan, show):
    patient_id = f"NEXT-{show}"
    [oldest] = insert_scans(node, {"patient_id": patient_id})
    signed = send_scan(PatientID=patient_id)
    deferred, _ = insert_scans(node, {"patient_id": patient_id, "suspicious": True}, {"patient_id": "UNLISTED"})
    page = ada.get("/", params={"search": patient_id, "show": show}).text
    url, visited = html.unescape(re.search(r'whole-row" href="(.+?)"', page)[1]), []
    while match := re.match(r"/scans/(\d+)(.*)", url):
        visited.append(int(match[1]))
        if visited[-1] == signed.id:
            assert f"/scans/{signed.id}/next{match[2]}" in html.unescape(ada.get(url).text)
            ada.post_review(signed, "signature", ada.open_scan(signed))
        url = ada.get(f"/scans/{match[1]}/next{match[2]}").headers["location"]
    assert visited == [deferred, signed.id, oldest]
    assert f"search={patient_id}" in url


def test_export_equals_worklist_and_first_look_hides_unsigned_results_in_both(node, send_scan):
    normal = send_scan(PatientID="EXPORTED", PatientName="Signed^Normal")
    unsigned = send_scan(make_nm_dataset(make_phantom(), PatientID="EXPORTED", PatientName="Not^Signed"))
    create_user(node, "exporter")
    columns = "patient_name", "result", "suspicious", "model_suspicious", "lesion_count"
    query = {"search": "EXPORTED", "show": "all"}
    with ConsoleClient(node) as client:
        client.sign_in("exporter")
        state = client.open_scan(normal)
        client.post_review(normal, "signature", state, [mark | {"kind": "benign"} for mark in state["marks"]])
        rows = read_csv(client, "/worklist.csv", **query)
        burden = unsigned.results[-1].analysis["burden"]
        assert [int(row["id"]) for row in rows] == list_scan_ids(client, **query) == [unsigned.id, normal.id]
        assert [[row[name] for name in columns] for row in rows] == [
            ["Not, Signed", "Suspicious", "True", "True", str(sum(burden["lesions_by_site"].values()))],
            ["Signed, Normal", "Nothing suspicious marked", "False", "True", "0"],
        ]
        assert [float(row["involvement_percent"]) for row in rows] == [burden["involvement_percent"], 0]

        client.submit_form("/first-look", on="True")
        hidden, visible = read_csv(client, "/worklist.csv", **query)
        assert visible == rows[1]
        assert {hidden[name] for name in (*columns[2:], "score", "involvement_percent")} == {""}
        assert hidden["result"] == "Hidden until you look"
        assert not list_scan_ids(client, result="suspicious", **query)
        assert list_scan_ids(client, result="unmarked", **query) == [normal.id]


def test_audit_log_filters_by_name_action_scan_and_date(node, root):
    create_user(node, "jkowalska", full_name="Żuk^Joanna")
    [scan_id] = insert_scans(node, {"patient_name": "Auditée^Anne", "patient_id": "AUDITED"})
    common = {"user": "jkowalska", "address": "", "patient_id": "", "detail": ""}
    with node.database.write() as session:
        session.add(AuditRow(at=datetime(2021, 3, 4, 23, 59).astimezone(), action="signed in", **common))
        session.add(AuditRow(at=datetime(2021, 3, 5).astimezone(), action="signed", scan_id=scan_id, **common))

    def list_actions(**query):
        return [row["action"] for row in read_csv(root, "/audit.csv", **query)]

    assert list_actions(user="KOWAL") == list_actions(user="zuk", scan="", since="") == ["signed", "signed in"]
    assert list_actions(user="kowal", action="signed") == list_actions(scan=scan_id) == ["signed"]
    assert list_actions(patient="auditee") == list_actions(since="2021-03-05", until="2021-03-05") == ["signed"]
    assert list_actions(since="0001-01-01", until="2021-03-04") == ["signed in"]

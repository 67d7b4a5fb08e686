import shutil
from datetime import date

from node.console import drift
from node.console.charts import BOTTOM, LEFT, RIGHT, TOP
from node.models.registry import ModelRegistry
from pipeline.inference.bundle import CARD_FILE_NAME, SHIPPED_BUNDLE, Bundle, Thresholds
from tests.console_client import ConsoleClient, create_user, serve_console
from tests.running_node import RunningNode


def test_models_page_promotes_and_rolls_back_once(node, root, tmp_path):
    registry = ModelRegistry(node.config.node.data_dir)
    shipped, directory = registry.get_active_id(), shutil.copytree(SHIPPED_BUNDLE, tmp_path / "bundle")
    Bundle.write_card(directory, thresholds=Thresholds(benign=0.987), measured_worse=True)
    (tmp_path / "report.html").write_text("<h1>How it measured</h1>")
    new = registry.add(directory, report=tmp_path / "report.html").id

    assert "Measured worse Open the report" in root.get_text("/models")
    report = root.get(f"/models/{new}/report")
    assert report.text == "<h1>How it measured</h1>"
    assert report.headers["content-security-policy"].startswith("sandbox;")
    assert "measured worse" in root.submit_form(f"/models/{new}/promote").text
    assert registry.get_active_id() == shipped
    root.submit_form(f"/models/{new}/promote", force="on")
    assert registry.get_active_id() == new

    registry.promote(shipped)
    assert f"although that measured worse Roll back to {new}" in root.get_text("/models")
    assert "measured worse" in root.submit_form(f"/models/{shipped}/rollback").text
    assert registry.get_active_id() == shipped
    root.submit_form(f"/models/{shipped}/rollback", force="on")
    assert [root.submit_form(f"/models/{new}/rollback").status_code for _ in range(2)] == [303, 400]
    assert "Roll back" not in root.get_text("/models")
    assert registry.get_active_id() == shipped


def test_drift_charts_plot_fractions_of_latest_months():
    monthly_counts = {
        (date(2001, 1, 1), "A"): drift.DriftCounts(scans=1, analysed=1),
        (date(2024, 1, 1), "A"): drift.DriftCounts(scans=12, analysed=10, flagged=0),
        (date(2024, 3, 1), "A"): drift.DriftCounts(scans=10, analysed=10, flagged=4),
    }
    flagged, _, rejected, _ = drift.build_charts(monthly_counts).values()
    assert [point[:2] for point in flagged.lines["A"]] == [(LEFT, BOTTOM), (RIGHT, TOP)]
    assert [text for _, text in flagged.y_ticks] == ["0%", "20%", "40%"]
    assert rejected.lines == {"A": []}


def test_drift_charts_share_time_axis_and_show_every_camera():
    monthly_counts = {(date(2024, 1, 1), f"camera {n}"): drift.DriftCounts(scans=1, analysed=1) for n in range(9)}
    monthly_counts[date(2024, 9, 1), "camera 0"] = drift.DriftCounts(scans=1, analysed=1, signed=1)
    flagged, _, rejected, _ = drift.build_charts(monthly_counts).values()
    assert flagged.x_ticks == rejected.x_ticks
    assert flagged.lines["camera 0"][-1].x == rejected.lines["camera 0"][0].x
    assert len({points[0].x for points in flagged.lines.values()}) == 9


def test_older_shipped_model_is_reported_by_status_and_console(tmp_path):
    directory = shutil.copytree(SHIPPED_BUNDLE, tmp_path / "older")
    card = Bundle.write_card(directory, thresholds=Thresholds(benign=0.986)).card
    older = card.model_copy(update={"created": card.created.replace(year=2020)})
    (directory / CARD_FILE_NAME).write_text(older.model_dump_json())
    node = RunningNode(tmp_path)
    create_user(node, "ada")
    ModelRegistry(node.config.node.data_dir, shipped=directory)
    command = f"node models promote {Bundle.open().card.id}"
    assert command in node.run_command("status").stdout
    with serve_console(node), ConsoleClient(node) as client:
        client.sign_in("ada")
        assert f"{older.id} was shipped with an older release" in client.get_text("/")
        assert command in client.get_text("/models")
        ModelRegistry(node.config.node.data_dir).promote(Bundle.open().card.id)
        assert "older release" not in client.get_text("/")

import json
import shutil
import zipfile

import pytest
from typer.testing import CliRunner

from node.cli import app
from node.models import bundle_file
from node.models.bundle_file import export_bundle, import_bundle
from node.models.registry import ModelRegistry, RegistryError
from pipeline.inference.bundle import CARD_FILE_NAME, SHIPPED_BUNDLE, Bundle, Thresholds

SHIPPED_ID = Bundle.open().card.id


def make_bundle(directory, threshold, **changes):
    """Copy the shipped networks to a bundle with another ID."""
    shutil.copytree(SHIPPED_BUNDLE, directory)
    return Bundle.write_card(directory, thresholds=Thresholds(metastasis=threshold), **changes)


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def get_active_flags(registry):
    return {entry.id: entry.active for entry in registry.list_entries()}


@pytest.fixture
def registry(tmp_path):
    return ModelRegistry(tmp_path / "data")


def test_registry_activates_shipped_model_only_in_new_data_directory(registry, tmp_path):
    assert get_active_flags(registry) == {SHIPPED_ID: True}
    newer = make_bundle(tmp_path / "release", 0.51)
    assert get_active_flags(ModelRegistry(tmp_path / "data", shipped=newer.directory)) == {
        SHIPPED_ID: True,
        newer.card.id: False,
    }


def test_promote_changes_active_model_and_rollback_undoes_it(registry, tmp_path):
    running = ModelRegistry(tmp_path / "data")
    (report := tmp_path / "report.html").write_text("<p>better</p>")
    first = registry.add(make_bundle(tmp_path / "first", 0.51).directory, report=report)
    second = registry.add(make_bundle(tmp_path / "second", 0.52).directory)
    assert (running.get_active_id(), first.report.read_text(), second.report) == (SHIPPED_ID, "<p>better</p>", None)
    for name in (first.id, second.id[:8], second.id):
        registry.promote(name)
    assert running.get_active_directory() == second.directory
    assert [registry.rollback().id, registry.rollback().id] == [first.id, SHIPPED_ID]
    with pytest.raises(RegistryError, match="no model was active before"):
        registry.rollback()


def test_promote_force_overrides_worse_measurement_but_not_paper_recipe(registry, tmp_path):
    worse = registry.add(make_bundle(tmp_path / "worse", 0.51, measured_worse=True, parent=SHIPPED_ID).directory)
    paper = registry.add(make_bundle(tmp_path / "paper", 0.51, recipe="paper").directory)
    with pytest.raises(RegistryError, match=f"measured worse than {SHIPPED_ID}"):
        registry.promote(worse.id)
    with pytest.raises(RegistryError, match="only the chest"):
        registry.promote(paper.id, force=True)
    assert registry.get_active_id() == SHIPPED_ID
    assert registry.promote(worse.id, force=True).active


def test_rollback_command_needs_force_for_model_that_measured_worse(registry, tmp_path):
    worse = registry.add(make_bundle(tmp_path / "worse", 0.51, measured_worse=True).directory)
    registry.promote(worse.id, force=True)
    registry.promote(SHIPPED_ID)
    (config := tmp_path / "config.toml").write_text('[node]\ndata_dir = "data"\n')
    arguments = ["models", "rollback", "--config", config]
    with pytest.raises(RegistryError, match=f"{worse.id} measured worse.*force the rollback"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert registry.get_active_id() == SHIPPED_ID
    CliRunner().invoke(app, [*arguments, "--force"], catch_exceptions=False)
    assert registry.get_active_id() == worse.id


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("detector.onnx", lambda content: content[:-1]),
        (CARD_FILE_NAME, lambda content: content[:100]),
        (CARD_FILE_NAME, lambda content: content.replace(b"0.5123", b"0.9")),
    ],
)
def test_damaged_bundle_is_rejected_until_added_again(registry, tmp_path, name, damage):
    source = make_bundle(tmp_path / "source", 0.5123).directory
    entry = registry.add(source)
    (entry.directory / name).write_bytes(damage((entry.directory / name).read_bytes()))
    with pytest.raises(RegistryError, match="damaged"):
        registry.promote(entry.id, force=True)
    with pytest.raises(RegistryError, match="damaged"):
        export_bundle(entry, tmp_path / "model.zip")
    assert get_active_flags(registry) == {SHIPPED_ID: True, entry.id: False}
    assert registry.promote(registry.add(source).id).active


@pytest.mark.parametrize("name", ["", "..", "*", "../models", "nothing"])
def test_promote_rejects_unknown_id(registry, name):
    with pytest.raises(RegistryError, match="there is no model"):
        registry.promote(name)


def test_export_and_import_commands_transfer_model_without_report(registry, tmp_path):
    def run_models_command(site, *arguments):
        (config := tmp_path / f"{site}.toml").write_text(f'[node]\ndata_dir = "{site}"\n')
        return (
            CliRunner().invoke(app, ["models", *map(str, arguments), "--config", config], catch_exceptions=False).output
        )

    (report := tmp_path / "report.html").write_text("pictures of patients")
    entry, file = registry.add(make_bundle(tmp_path / "new", 0.51).directory, report=report), tmp_path / "model.zip"
    run_models_command("data", "export", entry.id, file)
    with pytest.raises(RegistryError, match="File exists"):
        run_models_command("data", "export", SHIPPED_ID, file)
    run_models_command("other", "import", file)
    assert [
        (item["id"], item["active"], item["report"])
        for item in json.loads(run_models_command("other", "list", "--json"))
    ] == [
        (SHIPPED_ID, True, None),
        (entry.id, False, None),
    ]
    run_models_command("other", "promote", entry.id)
    assert json.loads(run_models_command("other", "show"))["thresholds"]["metastasis"] == 0.51
    run_models_command("other", "rollback")
    assert run_models_command("other", "list").splitlines()[1].endswith("active, shipped")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../detector.onnx": b""}, "no part of a model bundle"),
        ({"/detector.onnx": b""}, "no part of a model bundle"),
        ({"detector.pt": b""}, "no part of a model bundle"),
        ({"detector.onnx": bytes(600_000), "skeleton.onnx": bytes(600_000)}, "larger than 1 MB"),
        ({"a" * length + ".onnx": b"" for length in range(1, 40)}, "more than 32 files"),
        ({CARD_FILE_NAME: b"[" * 5000}, "damaged"),
        ({CARD_FILE_NAME: (SHIPPED_BUNDLE / CARD_FILE_NAME).read_bytes()}, "not a whole model bundle"),
    ],
)
def test_import_rejects_invalid_archive_and_leaves_no_files(registry, tmp_path, monkeypatch, members, message):
    monkeypatch.setattr(bundle_file, "MAX_BYTES", 1_000_000)
    file = write_zip(tmp_path / "model.zip", members)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(RegistryError, match=message):
        import_bundle(registry, file)
    assert set(tmp_path.rglob("*")) == before


def test_import_rejects_archive_over_extracted_size_limit(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_file, "MAX_BYTES", 1_000_000)
    with zipfile.ZipFile(tmp_path / "model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("detector.onnx", bytes(2_000_000))
    with pytest.raises(RegistryError, match="unpacks to more than"):
        import_bundle(registry, tmp_path / "model.zip")


def test_import_reports_any_archive_corruption(registry, tmp_path):
    intact = write_zip(tmp_path / "model.zip", {CARD_FILE_NAME: b"{}", "detector.onnx": b"abc"}).read_bytes()
    for index, byte in list(enumerate(intact))[::3]:
        for content in (intact[:index], intact[:index] + bytes([byte ^ 0xFF]) + intact[index + 1 :]):
            (tmp_path / "model.zip").write_bytes(content)
            with pytest.raises(RegistryError):
                import_bundle(registry, tmp_path / "model.zip")


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(b"no network"), lambda file: file.unlink()])
def test_import_rejects_bundle_whose_detector_does_not_run(registry, tmp_path, damage):
    directory = make_bundle(tmp_path / "bundle", 0.51).directory
    damage(directory / "detector.onnx")
    Bundle.write_card(directory)
    with pytest.raises(RegistryError, match="do not run"):
        import_bundle(registry, directory)
    assert get_active_flags(registry) == {SHIPPED_ID: True}


def test_upgrade_notice_appears_only_for_shipped_model_of_older_release(registry, tmp_path):
    newer = make_bundle(tmp_path / "release", 0.51)
    card = newer.card.model_copy(update={"created": newer.card.created.replace(year=2999)})
    (newer.directory / CARD_FILE_NAME).write_text(card.model_dump_json())
    assert registry.get_upgrade_notice() is None
    upgraded = ModelRegistry(tmp_path / "data", shipped=newer.directory)
    assert f"`node models promote {card.id}`" in upgraded.get_upgrade_notice()
    assert upgraded.get_active_id() == SHIPPED_ID
    upgraded.promote(upgraded.add(make_bundle(tmp_path / "trained", 0.52).directory).id)
    assert upgraded.get_upgrade_notice() is None
    upgraded.promote(card.id)
    assert upgraded.get_upgrade_notice() is registry.get_upgrade_notice() is None

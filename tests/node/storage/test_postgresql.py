from node.config import Retention
from node.storage.retention import apply_retention
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import make_phantom
from tests.running_node import RunningNode
from tests.servers import StoreScp


def test_service_on_postgresql_survives_a_server_restart(postgresql, tmp_path):
    prior = make_nm_dataset(make_phantom(), PatientID="1", StudyDate="20250101", PatientName="山田^太郎")
    views = make_view_datasets(make_phantom(), PatientID="1", PatientName="山田^太郎")
    with StoreScp(tmp_path / "pacs") as pacs:
        destinations = [{"name": "pacs", **pacs.peer, "objects": ["sr", "rejection"]}]
        with RunningNode(
            tmp_path / "node", node={"database_url": postgresql.create_database()}, destinations=destinations
        ) as node:
            node.send(prior, prior)
            node.wait_until_delivered()
            postgresql.stop()
            refusal = node.run_storescu(*views).stderr
            postgresql.start()
            assert "Refused: OutOfResources" in refusal
            node.send(*views)
            earlier, later = node.wait_until_delivered()
            assert later.results[0].prior_scan_id == earlier.id

            node.run_command("retract", later.id, check=True)
            assert [dataset.Modality for dataset in pacs.wait_for_instances(3)] == ["SR", "SR", "KO"]
            node.wait_until_delivered()
            assert "pacs: 3 sent, 0 pending" in node.run_command("status").stdout
            apply_retention(Retention(days=1e-9), node.database)
            assert [scan.state for scan in node.get_scans()] == ["retracted"]
    assert not (node.config.node.data_dir / "node.db").exists()

"""The result settings that a configuration and its data directory give."""

from pydicom.uid import UID

from node.config import Config
from node.processing.settings import load_result_settings
from sr_templates.result import ResultSettings


def test_load_result_settings_gives_each_data_directory_a_lasting_device_uid(tmp_path):
    configs = [Config.model_validate({"node": {"data_dir": tmp_path / name}}) for name in "ab"]
    for config in configs:
        config.node.data_dir.mkdir()
    first, second, first_again = (load_result_settings(config).device_uid for config in (*configs, configs[0]))
    assert first == first_again != second
    assert UID(first).is_valid


def test_load_result_settings_follows_the_configuration(tmp_path):
    destination = {"name": "pacs", "ae_title": "PACS", "host": "127.0.0.1", "port": 4242, "objects": ["seg"]}
    results = {"benign_marks": True, "prostate_criteria": False}
    node = {"data_dir": tmp_path / "absent"}
    assert load_result_settings(Config.model_validate({"node": node})) == ResultSettings()
    config = Config.model_validate({"node": node, "results": results, "destinations": [destination]})
    assert load_result_settings(config) == ResultSettings(**results, segmentation=True)

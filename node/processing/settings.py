"""The settings that a worker needs to build a result, taken from the configuration and the data directory."""

from node.config import Config
from node.storage.device import load_device_uid
from sr_templates.result import ObjectType, ResultSettings, derive_host_device_uid


def load_result_settings(config: Config) -> ResultSettings:
    """Return the settings of the node that `config` describes. Its data directory is not created if it is absent."""
    data_directory = config.node.data_dir
    return ResultSettings(
        device_uid=load_device_uid(data_directory) if data_directory.is_dir() else derive_host_device_uid(),
        benign_marks=config.results.benign_marks,
        prostate_criteria=config.results.prostate_criteria,
        segmentation=any(ObjectType.SEG in destination.objects for destination in config.destinations),
    )

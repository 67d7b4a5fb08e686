import subprocess
from ipaddress import ip_network
from pathlib import Path

import pytest

from node.config import Config, Destination
from node.errors import NodeError
from tests.running_node import NODE_COMMAND

ROOT = Path(__file__).parents[2]
PACS = '[[destinations]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nport = 4242\n'


def load_config(directory, text):
    (directory / "config.toml").write_text(text, encoding="utf-8")
    return Config.load(directory / "config.toml")


def test_example_config_is_valid():
    config = Config.load(ROOT / "config.toml")
    assert [caller.ae_title for caller in config.node.allowed_callers] == ["XELERIS", "PACS"]


def test_defaults_listen_on_loopback_admit_nobody_and_send_nothing(tmp_path):
    config = load_config(tmp_path, "")
    assert config.node.host == config.web.host == "127.0.0.1"
    assert config.node.allowed_callers == config.destinations == ()


@pytest.mark.parametrize(("text", "name"), [("", "data"), ('\ufeff[node]\ndata_dir = "a/b"', "a/b")])
def test_data_dir_is_relative_to_the_config_file(tmp_path, text, name):
    assert load_config(tmp_path, text).node.data_dir == tmp_path / name


def test_allowed_caller_may_have_an_address(tmp_path):
    node = load_config(tmp_path, '[node]\nallowed_callers = ["A", {ae_title = "B", address = "10.1.0.0/16"}]').node
    assert [caller.address for caller in node.allowed_callers] == [None, ip_network("10.1.0.0/16")]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("[node]\nport = 70000", "node.port"),
        ("[node]\nport = true", "node.port"),
        ("[node]\nprot = 104", "node.prot"),
        ("[nod]\nport = 104", "nod"),
        ('[node]\nae_title = "SEVENTEEN_LETTERS"', "node.ae_title"),
        ('[node]\nallowed_callers = "XELERIS"', "node.allowed_callers"),
        ('[node]\nallowed_callers = [{ae_title = "A", address = "camera"}]', "node.allowed_callers[0].address"),
        ("[node]\npair_wait_seconds = -1", "node.pair_wait_seconds"),
        ("[node]\npair_wait_seconds = nan", "node.pair_wait_seconds"),
        ('[node]\nskip_descriptions = [" "]', "node.skip_descriptions[0]"),
        ('[node]\ndata_dir = "~nobody-of-this-name/data"', "node.data_dir"),
        ('[node.tls]\ncertificate = "absent.pem"\nkey = "absent.key"', "node.tls.certificate"),
        ("[model]\nthreshold = 1.5", "model.threshold"),
        (PACS.replace("host", "hots"), "destinations[0].hots"),
        (PACS.replace("port = 4242", ""), "destinations[0].port"),
        (PACS + 'objects = ["pdf"]', "destinations[0].objects[0]"),
        (PACS + PACS, "destinations"),
        ("[node]\nhost = localhost\nport = 104", "host"),
    ],
)
def test_load_error_is_one_line_that_names_the_key(tmp_path, text, key):
    with pytest.raises(NodeError) as raised:
        load_config(tmp_path, text)
    assert f" {key}: " in str(raised.value)
    assert "\n" not in str(raised.value)


def test_command_prints_a_config_error_without_traceback(tmp_path):
    (tmp_path / "config.toml").write_text("[node]\nprot = 104")
    process = subprocess.run([*NODE_COMMAND, "serve"], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "error: config.toml: node.prot: there is no such key\n")


def test_manual_documents_every_key():
    manual = (ROOT / "docs/administrator.md").read_text()
    defaults = Config.model_validate({}).model_dump(include={"node", "web", "model", "retention"})
    keys = [f"{section}.{key}" for section, table in defaults.items() for key in table] + [*Destination.model_fields]
    assert [key for key in keys if f"`{key}" not in manual] == []

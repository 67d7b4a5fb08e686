import os
import subprocess

import psutil

from tests.running_node import NODE_COMMAND
from tests.servers import TIMEOUT_SECONDS, wait_until


def test_demo_console_stops_its_node_and_deletes_its_data_on_sigterm(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "BROWSER": "true"}
    with subprocess.Popen([*NODE_COMMAND, "demo", "--console"], env=environment, stdout=subprocess.DEVNULL) as demo:
        wait_until(lambda: any("is listening" in log.read_text() for log in tmp_path.glob("*/log.txt")))
        (node,) = psutil.Process(demo.pid).children()
        demo.terminate()
        demo.wait(TIMEOUT_SECONDS)
    assert not node.is_running()
    assert not list(tmp_path.glob("bonescan-demo-*"))

"""`node demo --console`: a worklist of phantoms, and a user account to read it."""

import secrets
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import date, timedelta

import typer
from pydicom import Dataset

from node.accounts.audit import Actor
from node.accounts.users import add_user
from node.demo.site import DemoSite
from node.errors import NodeError
from node.storage.database import Database
from node.storage.database.accounts import Role
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import (
    DEFAULT_LESIONS,
    LEFT_FEMUR,
    LEFT_RIB,
    LUMBAR_SPINE,
    RIGHT_TIBIA,
    PhantomLesion,
    make_phantom,
)

USER = "demo"


def open_console(site: DemoSite) -> None:
    """Send the examples, print the console's credentials, and wait until interrupted."""
    typer.echo("Sending phantoms: averages of many scans, with noise and added lesions.")
    for dataset in make_example_datasets():
        site.send_scan(dataset)
    site.receive_result()
    url, password = site.config.web.url, add_demo_user(site)
    typer.echo(
        f"\nConsole:  {url}\nName:     {USER}\nPassword: {password}\n\nCtrl-C ends the demo and deletes its data."
    )
    # With no desktop, Python would start a text browser in this terminal.
    with suppress(webbrowser.Error):
        if type(webbrowser.get()) is not webbrowser.GenericBrowser:
            webbrowser.open(url)
    with suppress(KeyboardInterrupt):
        site.node.wait()
        raise NodeError("the node has stopped")


def add_demo_user(site: DemoSite) -> str:
    """Create the demo user, and return its random password."""
    password = secrets.token_hex(6)
    with closing(Database.open(site.config)) as database, database.write() as session:
        add_user(
            session, USER, password, role=Role.ADMINISTRATOR, full_name="Demo Reader", by=Actor.from_command_line()
        )
    return password


def make_example_datasets() -> Iterator[Dataset]:
    """Yield the example scans oldest first, so that each finds its prior."""
    yield _make_example(1, "Follow-up", days_ago=364, lesions=[LUMBAR_SPINE])
    yield _make_example(1, "Follow-up", days_ago=182, lesions=[LUMBAR_SPINE, LEFT_RIB])
    yield _make_example(2, "Unremarkable", days_ago=35, lesions=[])
    yield _make_example(3, "Limbs", days_ago=2, lesions=[LEFT_FEMUR, RIGHT_TIBIA])
    yield _make_example(4, "Too few counts", days_ago=1, lesions=DEFAULT_LESIONS, counts=4e4)
    yield _make_example(1, "Follow-up", days_ago=0, lesions=DEFAULT_LESIONS)


def _make_example(
    patient: int, name: str, *, days_ago: int, lesions: Sequence[PhantomLesion], counts: float = 1.5e6
) -> Dataset:
    day = f"{date.today() - timedelta(days_ago):%Y%m%d}"
    return make_nm_dataset(
        make_phantom(lesions=lesions, seed=days_ago, counts=counts),
        PatientName=f"Phantom^{name}",
        PatientID=f"DEMO-{patient:03}",
        AccessionNumber=f"NM{day[2:]}{patient}",
        StudyDate=day,
        AcquisitionDate=day,
    )

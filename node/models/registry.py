"""The model bundles of a data directory, and which of them is active.

    models/<id>/          a bundle, with its training report if it has one
    models/promoted.txt   the IDs in order of promotion; the last is the active model
    models/shipped.txt    the IDs of the bundles that installed releases have shipped

Each changes only by an atomic rename, so a running node reads them without a lock.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from node.errors import NodeError
from pipeline.inference.bundle import CARD_FILE_NAME, SHIPPED_BUNDLE, Bundle, BundleError, Card

REPORT = "report.html"
_FIRST_SHIPPED_ID = "cbcd98e659d7"
"""The model of the first release, which wrote no `shipped.txt`."""


class RegistryError(NodeError):
    """The request was refused, and the registry is unchanged."""


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    id: str
    directory: Path
    active: bool
    shipped: bool
    """Whether it is the bundle of the installed release."""
    card: Card | None
    """None if the card is unreadable."""
    report: Path | None


class ModelRegistry:
    def __init__(self, data_dir: Path, *, shipped: Path = SHIPPED_BUNDLE) -> None:
        """Open the registry, and add the bundle `shipped`. That becomes active only in a new data directory."""
        self.directory = data_dir / "models"
        self._history_path = self.directory / "promoted.txt"
        self._shipped_ids_path = self.directory / "shipped.txt"
        self._shipped_card = Card.model_validate_json((shipped / CARD_FILE_NAME).read_bytes())
        shipped_id = self._shipped_card.id
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        if not (self.directory / shipped_id).exists():
            with self._lock():
                _write_ids(self._shipped_ids_path, [*self._read_shipped_ids(), shipped_id])
            self.add(shipped)
        if not self._history_path.exists():
            with self._lock():
                if not self._history_path.exists():
                    _write_ids(self._history_path, [shipped_id])

    def get_active_id(self) -> str:
        """Return the active model's ID. It reads one small file, so call it for every scan."""
        return self._read_history()[-1]

    def get_active_directory(self) -> Path:
        """Return the active bundle's directory, whose name is its ID."""
        return self.directory / self.get_active_id()

    def get_rollback_target(self) -> ModelEntry | None:
        """Return the model that `rollback` would activate, or None if there is no promotion to undo."""
        history = self._read_history()
        return self._load_entry(history[-2], active_id=history[-1]) if len(history) > 1 else None

    def get_upgrade_notice(self) -> str | None:
        """Return a notice if the active model was shipped with an earlier release than the installed one."""
        try:
            active_id, shipped = self.get_active_id(), self._shipped_card
        except (RegistryError, OSError):
            # `/health` reports an unreadable history, which must not fail every page and `node status`.
            return None
        card = self._load_entry(active_id, active_id=active_id).card
        if active_id == shipped.id or active_id not in self._read_shipped_ids():
            return None
        if card and card.created > shipped.created:
            return None
        return (
            f"The active model {active_id} was shipped with an older release. This release ships a newer model, "
            f"{shipped.id}; to activate it, run `node models promote {shipped.id}`."
        )

    def list_entries(self) -> list[ModelEntry]:
        """Return all models, oldest first."""
        active_id = self.get_active_id()
        entries = [
            self._load_entry(path.name, active_id=active_id) for path in sorted(self.directory.glob("[0-9a-f]*"))
        ]
        return sorted(entries, key=lambda entry: entry.card.created.timestamp() if entry.card else 0)

    def find(self, id_prefix: str) -> ModelEntry:
        """Return the one model whose ID starts with `id_prefix`."""
        matches = [entry for entry in self.list_entries() if id_prefix and entry.id.startswith(id_prefix)]
        if not matches:
            raise RegistryError(f"there is no model {id_prefix!r}; `node models list` shows them all")
        if len(matches) > 1:
            raise RegistryError(f"{id_prefix!r} matches several models: {', '.join(entry.id for entry in matches)}")
        return matches[0]

    def add(self, source: Path, *, report: Path | None = None) -> ModelEntry:
        """Copy the bundle in `source` into the registry without activating it. It replaces a damaged copy."""
        card = Bundle.open(source).card
        target = self.directory / card.id
        with self._lock():
            if not is_intact(target):
                self._install_files([source / name for name in (CARD_FILE_NAME, *card.sha256)], target)
            if report:
                _write_atomically(target / REPORT, report.read_bytes())
        return self._load_entry(card.id, active_id=self.get_active_id() if self._history_path.exists() else None)

    def promote(self, id_prefix: str, *, force: bool = False) -> ModelEntry:
        """Activate a model. `force` overrides only the refusal of a model that measured worse than its parent."""
        with self._lock():
            entry = self.find(id_prefix)
            card = open_verified_bundle(entry.directory).card
            if entry.active:
                return entry
            if card.recipe != "lean":
                raise RegistryError(
                    f"model {entry.id} reads only the chest: the {card.recipe} recipe is for comparison"
                )
            _check_measurement(card, "promotion", force=force)
            _write_ids(self._history_path, [*self._read_history(), entry.id])
        return self.find(entry.id)

    def rollback(self, *, force: bool = False) -> ModelEntry:
        """Undo the last promotion, and return the model that is active again. `force` is as in `promote`."""
        with self._lock():
            history = self._read_history()
            if len(history) == 1:
                raise RegistryError(f"no model was active before {history[0]}")
            _check_measurement(open_verified_bundle(self.directory / history[-2]).card, "rollback", force=force)
            _write_ids(self._history_path, history[:-1])
        return self.find(history[-2])

    def _load_entry(self, model_id: str, *, active_id: str | None) -> ModelEntry:
        directory = self.directory / model_id
        try:
            card = Card.model_validate_json((directory / CARD_FILE_NAME).read_bytes())
        except (OSError, ValidationError):
            card = None
        return ModelEntry(
            id=model_id,
            directory=directory,
            active=model_id == active_id,
            shipped=model_id == self._shipped_card.id,
            card=card,
            report=next(directory.glob(REPORT), None),
        )

    def _install_files(self, files: list[Path], target: Path) -> None:
        staging = self.directory / ".staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700)
        for file in [*files, *target.glob(REPORT)]:
            _write_atomically(staging / file.name, file.read_bytes())
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)

    def _read_history(self) -> list[str]:
        history = self._history_path.read_text().split()
        if not history:
            raise RegistryError(f"{self._history_path} is empty; delete it to activate the shipped model")
        return history

    def _read_shipped_ids(self) -> list[str]:
        return self._shipped_ids_path.read_text().split() if self._shipped_ids_path.exists() else [_FIRST_SHIPPED_ID]

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Hold the exclusive write lock, and flush the directory's renames to disk before releasing it."""
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_verified_bundle(directory: Path) -> Bundle:
    """Open a registered bundle, and verify its hashes and that its card still gives the directory's name as its ID."""
    try:
        bundle = Bundle.open(directory)
    except BundleError as error:
        raise RegistryError(str(error)) from error
    if bundle.card.id != directory.name:
        raise RegistryError(f"{directory} is damaged: its card gives the ID {bundle.card.id}")
    return bundle


def is_intact(directory: Path) -> bool:
    """Return whether `open_verified_bundle` accepts `directory`."""
    try:
        open_verified_bundle(directory)
    except RegistryError:
        return False
    return True


def _check_measurement(card: Card, action: str, *, force: bool) -> None:
    """Refuse the `action` that would activate a model that measured worse, unless `force` is true."""
    if card.measured_worse and not force:
        raise RegistryError(
            f"model {card.id} measured worse than {card.parent or 'the model that it was compared with'}; "
            f"read its report, and force the {action} to activate it regardless"
        )


def _write_ids(path: Path, model_ids: list[str]) -> None:
    _write_atomically(path, "".join(f"{model_id}\n" for model_id in model_ids).encode())


def _write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.partial")
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)

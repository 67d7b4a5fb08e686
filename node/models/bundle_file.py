"""Exports and imports a model bundle as one ZIP file.

The file holds the card and the networks. It omits the training report, because it shows patients' scans.
"""

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from node.config import MEGABYTE
from node.models.registry import ModelEntry, ModelRegistry, RegistryError, open_verified_bundle
from pipeline.inference.bundle import CARD_FILE_NAME, Bundle, BundleError

MAX_BYTES = 500 * MEGABYTE
"""The limit on both the file's size and its extracted size."""
MAX_FILES = 32
_MAX_CARD_BYTES = MEGABYTE


def export_bundle(entry: ModelEntry, file: Path) -> None:
    """Write the bundle of `entry` to `file`, which must not exist."""
    card = open_verified_bundle(entry.directory).card
    try:
        archive = zipfile.ZipFile(file, "x", zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise RegistryError(f"cannot write {file}: {error.strerror}") from error
    try:
        with archive:
            for name in (CARD_FILE_NAME, *card.sha256):
                archive.write(entry.directory / name, name)
    except OSError as error:
        file.unlink()
        raise RegistryError(f"cannot write {file}: {error.strerror}") from error


def import_bundle(registry: ModelRegistry, source: Path) -> ModelEntry:
    """Register the bundle in `source`, a ZIP file or a directory, if it is intact and its networks run."""
    with tempfile.TemporaryDirectory(prefix=".import-", dir=registry.directory) as temporary_directory:
        directory = source if source.is_dir() else _extract_archive(source, Path(temporary_directory))
        try:
            _run_smoke_test(Bundle.open(directory))
        except BundleError as error:
            raise RegistryError(str(error).replace(str(directory), str(source))) from error
        return registry.add(directory)


def _extract_archive(file: Path, directory: Path) -> Path:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise RegistryError(f"{file} is larger than {MAX_BYTES // MEGABYTE} MB")
        with zipfile.ZipFile(file) as archive:
            for member in _get_valid_members(archive, file):
                with archive.open(member) as source_file, (directory / member.filename).open("xb") as target_file:
                    shutil.copyfileobj(source_file, target_file)
    except OSError as error:
        raise RegistryError(f"cannot unpack {file}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise RegistryError(f"{file} is damaged, or was not made by `node models export`: {error}") from error
    return directory


def _get_valid_members(archive: zipfile.ZipFile, file: Path) -> list[zipfile.ZipInfo]:
    """Return the archive's members, if within the limits. `zipfile` never reads past a member's declared size."""
    members = archive.infolist()
    if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_BYTES:
        raise RegistryError(f"{file} unpacks to more than {MAX_FILES} files or {MAX_BYTES // MEGABYTE} MB")
    for member in members:
        if not _is_bundle_member(member):
            raise RegistryError(f"{file} holds {member.filename[:80]!r}, which is no part of a model bundle")
    return members


def _is_bundle_member(member: zipfile.ZipInfo) -> bool:
    # `zipfile` decompresses the other methods without a memory limit.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return False
    if member.filename == CARD_FILE_NAME:
        return member.file_size <= _MAX_CARD_BYTES
    stem, _, suffix = member.filename.partition(".")
    return stem.isalpha() and suffix in ("onnx", "safetensors")


def _run_smoke_test(bundle: Bundle) -> None:
    """Analyse the phantom with `bundle`. A paper-recipe model never serves, so it is only loaded."""
    from pipeline.analyse import analyse_scan
    from pipeline.dicom.reading import read_scan
    from pipeline.inference.model import Model
    from pipeline.synthetic.datasets import make_nm_dataset
    from pipeline.synthetic.phantom import make_phantom

    try:
        model = Model(bundle.directory)
        if bundle.card.recipe == "lean":
            analyse_scan(read_scan([make_nm_dataset(make_phantom())], model), model)
    except Exception as error:
        # ONNX Runtime's errors share no other base, and an output of the wrong shape can fail anywhere.
        cause = str(error).strip().partition("\n")[0]
        raise BundleError(f"{bundle.directory} has networks that do not run: {cause}") from error

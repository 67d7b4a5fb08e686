"""The validated contents of config.toml. Paths in it are relative to the file."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from node.errors import NodeError
from sr_templates.result import ObjectType

MEGABYTE = 1_000_000


def _validate_ae_title(title: str) -> str:
    title = title.strip(" ")
    if not (0 < len(title) <= 16 and title.isascii() and title.isprintable() and "\\" not in title):
        raise ValueError("an AE title is 1 to 16 ASCII characters, without a backslash")
    return title


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    directory: Path = info.context or Path.cwd()
    try:
        return directory / path.expanduser()
    except RuntimeError:
        raise ValueError(f"there is no home directory {path.parts[0]}") from None


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Text = Annotated[str, Field(pattern=r"\S")]
Port = Annotated[int, Field(strict=True, ge=1, le=65535)]
Seconds = Annotated[float, Field(strict=True, ge=0, le=86_400)]
LocalPath = Annotated[Path, AfterValidator(_resolve_path)]
LocalFile = Annotated[LocalPath, AfterValidator(_require_file)]


class Section(BaseModel):
    # Deferred, because only `Config` validates, and every command waits for this module.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


class ServerTls(Section):
    certificate: LocalFile
    key: LocalFile
    client_ca: LocalFile | None = None
    """When given, a caller must present a certificate signed by this CA."""


class ClientTls(Section):
    ca: LocalFile | None = None
    """The CA of the peer's certificate; the system's CAs when absent."""
    certificate: LocalFile | None = None
    key: LocalFile | None = None

    @model_validator(mode="after")
    def _require_certificate(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        return self


class Caller(Section):
    """Written as an AE title alone, or as a table that also gives an address or a network."""

    ae_title: AeTitle
    address: IPvAnyNetwork | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_title(cls, value: Any) -> Any:
        return {"ae_title": value} if isinstance(value, str) else value


class NodeSection(Section):
    ae_title: AeTitle = "BONESCAN"
    host: Text = "127.0.0.1"
    port: Port = 11112
    data_dir: LocalPath = Field(default=Path("data"), validate_default=True)
    database_url: Text | None = Field(default=None, repr=False)
    """SQLite in the data directory when absent."""
    allowed_callers: tuple[Caller, ...] = ()
    pair_wait_seconds: Seconds = 60
    skip_descriptions: tuple[Text, ...] = ()
    """A study or series whose description holds one of these, in any case, is skipped."""
    workers: Annotated[int, Field(strict=True, ge=1, le=64)] | None = None
    """The most analyses at once. One for each core, up to four, when absent."""
    analysis_timeout_seconds: Annotated[Seconds, Field(gt=0)] = 60
    idle_timeout_seconds: Annotated[Seconds, Field(gt=0)] = 60
    max_object_megabytes: Annotated[int, Field(strict=True, ge=1, le=4000)] = 256
    tls: ServerTls | None = None


class WebSection(Section):
    host: Text = "127.0.0.1"
    port: Port = 8080
    tls: ServerTls | None = None
    organization: Annotated[str, Field(pattern=r"^[^\\\x00-\x1f]{1,64}$")] | None = None
    """In whose name readers sign; the node's AE title when absent."""

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}/"


class LdapSection(Section):
    """The directory against which users sign in to the console."""

    url: str
    """ldaps://HOST[:PORT], or ldap://HOST[:PORT] for StartTLS."""
    tls: ClientTls = Field(default={}, validate_default=True)
    bind_dn: Text | None = None
    """The service account that searches for users and groups; anonymous when absent."""
    bind_password: Text | None = Field(default=None, repr=False)
    base_dn: Text
    name_attribute: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9-]*$")] = "sAMAccountName"
    reader_group: Text
    administrator_group: Text | None = None
    timeout_seconds: Annotated[int, Field(strict=True, ge=1, le=120)] = 5

    @model_validator(mode="after")
    def _validate_connection(self) -> Self:
        address = re.fullmatch(r"ldaps?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", self.url)
        if not address or not 0 < int(address[1] or 1) <= 65535:
            raise ValueError("url should look like ldaps://host, ldaps://host:port or ldap://host")
        if bool(self.bind_dn) != bool(self.bind_password):
            raise ValueError("bind_dn and bind_password should be given together")
        return self


class ModelSection(Section):
    threshold: Annotated[float, Field(strict=True, gt=0, lt=1)] | None = None
    """The score from which a spot is a metastasis; the model's own when absent."""


class ResultsSection(Section):
    benign_marks: Annotated[bool, Field(strict=True)] = False
    """Whether the result objects show the marks of the benign class."""
    prostate_criteria: Annotated[bool, Field(strict=True)] = True
    """Whether the impression states the Soloway grade and the CHAARTED criterion, unless the patient is female."""


class Retention(Section):
    days: Annotated[float, Field(strict=True, gt=0, le=36_500)] | None = None
    """Scans are kept, as priors, until free space is low when absent."""
    min_free_megabytes: Annotated[int, Field(strict=True, ge=0)] = 1000
    """Below this the oldest scans are removed."""


class Peer(Section):
    """An application entity that the node calls."""

    ae_title: AeTitle
    host: Text
    port: Port
    tls: ClientTls | None = None
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 30
    """The longest time without a byte sent or received, during a request."""


class Destination(Peer):
    name: Annotated[Text, Field(max_length=64)]
    objects: Annotated[tuple[ObjectType, ...], Field(min_length=1)] = (ObjectType.SR, ObjectType.GSPS, ObjectType.SC)
    """Add `rejection` for an archive that supports IHE's Imaging Object Change Management."""
    signed_only: bool = False


class MoveReceiver(Section):
    """Where the archive sends what C-MOVE asks for. It listens on `node.host`, and only during a retrieval."""

    ae_title: AeTitle
    port: Port
    tls: ServerTls | None = None


class Archive(Peer):
    move: MoveReceiver | None = None
    """Studies come by C-GET when absent."""
    studies_per_minute: Annotated[float, Field(strict=True, gt=0)] = 60
    priors: bool = True
    """Whether to ask it for a patient's earlier scan when the node holds none."""


class Config(Section):
    node: NodeSection = Field(default={}, validate_default=True)
    web: WebSection = Field(default={}, validate_default=True)
    ldap: LdapSection | None = None
    model: ModelSection = Field(default={}, validate_default=True)
    results: ResultsSection = Field(default={}, validate_default=True)
    retention: Retention = Field(default={}, validate_default=True)
    destinations: tuple[Destination, ...] = ()
    archive: Archive | None = None

    @field_validator("archive")
    @classmethod
    def _require_distinct_move_address(cls, archive: Archive | None, info: ValidationInfo) -> Archive | None:
        node, move = info.data.get("node"), archive and archive.move
        if node and move and (move.ae_title == node.ae_title or move.port == node.port):
            raise ValueError("move needs an ae_title and a port of its own, or the node would report what it retrieves")
        return archive

    @field_validator("destinations")
    @classmethod
    def _require_unique_names(cls, destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
        names = [destination.name for destination in destinations]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"the name {repeated!r} is used twice")
        return destinations

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            # Notepad starts a file with a byte order mark.
            text = path.read_text(encoding="utf-8-sig")
            return cls.model_validate(tomllib.loads(text), context=path.absolute().parent)
        except OSError as error:
            raise NodeError(f"cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            raise NodeError(f"{path}: {_format_first_error(error)}") from error
        except UnicodeDecodeError as error:
            raise NodeError(f"{path} should be saved as UTF-8") from error
        except tomllib.TOMLDecodeError as error:
            raise NodeError(f"{path}: {_get_key_at_error(error, text)}: not valid TOML: {error}") from error


_ERROR_MESSAGES = {
    "extra_forbidden": "there is no such key",
    "missing": "this key is required",
    "model_type": "should be a table",
    "tuple_type": "should be a list",
    "string_pattern_mismatch": "should not be blank",
}


def _get_key_at_error(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Return the key on the line of `error`, without its value, which may be a password."""
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    return line.partition("=")[0].strip()[:64]


def _format_first_error(error: ValidationError) -> str:
    # A misspelt key is also a missing one, and the misspelling is the one to report.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    message = _ERROR_MESSAGES.get(details["type"], details["msg"].removeprefix("Value error, ").removeprefix("Input "))
    return f"{key.removeprefix('.')}: {message}"

"""Groups instances into acquisitions, and decides which are still incomplete and which are skipped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from math import isclose

from pipeline.dicom.header import Header, Processing
from pipeline.dicom.identity import is_same_patient

MAX_SIMULTANEOUS_GAP = timedelta(minutes=5)
"""No sweep is faster, so views that start within it come from the two detectors of one sweep."""
MAX_PAIR_GAP = timedelta(minutes=40)
"""Enough for a single-detector camera to sweep twice. A blood-pool phase is hours earlier."""


@dataclass(frozen=True, kw_only=True)
class Acquisition:
    """The instances of one scan."""

    headers: tuple[Header, ...]
    """The one or two instances to read."""
    complete: bool
    """False while its partner, a likelier partner or its raw original may still arrive."""
    copies: tuple[Header, ...] = ()
    """Its processed copies, which are skipped."""


@dataclass(frozen=True)
class SkippedInstance:
    header: Header
    reason: str


@dataclass(frozen=True)
class Pairing:
    """Every instance is in the `headers` of exactly one acquisition, or is skipped."""

    acquisitions: tuple[Acquisition, ...]
    skipped: tuple[SkippedInstance, ...]


def pair_instances(headers: Iterable[Header], *, skip_descriptions: Sequence[str] = ()) -> Pairing:
    """Group `headers` into acquisitions. Their order does not matter, and a repeated instance counts once.

    An instance whose description contains any of `skip_descriptions`, ignoring case, is skipped.
    """
    studies: dict[tuple[str, str], dict[str, Header]] = defaultdict(dict)
    acquisitions, skipped = [], []
    for header in headers:
        if reason := header.skip_reason or _match_skip_description(header, skip_descriptions):
            skipped.append(SkippedInstance(header, reason))
        elif header.study_uid and header.sop_instance_uid:
            studies[header.study_uid, header.patient.id][header.sop_instance_uid] = header
        else:
            acquisitions.append(Acquisition(headers=(header,), complete=True))
    for study in studies.values():
        for acquisition in _pair_study(sorted(study.values(), key=_get_sort_key)):
            acquisitions.append(acquisition)
            reason = "a processed copy of a scan that is read raw"
            skipped += [SkippedInstance(copy, reason) for copy in acquisition.copies]
    return Pairing(tuple(acquisitions), tuple(skipped))


def _match_skip_description(header: Header, phrases: Sequence[str]) -> str | None:
    description = header.description.casefold()
    match = next((phrase for phrase in phrases if phrase and phrase.casefold() in description), None)
    return match and f'its description contains "{match}", which this site skips'


def _get_sort_key(header: Header) -> tuple[Processing, str]:
    """Order the least processed instance first."""
    return header.processing, header.sop_instance_uid


def _pair_study(headers: list[Header]) -> Iterator[Acquisition]:
    copies: dict[Header, list[Header]] = {}
    for header in headers:
        originals = [other for other in copies if _is_copy(header, other)] if header.processing else []
        if originals:
            copies[min(originals, key=lambda other: _get_time_gap(header, other))].append(header)
        else:
            copies[header] = []
    single_views = [header for header in copies if len(header.views) == 1]
    partners = {header: _find_partner(header, single_views) for header in single_views}
    for header in copies:
        partner = partners.get(header)
        members = (header, partner) if partner and partners[partner] is header else (header,)
        if header is min(members, key=_get_sort_key):
            member_copies = tuple(copy for member in members for copy in copies[member])
            yield Acquisition(headers=members, complete=_is_complete(members), copies=member_copies)


def _is_copy(header: Header, original: Header) -> bool:
    if original.processing >= header.processing:
        return False
    if not is_same_patient(header.patient, original.patient, same_study=True):
        return False
    # Of two single views, the processed one may be the raw one's partner.
    shares_view = len(header.views) > 1 or len(original.views) > 1 or header.views == original.views
    # A spot view or an aborted sweep is not the original of a whole body.
    covers_copy = original.rows * original.spacing_mm[0] > header.rows * header.spacing_mm[0] / 2
    return original.sop_instance_uid in header.source_uids or (
        shares_view and covers_copy and _get_time_gap(header, original) <= MAX_PAIR_GAP
    )


def _find_partner(header: Header, single_views: list[Header]) -> Header | None:
    """Return the likeliest opposite view, or None for a tie: a lone view is safer than a wrong pair."""
    candidates_by_rank = defaultdict(list)
    for other in single_views:
        if other is not header and _can_pair(header, other):
            gap = _get_time_gap(header, other)
            mismatches = (
                gap > MAX_SIMULTANEOUS_GAP,
                header.repeat != other.repeat,
                header.series_uid != other.series_uid,
            )
            # Among separate sweeps, the nearer in time is no likelier to be the partner.
            candidates_by_rank[*mismatches, min(gap, MAX_SIMULTANEOUS_GAP)].append(other)
    best = candidates_by_rank[min(candidates_by_rank)] if candidates_by_rank else []
    return best[0] if len(best) == 1 else None


def _can_pair(first: Header, second: Header) -> bool:
    return (
        (first.views != second.views or first.views == (None,))
        and (first.rows, first.columns) == (second.rows, second.columns)
        and all(isclose(*pair, rel_tol=0.02) for pair in zip(first.spacing_mm, second.spacing_mm, strict=True))
        and _get_time_gap(first, second) <= MAX_PAIR_GAP
        and is_same_patient(first.patient, second.patient, same_study=True)
    )


def _is_complete(members: tuple[Header, ...]) -> bool:
    first, last = members[0], members[-1]
    return (
        sum(len(member.views) for member in members) > 1
        and all(member.processing is Processing.RAW for member in members)
        and first.repeat == last.repeat
        and _get_time_gap(first, last) <= MAX_SIMULTANEOUS_GAP
    )


def _get_time_gap(first: Header, second: Header) -> timedelta:
    """Return the time between the starts of two acquisitions, or zero if either is not stated."""
    return abs(first.acquired - second.acquired) if first.acquired and second.acquired else timedelta(0)

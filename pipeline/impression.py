"""Formats an analysis as the impression of a report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pipeline.analysis import Analysis, Burden, Change, Comparison, Lesion, LesionClass, Side, Site, Subsite

NOT_ASSESSED = "Lytic lesions, soft tissue, spot views and SPECT were not assessed."

_REGIONS = {
    "skull": (Site.SKULL,),
    "spine": (Site.CERVICAL_SPINE, Site.THORACIC_SPINE, Site.LUMBAR_SPINE),
    "ribs and sternum": (Site.RIB, Site.STERNUM),
    "shoulders and arms": (Site.CLAVICLE, Site.SCAPULA, Site.HUMERUS, Site.FOREARM_OR_HAND),
    "pelvis": (Site.SACRUM, Site.PELVIS),
    "legs": (Site.FEMUR, Site.LOWER_LEG_OR_FOOT),
    "outside skeleton": (Site.OUTSIDE_SKELETON,),
}
"""In the order of a report."""
_SITE_ORDER = [site for sites in _REGIONS.values() for site in sites]
_SUBSITE_ORDER = [None, *Subsite]
_SUBSITE_NAMES = {
    Subsite.UPPER_RIBS: "upper rib",
    Subsite.MIDDLE_RIBS: "middle rib",
    Subsite.LOWER_RIBS: "lower rib",
    Subsite.SACROILIAC: "sacroiliac region",
}
_BILATERAL_NAMES = {
    Site.RIB: "bilateral ribs",
    Site.CLAVICLE: "both clavicles",
    Site.SCAPULA: "both scapulae",
    Site.HUMERUS: "both humeri",
    Site.FOREARM_OR_HAND: "both forearms or hands",
    Site.PELVIS: "both hip bones",
    Site.FEMUR: "both femora",
    Site.LOWER_LEG_OR_FOOT: "both lower legs or feet",
}
_UNSIDED_SUBSITES = (Subsite.BLADDER, Subsite.CATHETER, Subsite.OUTSIDE_BODY)
_MAX_NAMED_LESIONS = 3
"""Up to this many lesions are named one by one. More are grouped."""
_CLASS_NOUNS = {LesionClass.METASTASIS: "suspicious lesion", LesionClass.EQUIVOCAL: "equivocal spot"}
_PRIOR_LESION_STATES = {
    Change.NO_LONGER_SEEN: "no longer seen",
    Change.PERSISTENT: "still visible but not marked as suspicious",
    Change.NOT_COMPARABLE: "not comparable in this scan",
}


def format_impression(analysis: Analysis, *, prostate_criteria: bool = True) -> str:
    """Format the findings, the burden, the comparison, the reader's comments, the warnings and the limits, in lines.

    Without `prostate_criteria`, the Soloway grade and the CHAARTED criterion are left out.
    """
    lines = list(_format_findings(analysis))
    if analysis.burden and analysis.suspicious:
        lines.append(_format_burden(analysis.burden, bool(analysis.superscan), prostate_criteria))
    if analysis.comparison:
        lines += _format_comparison(analysis.comparison, analysis.lesions)
    lines += [
        f"Comment on {lesion.number} ({_format_locations([lesion])}): {format_comment(lesion.comment)}"
        for lesion in analysis.lesions
        if lesion.comment
    ]
    return "\n".join((*lines, *analysis.warnings, NOT_ASSESSED))


def format_location(site: Site, side: Side | None, subsite: Subsite | None = None) -> str:
    """Format the most specific name of a location, such as "left lower rib"."""
    name = _SUBSITE_NAMES.get(subsite, subsite.value) if subsite else site.value
    if side is None or subsite in _UNSIDED_SUBSITES:
        return name
    return f"{name} on the {side}" if name == Site.OUTSIDE_SKELETON else f"{side} {name}"


def format_size_change(lesions: Sequence[Lesion]) -> str:
    """Format the change in the total area and mean uptake of `lesions`, or nothing if one lacks prior values."""
    area = uptake = prior_area = prior_uptake = 0.0
    for lesion in lesions:
        if not (lesion.prior_area_mm2 and lesion.prior_uptake_ratio):
            return ""
        area, prior_area = area + lesion.area_mm2, prior_area + lesion.prior_area_mm2
        uptake, prior_uptake = uptake + lesion.uptake_ratio, prior_uptake + lesion.prior_uptake_ratio
    return f"area {area / prior_area - 1:+z.0%}, uptake {uptake / prior_uptake - 1:+z.0%}"


def format_comment(comment: str) -> str:
    """Format a reader's comment as one line without control characters, which DICOM text does not allow."""
    return " ".join("".join(character if character.isprintable() else " " for character in comment).split())


def _format_findings(analysis: Analysis) -> Iterator[str]:
    lesions_by_class = {
        lesion_class: lesions
        for lesion_class in _CLASS_NOUNS
        if (lesions := [lesion for lesion in analysis.lesions if lesion.kind is lesion_class])
    }
    if analysis.superscan:
        yield "Superscan pattern: diffuse skeletal uptake with faint kidneys, suspicious of widespread disease."
    elif LesionClass.METASTASIS not in lesions_by_class:
        yield "No suspicious hot spot was marked."
    for index, (lesion_class, lesions) in enumerate(lesions_by_class.items()):
        count = _format_count(lesions, _CLASS_NOUNS[lesion_class])
        if len(lesions) <= _MAX_NAMED_LESIONS or len(regions := _group_by_region(lesions)) == 1:
            yield f"{count}: {_format_sites(lesions)}."
        else:
            yield f"{count}:"
            yield from (_format_region(*region) for region in regions.items())
        if analysis.comparison:
            yield from _format_changes(lesions, analysis.comparison, states_none_new=index == 0)
    external = [
        lesion.subsite
        for lesion in analysis.lesions
        if lesion.kind is LesionClass.BENIGN and lesion.subsite in (Subsite.CATHETER, Subsite.OUTSIDE_BODY)
    ]
    if external:
        yield f"Activity that is not counted: {', '.join(sorted(set(filter(None, external))))}."


def _format_changes(lesions: Sequence[Lesion], comparison: Comparison, *, states_none_new: bool) -> Iterator[str]:
    since = _format_prior_date(comparison)
    new = [lesion for lesion in lesions if lesion.change is Change.NEW]
    not_comparable = [lesion for lesion in lesions if lesion.change is Change.NOT_COMPARABLE]
    if new:
        locations = f": {_format_locations(new)}" if len(new) < len(lesions) else ""
        yield f"{len(new)} {_get_verb(new)} new since {since}{locations}."
    elif states_none_new and not not_comparable:
        yield f"None is new since {since}."
    if not_comparable:
        yield f"{len(not_comparable)} could not be compared with {since}: {_format_locations(not_comparable)}."


def _format_burden(burden: Burden, is_superscan: bool, prostate_criteria: bool) -> str:
    text = f"Skeletal involvement {burden.involvement_percent:.2f}%"
    if is_superscan:
        text += " in focal lesions, which leaves out the diffuse uptake"
    if prostate_criteria:
        text += f"; extent of disease grade {burden.extent_grade}"
        text += f"; high-volume bone criterion {'met' if burden.high_volume else 'not met'}"
    return f"{text}."


def _format_comparison(comparison: Comparison, lesions: Sequence[Lesion]) -> Iterator[str]:
    since, change = _format_prior_date(comparison), comparison.involvement_change_percent
    if change is None:
        yield f"The involvement since {since} cannot be compared, because of the superscan pattern."
    else:
        yield f"Change in involvement since {since}: {change:+z.2f} points."
    persistent = [
        lesion for lesion in lesions if lesion.kind is LesionClass.METASTASIS and format_size_change([lesion])
    ]
    if len(persistent) > _MAX_NAMED_LESIONS:
        yield f"{len(persistent)} persistent lesions, together: {format_size_change(persistent)}."
    else:
        for lesion in sorted(persistent, key=_get_anatomical_order):
            yield f"Persistent lesion {lesion.number} ({_format_locations([lesion])}): {format_size_change([lesion])}."
    for state, description in _PRIOR_LESION_STATES.items():
        if prior := [
            lesion for lesion in comparison.no_longer_seen + comparison.not_marked_now if lesion.change is state
        ]:
            count = _format_count(prior, "earlier lesion")
            yield f"{count} {_get_verb(prior)} {description}: {_format_locations(prior)}."


def _format_region(region: str, lesions: Sequence[Lesion]) -> str:
    """Format one line of a grouped list, such as "- Spine (5): thoracic spine (3), lumbar spine (2)"."""
    groups = _group_by_location(lesions)
    locations = _name_group(lesions) if len(groups) == 1 else _format_sites(lesions)
    return f"- {region.capitalize()} ({len(lesions)})" + ("" if locations == region else f": {locations}")


def _format_locations(lesions: Sequence[Lesion]) -> str:
    """Name a few lesions one by one, and count more than that by region."""
    if len(lesions) <= _MAX_NAMED_LESIONS:
        return _format_sites(lesions)
    return ", ".join(_append_count(region, len(members)) for region, members in _group_by_region(lesions).items())


def _format_sites(lesions: Sequence[Lesion]) -> str:
    return ", ".join(_append_count(_name_group(members), len(members)) for members in _group_by_location(lesions))


def _group_by_location(lesions: Sequence[Lesion]) -> list[list[Lesion]]:
    """Group `lesions` by site, in anatomical order. A few outside the skull are also split by side and subsite."""
    groups: dict[str, list[Lesion]] = defaultdict(list)
    for lesion in sorted(lesions, key=_get_anatomical_order):
        is_named = len(lesions) <= _MAX_NAMED_LESIONS and lesion.site is not Site.SKULL
        groups[format_location(lesion.site, lesion.side, lesion.subsite) if is_named else lesion.site].append(lesion)
    return list(groups.values())


def _name_group(lesions: Sequence[Lesion]) -> str:
    """Name lesions of one site by the side and the subsite that they all share."""
    site, sides, subsites = lesions[0].site, {lesion.side for lesion in lesions}, {lesion.subsite for lesion in lesions}
    if sides >= set(Side) and site in _BILATERAL_NAMES:
        return _BILATERAL_NAMES[site]
    name = format_location(
        site, sides.pop() if len(sides) == 1 else None, subsites.pop() if len(subsites) == 1 else None
    )
    return f"{name}s" if site is Site.RIB and len(lesions) > 1 else name


def _group_by_region(lesions: Sequence[Lesion]) -> dict[str, list[Lesion]]:
    groups = {region: [lesion for lesion in lesions if lesion.site in sites] for region, sites in _REGIONS.items()}
    return {region: members for region, members in groups.items() if members}


def _get_anatomical_order(lesion: Lesion) -> tuple[int, int]:
    return _SITE_ORDER.index(lesion.site), _SUBSITE_ORDER.index(lesion.subsite)


def _format_prior_date(comparison: Comparison) -> str:
    return comparison.prior_date.isoformat() if comparison.prior_date else "the prior scan"


def _format_count(lesions: Sequence[Lesion], noun: str) -> str:
    return f"1 {noun}" if len(lesions) == 1 else f"{len(lesions)} {noun}s"


def _append_count(name: str, count: int) -> str:
    return name if count == 1 else f"{name} ({count})"


def _get_verb(lesions: Sequence[Lesion]) -> str:
    return "is" if len(lesions) == 1 else "are"

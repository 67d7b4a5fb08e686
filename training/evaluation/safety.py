"""A fixed check on the phantom that a model still detects faint, intense, large and crowded lesions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.analyse import analyse_scan
from pipeline.analysis import Analysis, LesionClass, Site
from pipeline.inference.model import Model
from pipeline.synthetic.phantom import DEFAULT_LESIONS, LUMBAR_SPINE, RIGHT_PELVIS, PhantomLesion, make_phantom


@dataclass(frozen=True, kw_only=True)
class SafetyScenario:
    name: str
    lesions: Sequence[PhantomLesion]
    min_detected_fraction: float = 1
    accepted_classes: tuple[LesionClass, ...] = (LesionClass.METASTASIS,)


def _scale_uptake(lesions: Sequence[PhantomLesion], factor: float) -> list[PhantomLesion]:
    return [
        replace(lesion, anterior=factor * lesion.anterior, posterior=factor * lesion.posterior) for lesion in lesions
    ]


def _make_large_lesions() -> list[PhantomLesion]:
    """Make overlapping lesions that merge into three whole vertebrae and an iliac wing."""
    vertebrae = [replace(LUMBAR_SPINE, row=row, sigma=6, anterior=60, posterior=160) for row in range(321, 370, 8)]
    ilium = [
        replace(RIGHT_PELVIS, column=column, row=row, sigma=7, anterior=110, posterior=90)
        for column, row in ((84, 386), (96, 390), (88, 400), (94, 412))
    ]
    return vertebrae + ilium


def _make_crowded_lesions() -> list[PhantomLesion]:
    """Make 24 lesions in the spine and on both sides of the ribs, pelvis and femurs."""
    spine = [(Site.THORACIC_SPINE, 0, row) for row in (195, 225, 255, 285)]
    spine += [(Site.LUMBAR_SPINE, 0, row) for row in (325, 360)]
    lateral = [(Site.RIB, 30, 205), (Site.RIB, 42, 232), (Site.RIB, 24, 250), (Site.RIB, 42, 272), (Site.RIB, 24, 285)]
    lateral += [(Site.PELVIS, 42, 385), (Site.PELVIS, 34, 415), (Site.FEMUR, 47, 470), (Site.FEMUR, 45, 520)]
    positions = spine + [(site, sign * x_offset, row) for site, x_offset, row in lateral for sign in (-1, 1)]
    return [
        PhantomLesion(site=site, side=None, column=128 + x_offset, row=row, anterior=80, posterior=120, sigma=3.2)
        for site, x_offset, row in positions
    ]


SCENARIOS = (
    SafetyScenario(
        name="faint",
        lesions=_scale_uptake(DEFAULT_LESIONS, 0.5),
        accepted_classes=(LesionClass.METASTASIS, LesionClass.EQUIVOCAL),
    ),
    SafetyScenario(name="intense", lesions=_scale_uptake(DEFAULT_LESIONS, 10)),
    SafetyScenario(name="large", lesions=_make_large_lesions(), min_detected_fraction=0.7),
    SafetyScenario(name="crowded", lesions=_make_crowded_lesions(), min_detected_fraction=0.85),
)


def check_safety(model: Model) -> list[str]:
    """Analyse the phantom of each scenario, and return one sentence per failed scenario."""
    failures = []
    for scenario in SCENARIOS:
        analysis = analyse_scan(make_phantom(lesions=scenario.lesions), model)
        detected_count = sum(_is_detected(lesion, analysis, scenario.accepted_classes) for lesion in scenario.lesions)
        if detected_count < scenario.min_detected_fraction * len(scenario.lesions):
            failures.append(
                f"The safety check failed on the phantom's {scenario.name} lesions: {detected_count} of "
                f"{len(scenario.lesions)} test points were marked as {' or '.join(scenario.accepted_classes)}."
            )
    return failures


def _is_detected(lesion: PhantomLesion, analysis: Analysis, accepted_classes: Sequence[LesionClass]) -> bool:
    """Test whether a finding of an accepted class contains the lesion's centre in either view."""
    for view in analysis.views:
        x, y = lesion.get_centre(view.aspect)
        boxes = (finding.box for finding in view.findings if finding.kind in accepted_classes)
        if any(box.x0 <= x <= box.x1 and box.y0 <= y <= box.y1 for box in boxes):
            return True
    return False

"""The code table. Concepts that no standard scheme has are in a private scheme, which each SR declares."""

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from pipeline.analysis import Analysis, Change, LesionClass, Side, Site, Status, Subsite
from pipeline.scan import ViewPosition
from sr_templates.context import Mark

PRIVATE_SCHEME = "99BONESCAN"


def _make_private_code(value: str, meaning: str) -> Code:
    return Code(value, PRIVATE_SCHEME, meaning)


PROCEDURE = Code("39818-0", "LN", "NM Whole body Bone Views")
REJECTED_FOR_SAFETY = Code("113037", "DCM", "Rejected for Patient Safety Reasons")
REJECTED_FOR_QUALITY = Code("113001", "DCM", "Rejected for Quality Reasons")

# The scan's conclusion.
SUSPICIOUS = _make_private_code("SUSPICIOUS", "Suspicious for bone metastasis")
ONLY_EQUIVOCAL = _make_private_code("EQUIVOCAL", "Equivocal hot spots only")
NOTHING_MARKED = _make_private_code("NONE-MARKED", "No suspicious hot spot was marked")
REFUSALS = {
    Status.NOT_ASSESSABLE: _make_private_code("NOT-ASSESSABLE", "Not assessable"),
    Status.FAILED: _make_private_code("FAILED", "Analysis failed"),
}
REFUSED_SITES = {
    Status.NOT_ASSESSABLE: _make_private_code("BODY-UNASSESSED", "Entire body, NOT ASSESSABLE"),
    Status.FAILED: _make_private_code("BODY-FAILED", "Entire body, analysis FAILED"),
}

# The concept names of the scan's group.
SCORE = _make_private_code("SCORE", "Suspicion of metastasis")
LESION_COUNT = _make_private_code("LESION-COUNT", "Number of suspicious lesions")
VIEW_COUNT = _make_private_code("VIEW-COUNT", "Views analysed")
SITE_COUNT = _make_private_code("SITE-COUNT", "Number of suspicious lesions at a site")
INVOLVEMENT = _make_private_code("INVOLVEMENT", "Skeletal involvement")
EXTENT_GRADE = _make_private_code("EXTENT-GRADE", "Extent of disease grade (Soloway)")
HIGH_VOLUME = _make_private_code("HIGH-VOLUME", "High volume by the bone criterion of CHAARTED")
SUPERSCAN = _make_private_code("SUPERSCAN", "Superscan pattern")
REASON = _make_private_code("REASON", "Reason")
WARNING = _make_private_code("WARNING", "Warning")
PRIOR_STUDY = _make_private_code("PRIOR-STUDY", "Prior study")
PRIOR_DATE = _make_private_code("PRIOR-DATE", "Date of the prior study")
NEW_COUNT = _make_private_code("NEW-COUNT", "Number of new suspicious lesions")
INVOLVEMENT_CHANGE = _make_private_code("INVOLVEMENT-DIFF", "Change in skeletal involvement")

# The concept names of a mark's group.
LESION_UID = _make_private_code("LESION-UID", "Tracking UID of the lesion")
UPTAKE_RATIO = _make_private_code("UPTAKE-RATIO", "Uptake relative to normal bone")
PRIOR_AREA = _make_private_code("PRIOR-AREA", "Area in the prior study")
PRIOR_UPTAKE_RATIO = _make_private_code("PRIOR-UPTAKE", "Uptake relative to normal bone in the prior study")
CHANGE = _make_private_code("CHANGE", "Change since the prior study")

PERCENT = Code("%", "UCUM", "%")
SQUARE_MILLIMETRE = Code("mm2", "UCUM", "square millimeter")
SQUARE_CENTIMETRE = Code("cm2", "UCUM", "square centimeter")
RATIO = Code("{ratio}", "UCUM", "ratio")
LESIONS = Code("{lesions}", "UCUM", "lesions")
VIEWS = Code("{views}", "UCUM", "views")
SCORE_RANGE = Code("{0:1}", "UCUM", "range: 0:1")
GRADE_RANGE = Code("{0:4}", "UCUM", "range: 0:4")

ANSWERS: dict[bool, Code] = {True: codes.SCT.Yes, False: codes.SCT.No}
VIEW_POSITIONS: dict[ViewPosition, Code] = {
    ViewPosition.ANTERIOR: codes.SCT.Anterior,
    ViewPosition.POSTERIOR: codes.SCT.Posterior,
}
SIDES: dict[Side, Code] = {Side.LEFT: codes.SCT.Left, Side.RIGHT: codes.SCT.Right}
LESION_CLASSES: dict[LesionClass, Code] = {
    LesionClass.METASTASIS: codes.SCT.BonyMetastasis,
    LesionClass.EQUIVOCAL: codes.SCT.Equivocal,
    LesionClass.BENIGN: codes.SCT.Benign,
}
CHANGES: dict[Change, Code] = {
    Change.NEW: codes.SCT.NewFinding,
    Change.PERSISTENT: _make_private_code("PERSISTENT", "Persistent"),
    Change.NOT_COMPARABLE: _make_private_code("NOT-COMPARABLE", "Not comparable"),
    Change.NO_LONGER_SEEN: _make_private_code("NO-LONGER-SEEN", "No longer seen"),
}
SITES: dict[Site, Code] = {
    Site.SKULL: codes.SCT.Skull,
    Site.CERVICAL_SPINE: codes.SCT.CervicalSpine,
    Site.THORACIC_SPINE: codes.SCT.ThoracicSpine,
    Site.RIB: codes.SCT.Rib,
    Site.STERNUM: codes.SCT.Sternum,
    Site.CLAVICLE: codes.SCT.Clavicle,
    Site.SCAPULA: codes.SCT.Scapula,
    Site.HUMERUS: codes.SCT.Humerus,
    Site.LUMBAR_SPINE: codes.SCT.LumbarSpine,
    Site.SACRUM: codes.SCT.Sacrum,
    Site.PELVIS: codes.SCT.Pelvis,
    Site.FEMUR: codes.SCT.Femur,
    Site.FOREARM_OR_HAND: _make_private_code("FOREARM-HAND", "Forearm or hand"),
    Site.LOWER_LEG_OR_FOOT: _make_private_code("LOWER-LEG-FOOT", "Lower leg or foot"),
    Site.OUTSIDE_SKELETON: _make_private_code("OUTSIDE", "Outside the skeleton"),
}
_UPPER, _MIDDLE, _LOWER = codes.SCT.Superior, codes.NCIt.Middle, codes.SCT.Inferior
SUBSITES: dict[Subsite, Code] = {
    Subsite.FACE: codes.SCT.Face,
    Subsite.UPPER_CERVICAL_SPINE: _UPPER,
    Subsite.MIDDLE_CERVICAL_SPINE: _MIDDLE,
    Subsite.LOWER_CERVICAL_SPINE: _LOWER,
    Subsite.UPPER_THORACIC_SPINE: _UPPER,
    Subsite.MIDDLE_THORACIC_SPINE: _MIDDLE,
    Subsite.LOWER_THORACIC_SPINE: _LOWER,
    Subsite.UPPER_LUMBAR_SPINE: _UPPER,
    Subsite.MIDDLE_LUMBAR_SPINE: _MIDDLE,
    Subsite.LOWER_LUMBAR_SPINE: _LOWER,
    Subsite.UPPER_RIBS: _UPPER,
    Subsite.MIDDLE_RIBS: _MIDDLE,
    Subsite.LOWER_RIBS: _LOWER,
    Subsite.ELBOW: codes.SCT.ElbowJoint,
    Subsite.FOREARM: codes.SCT.Forearm,
    Subsite.WRIST: codes.SCT.WristJoint,
    Subsite.HAND: codes.SCT.Hand,
    Subsite.ILIUM: codes.SCT.Ilium,
    Subsite.SACROILIAC: codes.SCT.SacroiliacJoint,
    Subsite.ACETABULUM: codes.SCT.Acetabulum,
    Subsite.ISCHIUM: codes.SCT.Ischium,
    Subsite.PUBIS: _make_private_code("PUBIS", "Pubis"),
    Subsite.KNEE: codes.SCT.Knee,
    Subsite.TIBIA: codes.SCT.Tibia,
    Subsite.ANKLE: codes.SCT.AnkleJoint,
    Subsite.FOOT: codes.SCT.Foot,
    Subsite.KIDNEY: codes.SCT.Kidney,
    Subsite.BLADDER: codes.SCT.Bladder,
    Subsite.CATHETER: _make_private_code("CATHETER", "Catheter or urine bag"),
    Subsite.OUTSIDE_BODY: _make_private_code("OUTSIDE-BODY", "Outside the body"),
}


def get_conclusion(analysis: Analysis) -> Code:
    """Return the scan's conclusion. Its meaning is also the headline of the GSPS and of the summary image."""
    if analysis.status is not Status.ANALYSED:
        return REFUSALS[analysis.status]
    if analysis.suspicious:
        return SUSPICIOUS
    has_equivocal = any(lesion.kind is LesionClass.EQUIVOCAL for lesion in analysis.lesions)
    return ONLY_EQUIVOCAL if has_equivocal else NOTHING_MARKED


def make_label_code(mark: Mark) -> Code:
    """Make the name under which a viewer prints a mark's area, such as `AREA-3M-NEW` for "3 suspicious, new"."""
    suffix = "-NEW" if mark.lesion.change is Change.NEW else ""
    return _make_private_code(f"AREA-{mark.lesion.number}{mark.finding.kind.name[0]}{suffix}", mark.label)

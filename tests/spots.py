"""Lesions for the phantom, and the boxes that a reader would draw on them."""

import numpy as np

from pipeline.analyse import analyse_reviewed_scan
from pipeline.analysis import Label, LesionClass, Site
from pipeline.scan import ViewPosition
from pipeline.synthetic.insertion import HotSpot
from pipeline.synthetic.phantom import PhantomLesion, make_phantom
from tests.scans import map_counts


def make_lesion(column, row, site=Site.RIB, side=None, *, anterior=90, posterior=90, sigma=2.8):
    return PhantomLesion(
        site=site, side=side, column=column, row=row, anterior=anterior, posterior=posterior, sigma=sigma
    )


def make_labels(spots, kind=LesionClass.METASTASIS, aspects=tuple(ViewPosition)):
    return {
        aspect: [
            Label(kind, HotSpot(centre=spot.get_centre(aspect), peak=0, sigma=(spot.sigma,) * 2).box) for spot in spots
        ]
        for aspect in aspects
    }


def analyse_signed_phantom(model, spots, **options):
    """Analyse a phantom with these lesions boxed, whatever the detector would make of them."""
    return analyse_reviewed_scan(make_phantom(lesions=spots), model, make_labels(spots), **options)


def blank_window(scan, window):
    """Return the scan with no counts at the index `window` of its views."""

    def blank(counts):
        counts = np.array(counts)
        counts[window] = 0
        return counts

    return map_counts(scan, blank)


def get_locations(lesions):
    return [(lesion.site, lesion.side) for lesion in lesions]


def get_suspicious_lesions(analysis):
    return [lesion for lesion in analysis.lesions if lesion.kind is LesionClass.METASTASIS]

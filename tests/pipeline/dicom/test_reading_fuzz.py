"""Reading any instance, however corrupted, ends in a valid scan or in a refusal."""

import json
import os
import random
from collections import Counter

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement

from pipeline.analysis import RefusalError, Status
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance
from pipeline.dicom.pairing import pair_instances
from pipeline.dicom.reading import read_scan
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests import scans
from tests.scans import encode_dataset, map_counts, store_compressed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 40))
SCAN = map_counts(make_phantom(), lambda counts: counts.reshape(256, 4, 64, 4).sum((1, 3)), spacing_mm=(9.04, 9.04))
STORES = {
    "plain": lambda scan: [make_nm_dataset(scan, PatientAge="060Y", SeriesDescription="WB")],
    "xeleris": scans.store_as_xeleris,
    "scatter": scans.store_scatter_first,
    "side by side": scans.store_side_by_side,
    "rle": lambda scan: store_compressed(scan, uid.RLELossless),
    "jpeg-ls": lambda scan: store_compressed(scan, uid.JPEGLSLossless),
    "jpeg 2000": store_compressed,
}
VRS = ["US", "SS", "UL", "FD", "IS", "DS", "CS", "LO", "PN", "UI", "DA", "TM", "AT", "SQ", "OB", "UN"]
VALUES = [b"", b"0 ", b"-1", b"1\\2 ", b"nan\\inf ", b"1e308\\1e-308", b"99999999", b"\0\0", b"\xff\xff", b"\xff" * 7]


def check_invariants(dataset, model):
    header = Header.from_dataset(dataset)
    assert Header.from_dict(json.loads(json.dumps(header.to_dict(), allow_nan=False))) == header
    pairing = pair_instances([header])
    assert len(pairing.acquisitions) + len(pairing.skipped) == 1
    scan = read_scan([dataset], model)
    assert [view.aspect for view in scan.views] == sorted({view.aspect for view in scan.views})
    assert all(view.counts.ndim == 2 and np.isfinite(view.counts).all() for view in scan.views)
    assert min(view.counts.min() for view in scan.views) >= 0
    return Status.ANALYSED


def count_statuses(corrupt, store, model):
    content, status_counts = encode_dataset(*STORES[store](SCAN)), Counter()
    for seed in range(ROUND_COUNT):
        try:
            status_counts[check_invariants(corrupt(content, random.Random(seed)), model)] += 1
        except RefusalError as refusal:
            assert "Phantom" not in refusal.reason
            status_counts[refusal.status] += 1
    return status_counts


def corrupt_bytes(content, rng):
    changed = bytearray(content)
    for _ in range(rng.randint(1, 6)):
        changed[rng.randrange(132, rng.choice([2000, len(content)]))] = rng.randrange(256)
    return read_instance(bytes(changed))


def corrupt_attributes(content, rng):
    dataset = read_instance(content)
    nested = [item for element in dataset.iterall() if element.VR == "SQ" for item in element.value]
    for _ in range(rng.randint(1, 4)):
        target = rng.choice([dataset, dataset, rng.choice(nested)])
        tag, value = rng.choice(list(target.keys())), rng.choice(VALUES)
        vr = rng.choice([target.get_item(tag, keep_deferred=True).VR, rng.choice(VRS)])
        target._dict[tag] = RawDataElement(tag, vr, len(value), value, 0, False, True)
    return dataset


def truncate_file(content, rng):
    return read_instance(content[: rng.randrange(132, rng.choice([2000, len(content) - 8]))])


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("corrupt", [corrupt_bytes, corrupt_attributes])
def test_read_scan_reads_or_refuses_a_corrupted_instance(corrupt, store, model):
    status_counts = count_statuses(corrupt, store, model)
    assert 0 < status_counts[Status.ANALYSED] < ROUND_COUNT


@pytest.mark.parametrize("store", STORES)
def test_read_scan_fails_for_a_truncated_instance(store, model):
    assert set(count_statuses(truncate_file, store, model)) == {Status.FAILED}

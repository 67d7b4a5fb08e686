"""The script that a hospital would write: default pynetdicom, YOLO11n's `predict` on each view, highdicom, and a new
association for each result. `python -m benchmarks.speed.baseline PORT PACS_PORT`

Its weights are random, so it marks nothing, and its objects are cheaper to build than those of a trained model.
"""

import sys
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pynetdicom import AE, AllStoragePresentationContexts, evt

import training.detector.network  # noqa: F401 (keeps Ultralytics offline)

# isort: split
from ultralytics import YOLO


def make_series_attributes(number: int) -> dict[str, Any]:
    uids = {"series_instance_uid": hd.UID(), "sop_instance_uid": hd.UID()}
    return uids | {"series_number": number, "instance_number": 1, "manufacturer": "Hospital"}


def make_report(source: Dataset, mark_count: int) -> Dataset:
    device = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(hd.UID()))
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(identifier="Scan"),
        measurements=[hd.sr.Measurement(codes.SCT.Lesion, mark_count, codes.UCUM.NoUnits)],
    )
    context = hd.sr.ObservationContext(observer_device_context=device)
    content = hd.sr.MeasurementReport(context, codes.LN.NMUnspecifiedBodyRegion, [group])
    return hd.sr.ComprehensiveSR([source], content, **make_series_attributes(1))


def make_presentation_state(source: Dataset, window_width: float) -> Dataset:
    return hd.pr.GrayscaleSoftcopyPresentationState(
        [source],
        manufacturer_model_name="Script",
        software_versions="1",
        device_serial_number="1",
        content_label="MARKS",
        modality_lut_transformation=hd.ModalityLUTTransformation(0.0, 1.0, "US"),
        voi_lut_transformations=[hd.pr.SoftcopyVOILUTTransformation(window_width / 2, window_width)],
        **make_series_attributes(2),
    )


def make_secondary_capture(source: Dataset, image: np.ndarray) -> Dataset:
    return hd.sc.SCImage.from_ref_dataset(
        source, image, "RGB", coordinate_system="PATIENT", patient_orientation=("L", "F"), **make_series_attributes(3)
    )


def handle_store(event: evt.Event, model: YOLO, pacs_port: int) -> int:
    source = event.dataset
    source.file_meta = event.file_meta
    window_width = float(np.percentile(source.pixel_array, 99.5))
    greys = np.clip(source.pixel_array * (255 / window_width), 0, 255).astype(np.uint8)
    views = [np.dstack([grey] * 3) for grey in greys]
    mark_count = sum(len(model.predict(view, imgsz=1024, verbose=False)[0].boxes) for view in views)
    objects = (
        make_report(source, mark_count),
        make_presentation_state(source, window_width),
        make_secondary_capture(source, np.hstack(views)),
    )

    sender = AE()
    for dataset in objects:
        sender.add_requested_context(dataset.SOPClassUID)
    association = sender.associate("127.0.0.1", pacs_port)
    for dataset in objects:
        association.send_c_store(dataset)
    association.release()
    return 0


if __name__ == "__main__":
    port, pacs_port = map(int, sys.argv[1:])
    receiver = AE()
    receiver.supported_contexts = AllStoragePresentationContexts
    handler = evt.EVT_C_STORE, handle_store, [YOLO("yolo11n.yaml"), pacs_port]
    receiver.start_server(("127.0.0.1", port), evt_handlers=[handler])

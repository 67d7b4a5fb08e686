"""Drives the OHIF viewer, which `make ohif` installs, in headless Chromium against Orthanc's DICOMweb."""

import json
import re
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import sync_playwright

from tests.servers import LOOPBACK, TIMEOUT_SECONDS, Orthanc, find_program

OHIF_DIRECTORY = Path(sys.prefix, "share/ohif")
DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
CHROMIUM_OPTIONS = [
    "--use-gl=angle",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",
]
THUMBNAILS = "[data-cy^=study-browser-thumbnail]"
APP_CONFIG = {
    "routerBasename": "/",
    "extensions": [],
    "modes": [],
    "maxNumberOfWebWorkers": 1,
    "investigationalUseDialog": {"option": "never"},
    "defaultDataSourceName": "orthanc",
    "dataSources": [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": "orthanc",
            "configuration": {
                "qidoRoot": "/dicom-web",
                "wadoRoot": "/dicom-web",
                "imageRendering": "wadors",
                "thumbnailRendering": "wadors",
                "enableStudyLazyLoad": True,
                "omitQuotationForMultipartRequest": True,
                "bulkDataURI": {"enabled": True},
            },
        }
    ],
}
GET_VIEWPORT = "cornerstone.getEnabledElements()[0]?.viewport"


class OhifViewer:
    """A browser page with OHIF, and the archive that it reads."""

    def __init__(self, page, archive):
        self.page = page
        self.archive = archive

    def open_study(self, study_uid):
        """Open the archive's only study, and wait for all its series: OHIF resets the viewport as they arrive."""
        self.page.goto(f"/viewer?StudyInstanceUIDs={study_uid}")
        self.page.locator(THUMBNAILS).nth(len(json.loads(self.archive.call_rest_api("/series"))) - 1).wait_for()
        self.page.wait_for_function(f"window.cornerstone && {GET_VIEWPORT}?.csImage")

    def get_series_descriptions(self):
        """Return the text of each thumbnail, in the order of the list."""
        return self.page.locator(THUMBNAILS).all_inner_texts()

    def open_series(self, description):
        self.page.locator(THUMBNAILS).filter(has=self.page.get_by_text(description)).dblclick()

    def open_segmentation(self, description):
        """Open a Segmentation, and confirm the prompt that lays it over its source."""
        self.open_series(description)
        self.page.locator("[data-cy=yes-hydrate-btn]").click()
        self.page.wait_for_function(f"{GET_VIEWPORT}?.getCurrentImageId()?.startsWith('wadors:')")

    def wait_for_mask(self, frame_index, pixel_indices):
        """Scroll to a frame, and wait until its overlays cover exactly the pixels with these flat indices."""
        self.page.wait_for_function(
            f"""expected => {{
                const viewport = {GET_VIEWPORT};
                viewport?.setImageIdIndex({frame_index});
                const masks = viewport?.getActors().filter(entry => entry.referencedId?.startsWith("derived:")) ?? [];
                const indices = masks.flatMap(({{actor}}) => {{
                    const pixels = actor.getMapper().getInputData().getPointData().getScalars().getData();
                    return [...pixels.keys()].filter(index => pixels[index]);
                }});
                return viewport?.getCurrentImageIdIndex() === {frame_index} && `${{indices}}` === `${{expected}}`;
            }}""",
            arg=pixel_indices,
            polling=200,
        )

    def show_frame(self, index):
        """Scroll to the frame with this zero-based index, and wait until its annotations are drawn."""
        self.page.evaluate(
            f"""() => {{
                const viewport = {GET_VIEWPORT};
                window.isFrameDrawn = false;
                viewport.setImageIdIndex({index}).then(() => {{
                    const event = cornerstoneTools.Enums.Events.ANNOTATION_RENDERED;
                    viewport.element.addEventListener(event, () => window.isFrameDrawn = true, {{once: true}});
                    cornerstoneTools.utilities.triggerAnnotationRender(viewport.element);
                }});
            }}"""
        )
        self.page.wait_for_function("window.isFrameDrawn")

    def open_report(self, description, label):
        """Open an SR, and wait until `label` is drawn. OHIF drops a double click during its first layout."""
        drawn = self.page.locator("svg.svg-layer tspan").filter(has_text=re.compile(re.escape(label))).first
        for _ in range(4):
            self.open_series(description)
            with suppress(PlaywrightTimeoutError):
                return drawn.wait_for(state="attached", timeout=20_000)
        return drawn.wait_for(state="attached")

    def get_drawn_labels(self):
        """Return the lines of each label that the viewport shows now."""
        return self.page.locator("svg.svg-layer text").evaluate_all(
            "texts => texts.map(text => [...text.children].map(line => line.textContent))"
        )

    def count_drawn_outlines(self):
        return self.page.locator("svg.svg-layer polyline").count()


class OhifRequestHandler(SimpleHTTPRequestHandler):
    """Serves OHIF's files, and its index page for the viewer's route."""

    def translate_path(self, path):
        return super().translate_path("/index.html" if path.startswith("/viewer?") else path)

    def log_message(self, *_):
        pass


@contextmanager
def run_ohif(directory):
    """Yield an `OhifViewer` with an empty archive. Skips the test if a program is missing."""
    if not (OHIF_DIRECTORY.is_dir() and DICOMWEB_PLUGIN.exists()):
        pytest.skip("OHIF (make ohif) or Orthanc's DICOMweb plugin is not installed")
    with (
        Orthanc(directory, settings={"Plugins": [str(DICOMWEB_PLUGIN)], "HttpThreadsCount": 16}) as archive,
        ThreadingHTTPServer((LOOPBACK, 0), partial(OhifRequestHandler, directory=OHIF_DIRECTORY)) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        origin, archive_origin = (f"http://{LOOPBACK}:{port}" for port in (server.server_port, archive.http_port))
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=CHROMIUM_OPTIONS)
        page = browser.new_page(base_url=origin, viewport={"width": 1500, "height": 1000}, service_workers="block")
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.add_init_script("localStorage.setItem('shownTours', '[\"basicViewerTour\"]')")
        # OHIF's own configuration names a public host as its data source.
        page.route("**/app-config.js", lambda route: route.fulfill(body=f"window.config = {json.dumps(APP_CONFIG)}"))
        page.route(
            "**/dicom-web/**", lambda route: route.continue_(url=route.request.url.replace(origin, archive_origin))
        )
        try:
            yield OhifViewer(page, archive)
        finally:
            server.shutdown()

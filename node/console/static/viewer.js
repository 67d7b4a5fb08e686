// The panes, which share one window, zoom and position, and their pointer gestures.

import { createElement, Pane, setRectangle } from "./pane.js";

const MAX_ZOOM = 16;
const CLICK_TOLERANCE_PIXELS = 4;
const DEFAULT_BOX_MM = 25;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Viewer {
  #panes = [];
  #currentPanes = [];
  #zoom = 1;
  #x = 0;
  #y = 0;
  #windowFactor = 1;
  #sketch = createElement("div", "sketch");
  /** The keyboard's drawing cursor: a pane and a stored point. Null unless the reader is drawing. */
  #cursor = null;

  /** `listener` has `onSelect(mark)`, `onDraw(aspect, box)` and `onZoom(factor)`. */
  constructor(root, listener) {
    this.root = root;
    this.listener = listener;
    this.resizeObserver = new ResizeObserver(() => this.#updateViewport());
  }

  get isReady() {
    return this.#currentPanes.length > 0;
  }

  get isDrawing() {
    return this.#cursor !== null;
  }

  /** Fill `container` with a study's views. A prior cannot be drawn on. */
  addStudy(container, study, { isPrior }) {
    const prefix = isPrior ? `Prior ${study.date ?? ""} · ` : "";
    const panes = study.views.map((view) => new Pane(view, prefix + view.aspect, study.sidesKnown));
    container.replaceChildren(...panes.map((pane) => pane.figure));
    this.#panes.push(...panes);
    if (!isPrior) this.#currentPanes = panes;
    this.#updateViewport();
    for (const pane of panes) {
      pane.paintImage(this.#windowFactor);
      pane.stage.addEventListener("pointerdown", (event) => this.#handlePointerDown(pane, event));
      pane.stage.addEventListener("wheel", (event) => this.#handleWheel(pane, event), { passive: false });
      this.resizeObserver.observe(pane.stage);
    }
  }

  showMarks(currentMarks, priorMarks) {
    for (const pane of this.#panes) pane.showMarks(this.#currentPanes.includes(pane) ? currentMarks : priorMarks);
  }

  setWindow(windowFactor) {
    this.#windowFactor = windowFactor;
    for (const pane of this.#panes) pane.paintImage(windowFactor);
  }

  /** Zoom around the point that is `offsetX` and `offsetY` screen pixels from a pane's centre. */
  zoomBy(factor, offsetX = 0, offsetY = 0) {
    const previousScale = this.#scale;
    this.#zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    const growth = this.#scale / previousScale - 1;
    this.panBy(offsetX * growth, offsetY * growth);
    this.listener.onZoom(this.#zoom);
  }

  resetViewport() {
    this.#x = this.#y = 0;
    this.zoomBy(1 / MAX_ZOOM);
  }

  /** Pan by a distance in screen pixels. */
  panBy(offsetX, offsetY) {
    this.#x += offsetX / this.#scale;
    this.#y += offsetY / this.#scale;
    this.#updateViewport();
  }

  /** Centre a mark if it is outside its pane. */
  scrollIntoView({ aspect, box: [x0, y0, x1, y1] }) {
    const pane = this.#currentPanes.find((candidate) => candidate.view.aspect === aspect);
    if (!pane) return;
    const { x, y } = new DOMPoint((x0 + x1) / 2, (y0 + y1) / 2).matrixTransform(pane.matrix);
    const { clientWidth: width, clientHeight: height } = pane.stage;
    if (x < 0 || x > width || y < 0 || y > height) this.panBy(x - width / 2, y - height / 2);
  }

  setDrawing(isOn) {
    this.#cursor = null;
    this.#sketch.remove();
    this.root.classList.toggle("drawing", isOn);
    if (isOn) this.#cursor = { pane: this.#currentPanes[0], point: null };
  }

  /** Move the keyboard's cursor, which starts in the centre of its pane. */
  moveCursor(offsetX, offsetY) {
    const { pane, point } = this.#cursor;
    const { left, top, width, height } = pane.stage.getBoundingClientRect();
    const { x, y } = point ? point.matrixTransform(pane.matrix) : { x: width / 2, y: height / 2 };
    const [clientX, clientY] = [left + clamp(x + offsetX, 0, width), top + clamp(y + offsetY, 0, height)];
    this.#cursor.point = pane.toStoredPoint({ clientX, clientY });
    this.#updateViewport();
  }

  switchCursorPane() {
    this.#cursor = { pane: this.#currentPanes.find((pane) => pane !== this.#cursor.pane) ?? this.#currentPanes[0], point: null };
    this.moveCursor(0, 0);
  }

  drawAtCursor() {
    const { pane, point } = this.#cursor;
    if (point) this.#finishDrawing(pane, pane.getBoxAround(point, DEFAULT_BOX_MM));
    else this.moveCursor(0, 0);
  }

  get #visiblePanes() {
    return this.#panes.filter((pane) => pane.stage.clientWidth);
  }

  get #scale() {
    return this.#zoom * Math.min(...this.#visiblePanes.map((pane) => pane.fittingScale));
  }

  #updateViewport() {
    if (!this.#visiblePanes.length) return;
    const scale = this.#scale;
    // Limit the panning to the edges of the frames.
    const clampToFrames = (value, startEdge, endEdge, stageSize) => clamp(
      value,
      Math.min(0, ...this.#visiblePanes.map((pane) => pane.edges[startEdge] + pane.stage[stageSize] / scale / 2)),
      Math.max(0, ...this.#visiblePanes.map((pane) => pane.edges[endEdge] - pane.stage[stageSize] / scale / 2)),
    );
    this.#x = clampToFrames(this.#x, "left", "right", "clientWidth");
    this.#y = clampToFrames(this.#y, "top", "bottom", "clientHeight");
    for (const pane of this.#panes) pane.setViewport({ x: this.#x, y: this.#y, scale });
    if (this.#cursor?.point) this.#showSketch(this.#cursor.pane, this.#cursor.pane.getBoxAround(this.#cursor.point, DEFAULT_BOX_MM));
  }

  #showSketch(pane, box) {
    this.#sketch.remove();
    if (!box) return;
    setRectangle(this.#sketch, pane.toStageRectangle(box));
    pane.stage.append(this.#sketch);
  }

  #finishDrawing(pane, box) {
    this.#sketch.remove();
    if (box) this.listener.onDraw(pane.view.aspect, box);
  }

  #handleWheel(pane, event) {
    event.preventDefault();
    const { left, top, width, height } = pane.stage.getBoundingClientRect();
    this.zoomBy(2 ** (-event.deltaY / 400), event.clientX - left - width / 2, event.clientY - top - height / 2);
  }

  #handlePointerDown(pane, start) {
    if (start.button !== 0) return;
    const isCurrent = this.#currentPanes.includes(pane);
    const startsDrawing = isCurrent && this.isDrawing;
    const corner = pane.toStoredPoint(start);
    const mark = start.target.closest(".mark")?.mark;
    const gesture = new AbortController();
    const listen = (type, handle) => pane.stage.addEventListener(type, handle, { signal: gesture.signal });
    let previous = start;
    pane.stage.setPointerCapture(start.pointerId);
    listen("pointermove", (event) => {
      if (startsDrawing) this.#showSketch(pane, pane.getBoxBetween(corner, pane.toStoredPoint(event)));
      else this.panBy(previous.clientX - event.clientX, previous.clientY - event.clientY);
      previous = event;
    });
    listen("pointerup", (end) => {
      const isClick = Math.hypot(end.clientX - start.clientX, end.clientY - start.clientY) < CLICK_TOLERANCE_PIXELS;
      // Escape may have ended the drawing since the button went down.
      if (startsDrawing && this.isDrawing) {
        this.#finishDrawing(pane, isClick ? pane.getBoxAround(corner, DEFAULT_BOX_MM) : pane.getBoxBetween(corner, pane.toStoredPoint(end)));
      } else if (isClick && isCurrent && mark) {
        this.listener.onSelect(mark);
      }
    });
    listen("lostpointercapture", () => {
      this.#sketch.remove();
      gesture.abort();
    });
  }
}

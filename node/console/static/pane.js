// One view on the screen. A single matrix maps its pixels and its marks to the stage, and its inverse maps the pointer.

import { layOutLabels } from "./labels.js";

const BODY_WIDTH_MM = 580;
const MIN_BOX_PIXELS = 1.2;

export function createElement(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function setRectangle(element, { x, y, width, height }) {
  Object.assign(element.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
}

/** Draw `leader` from the edge of `rect` to the centre of `label`, which is relative to the corner of `rect`. */
function drawLeader(leader, rect, label) {
  const [endX, endY] = [label.x + label.width / 2, label.y + label.height / 2];
  const [startX, startY] = [Math.min(Math.max(endX, 0), rect.width), Math.min(Math.max(endY, 0), rect.height)];
  setRectangle(leader, { x: startX, y: startY, width: Math.hypot(endX - startX, endY - startY), height: 1 });
  leader.style.rotate = `${Math.atan2(endY - startY, endX - startX)}rad`;
}

export class Pane {
  constructor(view, caption, sidesKnown) {
    this.view = view;
    this.counts = new Uint16Array(Uint8Array.from(atob(view.counts), (byte) => byte.charCodeAt(0)).buffer);
    this.canvas = Object.assign(createElement("canvas"), { width: view.columns, height: view.rows });
    this.markLayer = createElement("div");
    this.stage = createElement("div", "stage");
    this.stage.append(this.canvas, this.markLayer);

    // Each view is shown as its detector saw it, so the patient's right is on the left only in the anterior view.
    const [left, right] = !sidesKnown ? "??" : view.aspect === "anterior" ? "RL" : "LR";
    const heading = createElement("figcaption");
    heading.append(createElement("b", "", left), createElement("span", "", caption), createElement("b", "", right));
    this.figure = createElement("figure", `pane ${view.aspect}`);
    this.figure.append(heading, this.stage);
  }

  /** The frame's edges, in millimetres from the centre of the body. */
  get edges() {
    const { rows, columns, spacing: [spacingY, spacingX], body: [top, bottom] } = this.view;
    const centre = (top + bottom) / 2;
    return { left: (-columns * spacingX) / 2, right: (columns * spacingX) / 2, top: -centre, bottom: rows * spacingY - centre };
  }

  /** The scale, in screen pixels per millimetre, at which the body fits the stage. */
  get fittingScale() {
    const [top, bottom] = this.view.body;
    return Math.min(this.stage.clientHeight / (bottom - top), this.stage.clientWidth / BODY_WIDTH_MM);
  }

  /** Draw the counts, with the window's upper limit at `windowFactor` times the default. */
  paintImage(windowFactor) {
    const image = new ImageData(this.view.columns, this.view.rows);
    const slope = 255 / (this.view.white * windowFactor);
    image.data.fill(255);
    this.counts.forEach((count, index) => image.data.fill(255 - slope * count, 4 * index, 4 * index + 3));
    this.canvas.getContext("2d").putImageData(image, 0, 0);
  }

  /** Centre the point `x`, `y` (millimetres from the centre of the body), at `scale` screen pixels per millimetre. */
  setViewport({ x, y, scale }) {
    const { columns, firstColumn, mirrored, spacing: [spacingY, spacingX] } = this.view;
    this.matrix = new DOMMatrix()
      .translate(this.stage.clientWidth / 2, this.stage.clientHeight / 2)
      .scale(scale)
      .translate(-x, this.edges.top - y)
      .scale(mirrored ? -spacingX : spacingX, spacingY)
      .translate(-firstColumn - columns / 2, 0);
    this.canvas.style.transform = this.matrix.translate(firstColumn, 0).toString();
    this.#layOutMarks();
  }

  /** Show those of `marks` that are on this view. A mark's `text` is its label, and `shownKind` its colour. */
  showMarks(marks) {
    const ownMarks = marks.filter((mark) => mark.aspect === this.view.aspect);
    this.markLayer.replaceChildren(...ownMarks.map((mark) => {
      const element = Object.assign(createElement("div", `mark ${mark.shownKind}`), { mark });
      element.classList.toggle("drawn", Boolean(mark.drawn));
      element.classList.toggle("minor", Boolean(mark.minor));
      Object.assign(element.dataset, { row: mark.row ?? "", label: mark.label });
      element.append(createElement("span", "leader"), createElement("span", "label", mark.text));
      return element;
    }));
    this.#layOutMarks();
  }

  /** Map a box in stored pixels to a rectangle on the stage. */
  toStageRectangle([x0, y0, x1, y1]) {
    const [start, end] = [new DOMPoint(x0, y0), new DOMPoint(x1, y1)].map((point) => point.matrixTransform(this.matrix));
    return { x: Math.min(start.x, end.x), y: start.y, width: Math.abs(end.x - start.x), height: end.y - start.y };
  }

  /** Map a point of the browser's viewport to stored pixel coordinates. */
  toStoredPoint({ clientX, clientY }) {
    const { left, top } = this.stage.getBoundingClientRect();
    return new DOMPoint(clientX - left, clientY - top).matrixTransform(this.matrix.inverse());
  }

  /** Return the box between two stored points, clipped to this view, or null if that is too small. */
  getBoxBetween(start, end) {
    const { rows, columns, firstColumn } = this.view;
    const x0 = Math.max(Math.min(start.x, end.x), firstColumn);
    const x1 = Math.min(Math.max(start.x, end.x), firstColumn + columns);
    const y0 = Math.max(Math.min(start.y, end.y), 0);
    const y1 = Math.min(Math.max(start.y, end.y), rows);
    return Math.min(x1 - x0, y1 - y0) >= MIN_BOX_PIXELS ? [x0, y0, x1, y1].map((edge) => Math.round(10 * edge) / 10) : null;
  }

  getBoxAround({ x, y }, sizeMm) {
    const [halfHeight, halfWidth] = this.view.spacing.map((spacing) => sizeMm / spacing / 2);
    return this.getBoxBetween({ x: x - halfWidth, y: y - halfHeight }, { x: x + halfWidth, y: y + halfHeight });
  }

  #layOutMarks() {
    const elements = [...this.markLayer.children];
    const items = elements.map(({ mark }) => ({ rect: this.toStageRectangle(mark.box), text: mark.text }));
    const labels = layOutLabels(items, this.stage.clientWidth, this.stage.clientHeight);
    elements.forEach((element, index) => {
      const [{ rect }, label, [leaderElement, labelElement]] = [items[index], labels[index], element.children];
      setRectangle(element, rect);
      labelElement.hidden = leaderElement.hidden = !label;
      if (!label) return;
      const relativeLabel = { ...label, x: label.x - rect.x, y: label.y - rect.y };
      setRectangle(labelElement, relativeLabel);
      drawLeader(leaderElement, rect, relativeLabel);
    });
  }
}

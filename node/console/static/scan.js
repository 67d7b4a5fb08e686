// The scan page: its commands, with their buttons and keys.

import { poll, replaceElements, requestJson } from "./http.js";
import { createElement } from "./pane.js";
import { isSameMark, Review } from "./review.js";
import { Viewer } from "./viewer.js";

const ZOOM_STEP = 1.5;
const PAN_STEP_PIXELS = 60;
const CURSOR_STEP_PIXELS = 4;
const DELIVERY_POLL_INTERVAL_MS = 1500;

const findElement = (selector) => document.querySelector(selector);
const pageClasses = document.body.classList;
const { address: baseUrl, inputs: viewVersion, resultCount, state } = findElement("#scan").dataset;
const viewerRoot = findElement(".viewer");
const isBlind = () => pageClasses.contains("blind");
/** The view and box of the selected mark, which identify it across saves. */
let selected = null;
/** The prior's marks as they came with its pixels, for a stored result that lists none. */
let storedPriorMarks = [];
let deliveryTimer = null;

const review = new Review(baseUrl, JSON.parse(state), {
  onSaved({ html, sent }) {
    const scrollTop = findElement(".lesions")?.scrollTop;
    replaceElements(html, "[data-part]");
    findElement(".lesions")?.scrollTo(0, scrollTop);
    if (sent === false) findElement("#unchanged")?.removeAttribute("hidden");
    if (sent) refreshDeliveries();
    renderMarks();
  },
  onFailed: (message) => lockPage(`${message} Your last change may not have been saved.`),
  onBusy: (isBusy) => pageClasses.toggle("busy", isBusy),
});

const viewer = new Viewer(viewerRoot, {
  onSelect: (mark) => enqueueCommand(() => selectMark(mark)),
  onZoom: (zoom) => (findElement("#zoom").textContent = `${Math.round(100 * zoom)}%`),
  onDraw(aspect, box) {
    setDrawing(false);
    enqueueCommand(async () => {
      selected = { aspect, box };
      renderSelection();
      const isSaved = await review.addDrawnMark(aspect, box);
      selectMark(selected);
      return isSaved;
    });
  },
});

// The command queue

let commandQueue = Promise.resolve();
let queueGeneration = 0;
/** True from the Next command on. A key typed then is meant for a scan that the reader has not seen yet. */
let isLeaving = false;

/** Run `command` after the earlier ones. One that resolves to false cancels those queued behind it. */
function enqueueCommand(command) {
  if (isLeaving) return;
  const generation = queueGeneration;
  commandQueue = commandQueue.then(async () => {
    if (generation === queueGeneration && (await command()) === false) {
      queueGeneration++;
      isLeaving = false;
    }
  }).catch(reportError);
}

function goToNextScan() {
  enqueueCommand(async () => {
    if (!(await review.waitUntilSaved())) return false;
    location.assign(findElement("#next").href);
  });
  isLeaving = true;
}

function lockPage(message) {
  pageClasses.add("locked");
  findElement("#alert span").textContent = message;
  findElement("#alert").hidden = false;
}

// Marks and the selection

const getSelectedRow = () => review.findMark(selected)?.row;
const findRowMark = (row) => review.state.marks.find((mark) => mark.row === row && !mark.merged);

function renderMarks() {
  const { marks, priorMarks } = review.state;
  if (isBlind()) {
    // A drawn mark's number or merged box would reveal what the model found.
    viewer.showMarks(marks.filter((mark) => mark.drawn).map((mark) => ({ ...mark, label: "+", text: "+", shownKind: mark.kind })), []);
  } else {
    const getText = (mark) => (mark.minor && !pageClasses.contains("unfolded") ? "" : `${mark.label}${mark.new ? " new" : ""}`);
    viewer.showMarks(
      marks.filter((mark) => !mark.merged).map((mark) => ({ ...mark, text: getText(mark), shownKind: mark.reportedKind })),
      (priorMarks.length ? priorMarks : storedPriorMarks).map((mark) => ({ ...mark, text: mark.label, shownKind: mark.kind })),
    );
  }
  renderSelection();
}

function renderSelection() {
  const mark = review.findMark(selected);
  for (const element of document.querySelectorAll(":is(#current, #review) [data-row]")) {
    element.classList.toggle("selected", element.dataset.row === String(mark?.row));
  }
  if (!findElement("#lesion-editor")) return;
  Object.assign(findElement("#editor-number"), { textContent: mark?.label ?? "", className: `numeral ${mark?.rowKind ?? ""}` });
  for (const name of ["site", "comment"]) {
    const field = findElement(`#${name}`);
    field.disabled = !selected;
    if (field !== document.activeElement) field.value = review.state.marks.find((other) => other.row === mark?.row && other[name])?.[name] ?? "";
  }
}

function selectMark(mark) {
  selected = mark;
  if (mark?.minor) setUnfolded(true);
  renderSelection();
  findElement("tr.selected")?.scrollIntoView({ block: "nearest" });
  if (mark) viewer.scrollIntoView(mark);
}

function selectFirstUndecided() {
  if (!selected) selectMark(review.state.marks.find((mark) => !mark.decided && !mark.minor && !mark.merged));
}

function moveSelection(rowOffset) {
  const mark = findRowMark((getSelectedRow() ?? -rowOffset) + rowOffset);
  if (mark) selectMark(mark);
}

function setUnfolded(isUnfolded) {
  pageClasses.toggle("unfolded", isUnfolded);
  renderMarks();
}

/** Limit a verdict to the drawn mark in First look, and with Shift to the view of `target`. */
function makeMarkFilter(target, event) {
  if (isBlind()) return (mark) => isSameMark(mark, target);
  return (mark) => !event.shiftKey || mark.aspect === target.aspect;
}

/** Class the selected lesion as `kind`, or confirm the class that is shown. A key then selects the next lesion. */
function giveVerdict(kind, event) {
  const target = review.findMark(selected);
  if (!target) return;
  review.updateLesion(target, (mark) => ({ decided: true, kind: kind ?? (event.shiftKey ? mark.reportedKind : mark.rowKind) }), makeMarkFilter(target, event));
  const next = findRowMark(target.row + 1);
  if (next && !next.minor && event.type === "keydown" && !event.shiftKey && !isBlind()) selectMark(next);
}

async function eraseVerdict(event) {
  const target = review.findMark(selected);
  if (!target) return;
  // Erasing a drawn mark removes its row, so later commands wait for the new rows.
  return review.updateLesion(target, () => ({ decided: false }), makeMarkFilter(target, event));
}

function saveEditorField({ target: field }) {
  const changes = { decided: true, [field.id]: field.id === "site" ? field.value || null : field.value.replace(/\p{Cc}/gu, " ") };
  field.blur();
  enqueueCommand(() => void review.updateLesion(selected, () => changes));
}

// The toolbar

/** Set a toolbar button, or toggle it if `isOn` is undefined, and return its state. */
function setPressed(command, isOn) {
  const button = findElement(`[data-command=${command}]`);
  button.ariaPressed = isOn ?? button.ariaPressed !== "true";
  return button.ariaPressed === "true";
}

function setMarksVisible(isOn) {
  viewerRoot.classList.toggle("unmarked", !setPressed("marks", isOn));
}

function setDrawing(isOn) {
  viewer.setDrawing(setPressed("draw", isOn));
  if (viewer.isDrawing) setMarksVisible(true);
}

function setInverted(isOn) {
  localStorage.inverted = viewerRoot.classList.toggle("inverted", setPressed("invert", isOn));
}

function stepWindow(stepCount) {
  findElement("#window").stepUp(stepCount);
  viewer.setWindow(2 ** findElement("#window").value);
}

function handleArrowKey(directionX, directionY, event) {
  const pixels = viewer.isDrawing && !event.shiftKey ? CURSOR_STEP_PIXELS : PAN_STEP_PIXELS;
  if (viewer.isDrawing) viewer.moveCursor(directionX * pixels, directionY * pixels);
  else viewer.panBy(directionX * pixels, directionY * pixels);
}

function revealMarks() {
  pageClasses.remove("blind");
  renderMarks();
  selectFirstUndecided();
}

async function copyImpression() {
  if (!(await review.waitUntilSaved()) || !findElement("#impression")) return;
  // `navigator.clipboard` is missing on a page that is neither local nor served with TLS.
  getSelection().selectAllChildren(findElement("#impression"));
  if (document.execCommand("copy")) findElement("#copy").textContent = "Copied";
  getSelection().removeAllRanges();
}

async function refreshDeliveries() {
  clearTimeout(deliveryTimer);
  const response = await poll(`${baseUrl}/deliveries`);
  if (response?.redirected) return;
  if (response?.ok) replaceElements(await response.text(), "#delivery-status, #delivery-table");
  clearTimeout(deliveryTimer);
  if (findElement("[data-state=pending]")) deliveryTimer = setTimeout(refreshDeliveries, DELIVERY_POLL_INTERVAL_MS);
}

// Commands and keys

/** Wrap each of `commands` so that it runs in the command queue. */
function makeQueued(commands) {
  return Object.fromEntries(Object.entries(commands).map(([name, run]) => [name, (event) => enqueueCommand(() => run(event))]));
}

const GENERAL_COMMANDS = { help: () => findElement("#keys").showModal(), next: goToNextScan };
const VIEWER_COMMANDS = {
  invert: () => setInverted(),
  marks: () => setMarksVisible(),
  draw: () => setDrawing(),
  stopDrawing: () => setDrawing(false),
  drawAtCursor: () => viewer.isDrawing && viewer.drawAtCursor(),
  switchView: () => viewer.isDrawing && viewer.switchCursorPane(),
  prior: () => findElement("#prior") && (findElement("#prior").hidden = !setPressed("prior")),
  zoomIn: () => viewer.zoomBy(ZOOM_STEP),
  zoomOut: () => viewer.zoomBy(1 / ZOOM_STEP),
  fit: () => viewer.resetViewport(),
  darken: () => stepWindow(-2),
  lighten: () => stepWindow(2),
  left: (event) => handleArrowKey(-1, 0, event),
  right: (event) => handleArrowKey(1, 0, event),
  up: (event) => handleArrowKey(0, -1, event),
  down: (event) => handleArrowKey(0, 1, event),
  reveal: revealMarks,
};
const VERDICT_COMMANDS = makeQueued({
  metastasis: (event) => giveVerdict("metastasis", event),
  equivocal: (event) => giveVerdict("equivocal", event),
  benign: (event) => giveVerdict("benign", event),
  erase: eraseVerdict,
});
const REPORT_COMMANDS = {
  // Not queued: the letters that follow must go to the field, and not run as commands.
  editSite: () => selected && (findElement("#site").focus(), findElement("#site").showPicker?.()),
  editComment: () => findElement("#comment").focus(),
  ...makeQueued({
    selectNext: () => moveSelection(1),
    selectPrevious: () => moveSelection(-1),
    confirm: (event) => giveVerdict(null, event),
    unfold: () => setUnfolded(),
    exclude: () => void review.toggleFlag("excluded"),
    superscan: () => void review.toggleFlag("superscan"),
    sign: () => review.sign(),
    normal: () => review.signAsNormal(() => confirm("Sign as normal? That overrules what is marked as suspicious or equivocal.")),
    copy: copyImpression,
  }),
};

/** No verdict is given before the images are displayed, and nothing is signed while the model's marks are hidden. */
function getAvailableCommands() {
  if (isLeaving) return {};
  if (!viewerRoot) return findElement("#sign") ? { ...GENERAL_COMMANDS, sign: REPORT_COMMANDS.sign } : GENERAL_COMMANDS;
  // A second G, typed before this scan is displayed, would skip it unseen.
  if (!viewer.isReady) return pageClasses.contains("locked") ? GENERAL_COMMANDS : {};
  return { ...GENERAL_COMMANDS, ...VIEWER_COMMANDS, ...VERDICT_COMMANDS, ...(isBlind() ? {} : REPORT_COMMANDS) };
}

const KEY_BINDINGS = {
  j: "selectNext", k: "selectPrevious", c: "confirm", u: "metastasis", e: "equivocal", b: "benign",
  delete: "erase", backspace: "erase", l: "editSite", t: "editComment",
  s: "sign", n: "normal", x: "exclude", g: "next", "?": "help", " ": "reveal",
  d: "draw", escape: "stopDrawing", enter: "drawAtCursor", v: "switchView",
  i: "invert", m: "marks", p: "prior", ",": "darken", ".": "lighten", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fit",
  arrowleft: "left", arrowright: "right", arrowup: "up", arrowdown: "down",
};

document.addEventListener("keydown", (event) => {
  if (event.target.id === "comment") {
    if (event.key === "Enter" || event.key === "Escape") event.target.blur();
    return;
  }
  const name = KEY_BINDINGS[event.key.toLowerCase()];
  const command = getAvailableCommands()[name];
  const isForBrowser =
    event.ctrlKey || event.metaKey || event.altKey || findElement("#keys").open ||
    (name === "reveal" && !isBlind()) ||
    (name === "drawAtCursor" && !viewer.isDrawing) ||
    (event.target.matches("input, select") && event.key.startsWith("Arrow") && !viewer.isDrawing);
  if (isForBrowser) return;
  // A letter typed on the closed list of sites would choose one.
  if (event.target.id === "site" && event.key.length === 1) event.target.blur();
  if (!command) return;
  event.preventDefault();
  // A key that is held down must not class one lesion after another.
  if (!event.repeat || name in VIEWER_COMMANDS) command(event);
});

document.addEventListener("click", (event) => {
  const mark = findRowMark(Number(event.target.closest("tr[data-row]")?.dataset.row));
  if (mark) enqueueCommand(() => void (review.findMark(mark)?.row !== getSelectedRow() && selectMark(mark)));
  const command = getAvailableCommands()[event.target.closest("[data-command]")?.dataset.command];
  if (command) event.preventDefault();
  command?.(event);
});

// The page's own styles would paste as near-white text on a white report.
document.addEventListener("copy", (event) => {
  if (event.target.id === "comment") return;
  event.clipboardData.setData("text/plain", getSelection().toString());
  event.preventDefault();
});

addEventListener("beforeunload", (event) => review.hasUnsavedChanges && event.preventDefault());
addEventListener("pageshow", (event) => event.persisted && location.reload());

/** Fetch a study's pixels into `container`, and return the marks that came with them. */
async function loadStudy(container, path, { isPrior }) {
  try {
    const study = await requestJson(`${baseUrl}/${path}`);
    viewer.addStudy(container, study, { isPrior });
    return study.marks;
  } catch (error) {
    container.replaceChildren(createElement("p", "empty", error.message));
    if (!isPrior) lockPage(error.message);
    return [];
  }
}

if (findElement("[data-state=pending]")) refreshDeliveries();
if (viewerRoot) {
  setInverted(localStorage.inverted === "true");
  findElement("#window").addEventListener("input", () => stepWindow(0));
  findElement("#lesion-editor").addEventListener("change", saveEditorField);
  await loadStudy(findElement("#current"), `pixels?inputs=${viewVersion}`, { isPrior: false });
  renderMarks();
  if (!isBlind()) selectFirstUndecided();
  if (findElement("#prior")) {
    storedPriorMarks = await loadStudy(findElement("#prior"), `prior?result_count=${resultCount}`, { isPrior: true });
    renderMarks();
  }
}

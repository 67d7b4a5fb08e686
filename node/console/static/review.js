// Sends the review's changes to the node one at a time. The page shows only what the node has saved.

import { requestJson } from "./http.js";

export function isSameMark(a, b) {
  return a.aspect === b.aspect && String(a.box) === String(b.box);
}

export class Review {
  #queue = Promise.resolve(true);
  #pendingCount = 0;
  #failed = false;

  /** `listener` has `onSaved(response)`, `onFailed(message)` and `onBusy(isBusy)`. */
  constructor(baseUrl, state, listener) {
    this.baseUrl = baseUrl;
    this.state = state;
    this.listener = listener;
  }

  get hasUnsavedChanges() {
    return this.#pendingCount > 0 && !this.#failed;
  }

  /** Resolves once the changes so far are saved: to false if the last of them failed or was declined. */
  async waitUntilSaved() {
    return this.#pendingCount > 0 ? this.#queue : true;
  }

  /** Return the saved mark with the view and box of `mark`. */
  findMark(mark) {
    return this.state.marks.find((candidate) => mark && isSameMark(candidate, mark));
  }

  /** Update the marks of `target`'s lesion that pass `filter`. `getChanges(mark)` returns the fields to set. */
  updateLesion(target, getChanges, filter = () => true) {
    return this.#enqueue("verdicts", (marks) => {
      const row = this.findMark(target)?.row;
      return { marks: marks.map((mark) => (mark.row === row && filter(mark) ? { ...mark, ...getChanges(mark) } : mark)) };
    });
  }

  addDrawnMark(aspect, box) {
    return this.#enqueue("verdicts", (marks) => ({ marks: [...marks, { aspect, box, kind: "metastasis", decided: true }] }));
  }

  /** `flag` is "excluded" or "superscan". */
  toggleFlag(flag) {
    return this.#enqueue("verdicts", (marks) => ({ marks, [flag]: !this.state[flag] }));
  }

  sign() {
    return this.#enqueue("signature", (marks) => ({ marks }));
  }

  /** `confirmOverrule()` is asked if a suspicious mark, a reader's equivocal one or the superscan flag would go. */
  signAsNormal(confirmOverrule) {
    return this.#enqueue("signature", (marks) => {
      const overrules = this.state.superscan || marks.some((mark) => mark.kind === "metastasis" || (mark.decided && mark.kind !== "benign"));
      if (overrules && !confirmOverrule()) return null;
      return { marks: marks.map((mark) => ({ ...mark, kind: "benign", decided: true })), superscan: false };
    });
  }

  /** `buildRequest(marks)` is called after all earlier changes are saved, and returns null to send nothing. */
  #enqueue(path, buildRequest) {
    this.listener.onBusy(++this.#pendingCount > 0);
    this.#queue = this.#queue
      .then(() => !this.#failed && (path !== "signature" || this.state.signable) && this.#post(path, buildRequest(this.state.marks)))
      .catch((error) => {
        // Every later change would build on one that was not saved.
        this.#failed = true;
        this.listener.onFailed(error.message);
        return false;
      })
      .finally(() => this.listener.onBusy(--this.#pendingCount > 0));
    return this.#queue;
  }

  async #post(path, request) {
    if (!request) return false;
    const marks = request.marks.filter((mark) => mark.decided).map(({ aspect, box, kind, site, comment }) => ({ aspect, box, kind, site, comment }));
    const response = await requestJson(`${this.baseUrl}/${path}`, { ...request, marks, version: this.state.version });
    this.state = response.state;
    this.listener.onSaved(response);
    return true;
  }
}

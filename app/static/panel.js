// Where an answer appears. Each mode has a panel of its own, so its answer outlasts a switch.

import { byId, span } from "./dom.js";

class Panel {
  running; // the AbortController of its open request

  constructor(mode) {
    this.element = byId(mode);
    this.element.prepend(byId("answer").content.cloneNode(true));
    for (const name of ["error", "status", "columns", "list", "verdict"]) {
      this[name] = this.element.querySelector(`.${name}`);
    }
  }

  show(headings, rows, ...notes) {
    this.columns.replaceChildren(...headings.map((heading) => span("", heading)));
    this.list.replaceChildren(...rows);
    this.list.role = this.list.ariaLabel = null;
    this.verdict.replaceChildren(...notes.filter(Boolean).flatMap((note) => [" ", note]).slice(1));
  }

  showError({ message }) {
    this.error.textContent = message;
    this.error.scrollIntoView({ block: "nearest" });
  }
}

export const panels = { rank: new Panel("rank"), generate: new Panel("generate") };

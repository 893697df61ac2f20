// Which rows of the list are ticked, and the bar that settles them together.

import { buttonsForSeveral } from "./actions.js";
import { byId, fill, h } from "./dom.js";
import { counted, number } from "./words.js";

/** Only a row that the filters show stays ticked, so nothing out of sight is settled. */
export class Ticks {
  #ticked = new Set(); // Indexes.
  #offered = [];
  #data;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("calls-settled", () => this.clear());
  }

  /** `rows` are those that the filters show. */
  offer(rows, data) {
    [this.#offered, this.#data] = [rows.filter(canTick), data];
    this.#ticked = new Set(this.#offered.map(({ index }) => index).filter((index) => this.#ticked.has(index)));
    this.#drawBar();
  }

  has({ index }) {
    return this.#ticked.has(index);
  }

  set(calls, ticked) {
    for (const { index } of calls.filter(canTick)) this.#ticked[ticked ? "add" : "delete"](index);
    this.#drawBar();
    this.#onChange();
  }

  clear() {
    this.set(this.#offered, false);
  }

  toggleAll() {
    this.set(this.#offered, this.#ticked.size < this.#offered.length);
  }

  #drawBar() {
    const bar = byId("ticked");
    bar.hidden = !this.#offered.length;
    if (bar.hidden) return fill(bar);
    const rows = this.#offered.filter((call) => this.has(call));
    // A call has several rows if its script started over, or if rows share a key.
    const calls = [...new Map(rows.map((call) => [call.call, call])).values()];
    const all = rows.length === this.#offered.length;
    const label = all ? "Select none" : `Select ${counted(this.#offered.length, "call")} to settle`;
    const needsAnswers = calls.some(({ can }) => can.includes("answer"));
    fill(
      bar,
      h("button", { onclick: () => this.toggleAll(), "data-key": "all" }, label),
      h("span.muted", { role: "status" }, rows.length ? `${number(rows.length)} selected` : "Or tick rows: Space ticks the open one."),
      buttonsForSeveral(calls, this.#data),
      needsAnswers && h("span.muted", {}, "An answer belongs to one call: open it to give one."),
    );
  }
}

export const canTick = ({ can }) => can?.some((action) => action !== "answer") ?? false;

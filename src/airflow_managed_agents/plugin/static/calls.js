// The list of a try's calls, and its filters. Only the rows in view are in the document.

import { byId, fill, h } from "./dom.js";
import { STATES, counted, duration, number, stateOf } from "./words.js";

const ROW = 28;
const SPARE_ROWS = 8;

export class CallList {
  #box = byId("calls");
  #all = [];
  #rows = [];
  #state = null;
  #selected = null;
  #shown;
  #extent;
  #onSelect;

  /** `onSelect` gets the call that is selected, or null. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
    this.#box.addEventListener("scroll", () => this.#draw());
    this.#box.addEventListener("keydown", (event) => this.#onKey(event));
    // Not on click: a running task's rows are redrawn between the press and the release.
    this.#box.addEventListener("pointerdown", ({ target }) => {
      const row = target.closest(".row");
      if (row) this.select(this.#rows[row.getAttribute("aria-posinset") - 1]);
    });
    new ResizeObserver(() => this.#draw()).observe(this.#box);
    for (const id of ["tool", "search"]) byId(id).addEventListener("input", () => this.#refilter());
  }

  show(shown, calls, extent) {
    if (shown.number !== this.#shown?.number) {
      this.select(null);
      this.#box.scrollTop = 0;
    }
    const box = this.#box;
    const atEnd = box.scrollTop > 0 && box.scrollTop + box.clientHeight >= box.scrollHeight - ROW;
    [this.#shown, this.#extent] = [shown, extent];
    this.#all = calls.toSorted((a, b) => a.number - b.number);
    const tools = ["", ...shown.agents.map(({ tool }) => tool)];
    const menu = byId("tool");
    if (String(tools) !== String([...menu.options].map(({ value }) => value))) {
      fill(menu, tools.map((value) => h("option", { value }, value || "All agents")));
    }
    this.#filter();
    if (atEnd) box.scrollTop = box.scrollHeight;
  }

  /** Select a call and scroll to it, lifting any filter that hides it. */
  select(call, { centre = false } = {}) {
    this.#selected = call?.index ?? null;
    if (call && this.#position() < 0) {
      this.#state = null;
      byId("tool").value = byId("search").value = "";
      this.#filter();
    }
    if (call) {
      const top = this.#position() * ROW;
      const { scrollTop, clientHeight } = this.#box;
      const nearest = Math.min(top, Math.max(scrollTop, top + ROW - clientHeight));
      this.#box.scrollTop = centre ? top - clientHeight / 2 : nearest;
    }
    this.#draw();
    this.#onSelect(call ?? null);
  }

  #position() {
    return this.#rows.findIndex(({ index }) => index === this.#selected);
  }

  #refilter() {
    this.#box.scrollTop = 0;
    this.#filter();
  }

  #filter() {
    const tool = byId("tool").value;
    const text = byId("search").value.trim().toLowerCase();
    const words = (call) => [`#${call.number}`, call.prompt, call.error, call.key, call.request_id, call.call].join("\n");
    const found = this.#all.filter(
      (call) => (!tool || call.tool === tool) && (!text || words(call).toLowerCase().includes(text)),
    );
    this.#rows = found.filter(({ state }) => !this.#state || state === this.#state);

    const chip = (state, label, count) => {
      const onclick = () => {
        this.#state = this.#state === state ? null : state;
        this.#refilter();
      };
      const attributes = { onclick, "aria-pressed": String(this.#state === state), "data-key": label };
      return h(state ? `button.dot.${state}` : "button", attributes, `${label} ${number(count)}`);
    };
    const chips = Object.entries(STATES)
      .filter(([state]) => this.#shown.totals[state] || state === this.#state)
      .map(([state, label]) => chip(state, label, found.filter((call) => call.state === state).length));
    fill(byId("states"), chip(null, "All", found.length), chips);
    const narrowed = this.#rows.length < this.#all.length;
    byId("count").textContent = narrowed ? `${number(this.#rows.length)} of ${counted(this.#all.length, "call")}` : "";
    this.#draw();
  }

  #draw() {
    const box = this.#box;
    box.firstElementChild.style.height = `${this.#rows.length * ROW}px`;
    const first = Math.max(0, Math.floor(box.scrollTop / ROW) - SPARE_ROWS);
    const visible = this.#rows.slice(first, first + Math.ceil(box.clientHeight / ROW) + 2 * SPARE_ROWS);
    const none = h("p.muted", {}, this.#all.length ? "No call matches the filters." : "No calls in this try.");
    fill(box.firstElementChild, visible.length ? visible.map((call, offset) => this.#row(call, first + offset)) : none);
    if (visible.some(({ index }) => index === this.#selected)) {
      box.setAttribute("aria-activedescendant", `call-${this.#selected}`);
    } else {
      box.removeAttribute("aria-activedescendant");
    }
  }

  #row(call, position) {
    const [from, to] = this.#extent(call);
    const bar = h("i");
    Object.assign(bar.style, { left: `min(${from * 100}%, 100% - 3px)`, width: `${(to - from) * 100}%` });
    const cost = call.state === "replayed" ? "span.figure.muted" : "span.figure";
    const row = h(
      `div.row.${call.state}`,
      {
        id: `call-${call.index}`,
        role: "option",
        "aria-selected": String(call.index === this.#selected),
        "aria-posinset": position + 1,
        "aria-setsize": this.#rows.length,
      },
      h("span.figure.muted", {}, String(call.number)),
      h("span.state", {}, stateOf(call, this.#shown.outcome === "running")),
      h("span", {}, call.tool),
      h(call.error ? "span.toned" : "span", {}, call.error ?? call.prompt ?? call.request_id),
      h("span.track", {}, bar),
      h(cost, {}, call.seconds ? duration(call.seconds) : "–"),
      h(cost, {}, call.tokens ? number(call.tokens) : "–"),
    );
    row.style.top = `${position * ROW}px`;
    return row;
  }

  #onKey(event) {
    const [at, last] = [this.#position(), this.#rows.length - 1];
    const page = Math.floor(this.#box.clientHeight / ROW);
    const moves = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + page, PageUp: at - page, Home: 0, End: last };
    if (event.key in moves && last >= 0) this.select(this.#rows[Math.max(0, Math.min(moves[event.key], last))]);
    else if (event.key === "Escape") this.select(null);
    else return;
    event.preventDefault();
  }
}

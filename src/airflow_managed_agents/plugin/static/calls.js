// The list of a try's calls, and its filters. Only the rows in view are in the document.

import { search } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { Ticks, canTick } from "./ticks.js";
import { STATES, WAITS_FOR, counted, duration, number, stateOf } from "./words.js";

const ROW = 28;
const SPARE_ROWS = 8;
const TYPING_PAUSE = 150;

export class CallList {
  #box = byId("calls");
  #all = [];
  #rows = [];
  #state = null;
  #selected = null;
  #found = null; // The indexes that the search has found, or null if there is none.
  #searching = null;
  #ticks = new Ticks(() => this.#draw());
  #lastTicked = null;
  #data;
  #shown;
  #extent;
  #onSelect;

  /** `onSelect` gets the call that is selected, or null. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
    this.#box.addEventListener("scroll", () => this.#draw());
    this.#box.addEventListener("keydown", (event) => this.#onKey(event));
    // Not on click: a running task's rows are redrawn between the press and the release.
    this.#box.addEventListener("pointerdown", ({ target, shiftKey }) => {
      const call = this.#rows[target.closest(".row")?.getAttribute("aria-posinset") - 1];
      if (call && canTick(call) && target.closest(".tick")) this.#tick(call, shiftKey);
      else if (call) this.select(call);
    });
    new ResizeObserver(() => this.#draw()).observe(this.#box);
    for (const id of ["tool", "row"]) byId(id).addEventListener("input", () => this.#refilter());
    byId("search").addEventListener("input", () => this.search(() => (this.#box.scrollTop = 0)));
  }

  /** The list has only a line of each text, so the server searches. `onFirstResult` is called before it is drawn. */
  async search(onFirstResult) {
    const text = byId("search").value.trim();
    const before = this.#searching;
    // A running try's calls that were searched are not searched again, unless they have changed.
    const goesOn = before?.text === text && before.number === this.#shown.number && this.#shown.outcome === "running";
    if (goesOn && !before.done) return;
    const { number: tryNumber, revision } = this.#shown;
    const request = (this.#searching = { text, number: tryNumber, revision, done: !text });
    const [since, found] = goesOn ? [before.revision, this.#found] : [0, text ? new Set() : null];
    if (text) await new Promise((resolve) => setTimeout(resolve, TYPING_PAUSE));
    try {
      for (let start = 0; start !== null && request === this.#searching; ) {
        const stretch = text ? await search(tryNumber, { text, start, since }) : { found: [], lack: [], next: null };
        if (request !== this.#searching) return;
        for (const index of stretch.found) found.add(index);
        for (const index of stretch.lack) found.delete(index);
        if (!start) onFirstResult?.();
        [this.#found, start, request.done] = [found, stretch.next, stretch.next === null];
        this.#filter();
      }
    } catch (error) {
      if (request !== this.#searching) return;
      this.#searching = null;
      byId("count").textContent = `The search failed. ${error.message}`;
    }
  }

  show(data, calls, extent) {
    const { shown } = data;
    if (shown.number !== this.#shown?.number) {
      this.#ticks.clear();
      byId("row").value = ""; // A row may have another number in another try.
      this.select(null);
      this.#box.scrollTop = 0;
    }
    const box = this.#box;
    const atEnd = box.scrollTop > 0 && box.scrollTop + box.clientHeight >= box.scrollHeight - ROW;
    [this.#data, this.#shown, this.#extent] = [data, shown, extent];
    byId("row").parentElement.hidden = !shown.rows;
    box.parentElement.classList.toggle("ticks", calls.some(canTick));
    this.#all = calls.toSorted((a, b) => a.number - b.number);
    const tools = ["", ...shown.agents.filter(({ is_model }) => !is_model).map(({ tool }) => tool)];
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
      this.#liftFilters();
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

  /** List only the calls of a table's row, and open the last. */
  showRow(row) {
    this.#liftFilters();
    byId("row").value = row;
    this.#refilter();
    this.select(this.#rows.at(-1));
    this.#box.focus();
  }

  #liftFilters() {
    this.#state = this.#found = this.#searching = null;
    byId("tool").value = byId("row").value = byId("search").value = "";
  }

  #position() {
    return this.#rows.findIndex(({ index }) => index === this.#selected);
  }

  /** With `range`, the rows back to the one that was last ticked follow suit. */
  #tick(call, range) {
    const [here, there] = [call.index, this.#lastTicked].map((at) => this.#rows.findIndex(({ index }) => index === at));
    const calls = range && there >= 0 ? this.#rows.slice(Math.min(here, there), Math.max(here, there) + 1) : [call];
    this.#lastTicked = call.index;
    this.#ticks.set(calls, !this.#ticks.has(call));
  }

  #refilter() {
    this.#box.scrollTop = 0;
    this.#filter();
  }

  #filter() {
    const [tool, row] = [byId("tool").value, Number(byId("row").value)];
    const isWanted = (call) => (!tool || call.tool === tool) && (!row || call.row === row);
    const found = this.#all.filter((call) => isWanted(call) && (this.#found?.has(call.index) ?? true));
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
      .filter(([state]) => this.#shown.states[state] || state === this.#state)
      .map(([state, label]) => chip(state, label, found.filter((call) => call.state === state).length));
    fill(byId("states"), chip(null, "All", found.length), chips);
    const narrowed = this.#rows.length < this.#all.length;
    const count = `${number(this.#rows.length)} of ${counted(this.#all.length, "call")}`;
    byId("count").textContent = this.#searching?.done === false ? `${count} so far. Searching…` : narrowed ? count : "";
    this.#ticks.offer(this.#rows, this.#data);
    this.#draw();
  }

  #draw() {
    const box = this.#box;
    box.firstElementChild.style.height = `${this.#rows.length * ROW}px`;
    const first = Math.max(0, Math.floor(box.scrollTop / ROW) - SPARE_ROWS);
    const visible = this.#rows.slice(first, first + Math.ceil(box.clientHeight / ROW) + 2 * SPARE_ROWS);
    const call = this.#shown?.notes.length ? "listed call" : "call";
    const none = h("p.muted", {}, this.#all.length ? `No ${call} matches the filters.` : `No ${call}s in this try.`);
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
    const item = call.prompt ?? call.key ?? call.request_id;
    const aside = call.state === "probe" ? "Not the script's call" : call.sends && `${number(call.sends)} sends`;
    const run = call.told_to_stop ? "Run told to stop" : call.state === "waiting" && WAITS_FOR[call.waits_for];
    const inRow = call.row && `Row ${number(call.row)}`;
    const said = (text, kind) => text && h(kind, { title: text }, text);
    const row = h(
      `div.row.${call.state}`,
      {
        id: `call-${call.index}`,
        role: "option",
        "aria-selected": String(call.index === this.#selected),
        "aria-checked": canTick(call) && String(this.#ticks.has(call)),
        "aria-posinset": position + 1,
        "aria-setsize": this.#rows.length,
      },
      h("span.tick", { "aria-hidden": "true" }),
      h("span.figure.muted", {}, String(call.number)),
      h("span.state", {}, stateOf(call, this.#shown)),
      h("span", { title: call.tool }, call.tool),
      h("span.said", {}, ...[inRow, aside, run].map((text) => said(text, "small.muted")), said(item, "span"), said(call.error, "span.toned")),
      h("span.track", {}, bar),
      h(cost, {}, call.seconds ? duration(call.seconds) : "–"),
      h(cost, {}, call.tokens ? number(call.tokens) : "–"),
    );
    row.style.top = `${position * ROW}px`;
    return row;
  }

  #onKey(event) {
    const [at, last] = [this.#position(), this.#rows.length - 1];
    if (event.key === " " && at >= 0 && canTick(this.#rows[at])) {
      this.#tick(this.#rows[at], event.shiftKey);
      return event.preventDefault();
    }
    const page = Math.floor(this.#box.clientHeight / ROW);
    const moves = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + page, PageUp: at - page, Home: 0, End: last };
    if (!(event.key in moves) || last < 0) return;
    this.select(this.#rows[Math.max(0, Math.min(moves[event.key], last))]);
    event.preventDefault();
  }
}

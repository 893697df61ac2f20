// A row for each agent: its totals, and its calls along the try's time. Drawn on a canvas, to suit any number.

import { byId, fill, h } from "./dom.js";
import { STATES, duration, number } from "./words.js";

const MODES = { replayable: "replayable", at_most_once: "at most once" };
const AS_REPLAYED = Object.fromEntries(["reattached", "from_cache", "from_ledger", "settled"].map((state) => [state, "replayed"]));
const SAME_COLOUR = { ...AS_REPLAYED, waiting: "in_flight", held: "unknown", gave_up: "rejected" };
const MUTED = ["not_sent", "cancelled", "throttled", "probe"];
const MOST_TRACKS = 8;
const NEEDS_ATTENTION = ["rejected", "gave_up", "failed", "held", "unknown"];
const HEADINGS = { sent: "Made", resent: "Resent" };
const COUNTS = ["sent", "reattached", "replayed", "from_cache", "from_ledger", "rejected", "failed", "throttled", "resent", "gave_up"];

let lanes = [];

/** `extent(call)` gives a call's start and end as shares of `span` seconds. */
export function showAgents(agents, calls, { span, extent }, onPick) {
  const states = COUNTS.filter((state) => agents.some(({ totals }) => totals[state]));
  const axis = h("span.axis", {}, h("span", {}, "Timeline"), h("span", {}, duration(span)));
  const headings = [...states.map((state) => HEADINGS[state] ?? STATES[state]), "Tokens", "Time"];
  const figures = headings.map((text) => h("th.figure", {}, text));
  lanes = [];
  const rows = agents.map(({ tool, platform, agent, mode, is_model, totals }) => {
    const bars = pack(calls.filter((call) => call.tool === tool), extent);
    const canvas = h("canvas", { "aria-hidden": "true", onclick: (event) => pick(event, bars, onPick) });
    lanes.push({ canvas, bars });
    const kind = is_model ? "writes the scripts" : [platform, MODES[mode]].filter(Boolean).join(" · ");
    const about = h("small", { title: [agent, kind].filter(Boolean).join("\n") }, kind);
    const count = (state) => h(`td.figure.${totals[state] ? `toned.${state}` : "muted"}`, {}, number(totals[state]));
    return h(
      "tr",
      {},
      h("th", { scope: "row" }, is_model ? "Model's turns" : tool, about),
      h("td.lane", {}, !is_model && canvas),
      states.map(count),
      h("td.figure", {}, totals.tokens ? number(totals.tokens) : "–"),
      h("td.figure", {}, duration(totals.seconds)),
    );
  });
  fill(byId("agents"), h("thead", {}, h("tr", {}, h("th", {}, "Agent"), h("th", {}, axis), figures)), h("tbody", {}, rows));
  drawLanes();
}

/** Put calls that overlap on different tracks, as far as there is room. `top` and `height` are shares too. */
function pack(calls, extent) {
  const freeAt = [];
  const bars = calls.map((call) => {
    const [from, to] = extent(call);
    let track = freeAt.findIndex((time) => time <= from);
    if (track < 0) track = freeAt.length < MOST_TRACKS ? freeAt.length : freeAt.indexOf(Math.min(...freeAt));
    freeAt[track] = to;
    return { call, from, to, track };
  });
  const height = 1 / Math.max(freeAt.length, 2);
  const margin = (1 - height * freeAt.length) / 2;
  for (const bar of bars) Object.assign(bar, { height, top: margin + bar.track * height });
  // Drawn last, one failure among thousands of calls stays visible.
  return bars.sort((a, b) => NEEDS_ATTENTION.indexOf(a.call.state) - NEEDS_ATTENTION.indexOf(b.call.state));
}

export function drawLanes() {
  const style = getComputedStyle(document.documentElement);
  const colour = (state) => style.getPropertyValue(`--${MUTED.includes(state) ? "muted" : (SAME_COLOUR[state] ?? state)}`);
  const colours = Object.fromEntries(Object.keys(STATES).map((state) => [state, colour(state)]));
  for (const { canvas, bars } of lanes) {
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    for (const bar of bars) {
      const length = Math.max((bar.to - bar.from) * width - 1, 3);
      pen.fillStyle = colours[bar.call.state];
      pen.fillRect(Math.min(bar.from * width, width - length), bar.top * height + 0.5, length, bar.height * height - 1);
    }
  }
}

function pick({ offsetX, offsetY, target }, bars, onPick) {
  const [x, y] = [offsetX / target.clientWidth, offsetY / target.clientHeight];
  const slack = 4 / target.clientWidth;
  const here = bars.filter((bar) => bar.from - slack <= x && x <= bar.to + slack);
  const bar = here.findLast(({ top, height }) => top <= y && y <= top + height) ?? here.at(-1);
  if (bar) onPick(bar.call);
}

// A try's scripts, with the line that each one failed on.

import { byId, fill, h } from "./dom.js";

const OUTCOMES = { returned: "returned", raised: "raised an exception", halted: "was stopped" };

let drawn = null;
let sources = [];

// A decorated function's script ends with the helpers and constants that it uses, each from a place of its own.
export function placeOf(script, line) {
  const [file, number] = script.excerpted[line] ?? [script.filename, line + script.first_line - 1];
  return { file, number, inWords: `${number} of ${file.split("/").at(-1)}` };
}

export function showScripts(scripts) {
  // Redrawing would lose the reader's place.
  if (drawn === (drawn = JSON.stringify(scripts))) return;
  sources = [];
  const cards = scripts.map((script, position) => {
    const source = h("div.source", { tabindex: 0, role: "group", "aria-label": "Source" });
    const firstExcerpt = Number(Object.keys(script.excerpted)[0] ?? Infinity);
    script.source.trimEnd().split("\n").forEach((text, offset) => {
      const kind = offset + 1 === script.failing_line ? "code.failing" : "code";
      const added = offset + 2 >= firstExcerpt && !script.excerpted[offset + 1];
      source.append(h(kind, { "data-line": added ? "" : placeOf(script, offset + 1).number }, text));
    });
    sources.push(source);
    const place = script.failing_line && placeOf(script, script.failing_line);
    const line = place && ` at line ${place.file === script.filename ? place.number : place.inWords}`;
    const title = h("b", {}, scripts.length > 1 ? `Script ${position + 1} of ${scripts.length}` : "Script");
    const file = !/^script( \d+)?$/.test(script.filename) && script.filename;
    const outcome = script.max_failures === null ? OUTCOMES[script.outcome] : "went past max_failures";
    const about = [file, script.per_row && "once for each row", outcome && outcome + (line || "")];
    const summary = h("summary", {}, title, h("span.muted", {}, about.map((text) => text && ` · ${text}`)));
    const ontoggle = () => scrollTo(source, source.querySelector(".failing"));
    const open = position === scripts.length - 1 && "";
    return h("details.card", { open, ontoggle, "data-key": `${position}/${open}` }, summary, source);
  });
  fill(byId("scripts"), cards);
}

export function markLine(script, line) {
  markCalledLine({ script, line });
  sources[script].parentElement.open = true;
  sources[script].focus();
}

export function markCalledLine(call) {
  byId("scripts").querySelector(".called")?.classList.remove("called");
  const source = sources[call?.script];
  const line = source?.children[call.line - 1];
  line?.classList.add("called");
  scrollTo(source, line);
}

export function revealFailingLine() {
  const source = sources.at(-1);
  source.parentElement.open = true;
  scrollTo(source, source.querySelector(".failing"));
  source.focus();
}

function scrollTo(source, line) {
  if (line) source.scrollTop = line.offsetTop - source.clientHeight / 2;
}

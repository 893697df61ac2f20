// A try's scripts, with the line that each one failed on.

import { byId, fill, h } from "./dom.js";

const OUTCOMES = { returned: "returned", raised: "raised an exception", halted: "was stopped" };

let drawn = null;
let sources = [];

export function showScripts(scripts) {
  // Redrawing would lose the reader's place.
  if (drawn === (drawn = JSON.stringify(scripts))) return;
  sources = [];
  const cards = scripts.map((script, position) => {
    const source = h("div.source", { tabindex: 0, role: "group", "aria-label": "Source" });
    script.source.trimEnd().split("\n").forEach((text, offset) => {
      const kind = offset + 1 === script.failing_line ? "code.failing" : "code";
      source.append(h(kind, { "data-line": script.first_line + offset }, text));
    });
    sources.push(source);
    const line = script.failing_line && ` at line ${script.failing_line + script.first_line - 1}`;
    const title = h("b", {}, scripts.length > 1 ? `Script ${position + 1} of ${scripts.length}` : "Script");
    const file = !/^script( \d+)?$/.test(script.filename) && script.filename;
    const outcome = script.max_failures === null ? OUTCOMES[script.outcome] : "went past max_failures";
    const about = [file, outcome && outcome + (line || "")];
    const summary = h("summary", {}, title, h("span.muted", {}, about.map((text) => text && ` · ${text}`)));
    const ontoggle = () => scrollTo(source, source.querySelector(".failing"));
    const open = position === scripts.length - 1 && "";
    return h("details.card", { open, ontoggle, "data-key": `${position}/${open}` }, summary, source);
  });
  fill(byId("scripts"), cards);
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

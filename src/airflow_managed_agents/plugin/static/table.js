// A table's rows in one try: their counts, and those that failed.

import { byId, fill, h } from "./dom.js";
import { markLine, placeOf } from "./scripts.js";
import { counted, number } from "./words.js";

const SHARES = ["succeeded", "skipped", "failed"];

/** `onPick` gets the number of a row whose calls are wanted. */
export function showTable({ rows, failed_rows: failed, scripts, notes }, onPick) {
  byId("table").hidden = !rows;
  fill(byId("unlisted"), notes.map((text) => h("p.muted", {}, text)));
  if (!rows) return;
  const share = (outcome) => {
    const part = h(`i.${outcome}`);
    part.style.width = `${(100 * rows[outcome]) / rows.total}%`;
    return rows[outcome] > 0 && part;
  };
  const [script, position] = [scripts.at(-1), scripts.length - 1];
  const link = (key, text, onclick) => h("button.link", { onclick, "data-key": key }, text);
  const line = ({ row, where, error, line, calls }) =>
    h(
      "tr",
      {},
      h("th.figure", { scope: "row" }, number(row)),
      h("td.place", { title: where }, where?.split("/").at(-1)),
      h("td.error", { title: error }, error.split("\n")[0]),
      h("td", {}, line && script && link(`line-${row}`, `Line ${placeOf(script, line).number}`, () => markLine(position, line))),
      h("td", {}, calls ? link(`calls-${row}`, counted(calls, "call"), () => onPick(row)) : h("span.muted", {}, "None")),
    );
  const headings = [h("th.figure", {}, "Failed row"), ["Place", "Error", "Script", "Calls"].map((text) => h("th", {}, text))];
  const list = h("table", { "aria-label": "Failed rows" }, h("thead", {}, h("tr", {}, ...headings)), h("tbody", {}, failed.map(line)));
  const more = `The first ${number(failed.length)} of ${counted(rows.failed, "failed row")}. \`managed-agents show --all\` lists more.`;
  fill(
    byId("table"),
    h("div.bar", {}, h("h2", {}, rows.in_words), h("span.shares", { "aria-hidden": "true" }, SHARES.map(share))),
    failed.length > 0 && h("div.scrolls", { tabindex: 0, "data-key": "failed" }, list),
    rows.failed > failed.length && h("p.muted", {}, more),
  );
}

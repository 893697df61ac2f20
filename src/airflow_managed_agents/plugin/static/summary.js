// The top of the page: what happened, what it cost, and what the next try will do.

import { resetButton, settleButtons } from "./actions.js";
import { byId, fill, folded, h } from "./dom.js";
import { OUTCOMES, counted, duration, goesOn, number } from "./words.js";

export function showSummary(data, onFindFailure) {
  showVerdict(data, onFindFailure);
  showTotals(data);
  const more = data.unknown_count - data.unknown.length;
  const moreHolds = data.hold_count - data.holds.length;
  fill(
    byId("unknown"),
    data.unknown.map((call) => unknownOutcome(call, data)),
    more > 0 && h("p.muted", {}, `The outcome of ${counted(more, "more call")} is unknown. Filter the list to see them, or to settle several at once.`),
    data.holds.map((hold) => heldCall(hold, data)),
    moreHolds > 0 && h("p.muted", {}, `And ${number(moreHolds)} more. \`managed-agents show --all\` lists them.`),
  );
  const hasJournal = data.damage.length || data.tries.some((one) => one.durable);
  fill(byId("footer"), hasJournal && resetButton(data));
}

function showVerdict(data, onFindFailure) {
  const last = data.tries.at(-1);
  const running = goesOn(last);
  const awaitedAPerson = last?.states.settled > 0;
  const goOn = data.at_rest ? "Clear the task to go on." : "The next try is about to start.";
  let [tone, title] = last ? [last.outcome, `Try ${last.number} ${OUTCOMES[last.outcome]}`] : [];
  let text = last?.error?.split("\n")[0];
  if (last?.outcome === "interrupted") text = "It recorded no end: its worker was killed or lost.";
  if (last?.outcome === "paused") {
    text = data.at_rest
      ? "The model's script was not approved, so it did not run."
      : "The model has written a script, which runs once a person approves it in the task's Required Action tab.";
  }
  if (last?.never_woke) [text] = last.deferral;
  if (running) {
    const now = last.outcome === "deferred" ? last.deferral[0] : last.progress;
    text = `${now ?? `${counted(last.states.in_flight ?? 0, "call")} in flight.`} This page follows the task.`;
  }
  if (data.damage.length) {
    [tone, title] = ["bad", "The record is damaged"];
    text = data.damage.slice(0, 3).join("; ") + (data.damage.length > 3 ? "; and more." : ".");
  } else if (data.unknown_count) {
    [tone, title] = ["unknown", `The outcome of ${counted(data.unknown_count, "call")} is unknown`];
    text = "Look in the system that the agent changes, settle each call below, then clear the task.";
  } else if (data.hold_count) {
    [tone, title] = ["held", "A new at-most-once call is held"];
    text = "It may repeat a recorded call. If so, undo the edit. If not, release each call below. Then clear the task.";
  } else if (data.just_given_up && !running && last.outcome !== "succeeded") {
    [tone, title] = ["replayed", `${counted(data.just_given_up, "call")} ${data.just_given_up === 1 ? "is" : "are"} given up`];
    text = `The script must catch AgentFailed. ${goOn}`;
  } else if ((awaitedAPerson || last?.states.held) && !running && last.outcome !== "succeeded") {
    [tone, title] = ["replayed", last.states.held ? "Nothing is held any more" : "Every call is settled"];
    text = goOn;
  }
  const failed = last && (last.states.failed ?? 0) + (last.states.rejected ?? 0) + (last.states.gave_up ?? 0);
  const where = last?.failed_call ? "Show the call that failed" : last?.failing_line && "Show the failing line";
  const find = where && h("button.link", { onclick: onFindFailure, "data-key": "find" }, where);
  const unrecorded = last && last.number < data.try_number;
  byId("verdict").className = `card ${tone}`;
  fill(
    byId("verdict"),
    h("h1", {}, title),
    text && h("p", {}, text.length > 300 ? `${text.slice(0, 300)}…` : text, " ", tone === "failed" && find),
    tone === "failed" && last.cause && h("p", {}, last.cause),
    tone === "failed" && last.wait && h("p", {}, last.wait),
    last?.rows && !(running && last.progress) && h("p", {}, last.rows.in_words),
    tone === "succeeded" && failed && !last.rows && h("p", {}, `The script caught ${counted(failed, "rejected or failed call")}.`),
    unrecorded && h("p", {}, `Try ${data.try_number} (${data.state ?? "no state"}) has recorded nothing.`),
    data.next_try && h("p", {}, h("b", {}, "Next: "), data.next_try.summary),
    data.left_going && h("p", {}, data.left_going),
    data.run_count && remoteRuns(data),
  );
}

function remoteRuns({ runs, run_count: count }) {
  const more = count > runs.length ? [`And ${number(count - runs.length)} more. \`managed-agents show --all\` lists them.`] : [];
  return folded("runs", counted(count, "remote run"), h("ul", {}, [...runs, ...more].map((text) => h("li", {}, text))));
}

function showTotals({ totals, tries }) {
  const made = [
    tries.length > 1 && `in ${tries.length} tries`,
    totals.reattached && `${number(totals.reattached)} re-attached`,
    totals.from_cache && `${number(totals.from_cache)} more from a cache`,
    totals.from_ledger && `${number(totals.from_ledger)} more from a ledger`,
    totals.resent && `${number(totals.resent)} resent`,
  ];
  const saved = [duration(totals.saved_seconds), totals.saved_tokens && counted(totals.saved_tokens, "token")];
  const tile = (label, value, note) =>
    h("div.card", {}, h("dt", {}, label), h("dd", {}, h("b", {}, value), note && h("small", {}, note)));
  fill(
    byId("totals"),
    tile("Calls made", number(totals.sent), made.filter(Boolean).join(", ")),
    tile("Tokens", totals.tokens ? number(totals.tokens) : "–", !totals.tokens && "none reported"),
    tile("Agents' time", duration(totals.seconds)),
    tile("Replay saved", counted(totals.replayed, "call"), totals.replayed && saved.filter(Boolean).join(", ")),
  );
}

function unknownOutcome(call, data) {
  const ids = [call.row && `row ${number(call.row)}`, call.key && `key ${call.key}`, call.request_id && `request ${call.request_id}`].filter(Boolean);
  const title = h("h2", {}, `Call ${call.number}, of ${call.tool} `, h("small.muted", {}, ids.join(" · ")));
  return h(
    "article.card.unknown",
    {},
    h("div.bar", {}, title, settleButtons(call, data, (action) => action !== "release")),
    h("p", {}, h("span.muted", {}, "It may have acted: "), call.error),
    call.prompt && h("pre", { tabindex: 0, "aria-label": "Prompt", "data-key": call.call }, call.prompt),
  );
}

function heldCall({ before, now }, data) {
  const side = (label, call) =>
    h(
      "div",
      {},
      h("p.muted", {}, `${label}: ${call.tool}${call.key ? `, key ${call.key}` : ""}`),
      h("pre", { tabindex: 0, "aria-label": label, "data-key": label + before.call }, call.prompt),
    );
  const title = h("h2", {}, `The script no longer makes call ${before.number}, of ${before.tool}`);
  return h(
    "article.card.held",
    {},
    h("div.bar", {}, title, settleButtons(before, data, (action) => action === "release")),
    h("div.pair", {}, side("Sent before", before), side("Held now", now)),
  );
}

export function showTries({ tries, shown }, onPick) {
  const tab = (one) =>
    h(
      `button.dot.${one.outcome}`,
      { "aria-pressed": String(one.number === shown.number), "data-key": one.number, onclick: () => onPick(one.number) },
      `Try ${one.number}`,
    );
  fill(byId("tries"), tries.map(tab));
  const kind = !shown.durable ? "not durable" : shown.resumed ? "resumed the journal" : "began the journal";
  const took = goesOn(shown) || shown.never_woke ? "" : ` after ${duration(shown.ended_at - shown.started_at)}`;
  byId("try-facts").textContent = `Try ${shown.number} ${OUTCOMES[shown.outcome]}${took} · ${kind}`;
  const error = h("pre", { tabindex: 0 }, shown.error);
  const warnings = h("ul", {}, shown.warnings.map((text) => h("li", {}, text)));
  const isInVerdict = shown.number === tries.at(-1).number && (shown.outcome === "deferred" || shown.never_woke);
  const notes = [
    ...[...shown.deferral.slice(isInVerdict ? 1 : 0), ...shown.payers].map((text) => h("p.muted", {}, text)),
    shown.error && folded("error", "The error in full", error),
    shown.warning_count && folded("warnings", counted(shown.warning_count, "warning"), warnings),
  ];
  fill(byId("try-notes"), notes);
}

export function showEmpty(title, ...paragraphs) {
  fill(byId("empty"), h("h1", {}, title), paragraphs.map((text) => text && h("p", {}, text)));
  byId("empty").hidden = false;
  byId("record").hidden = true;
}

// Keeps the page in step with the task instance.

import { drawLanes, showAgents } from "./agents.js";
import { namesATask, overview } from "./api.js";
import { CallList } from "./calls.js";
import { showDetails } from "./details.js";
import { byId } from "./dom.js";
import { revealFailingLine, showScripts } from "./scripts.js";
import { showEmpty, showSummary, showTries } from "./summary.js";
import { showTable } from "./table.js";
import { followTheme } from "./theme.js";
import { goesOn } from "./words.js";

const POLL_WHILE_ACTIVE = 2000;
const POLL_AT_REST = 5000;

let data = null;
let receivedAt = 0;
let calls = [];
let pickedTry = null; // null follows the latest.
let selected = null;
let latestRequest = 0;
let wasReset = false;
let timer;

const list = new CallList((call) => {
  selected = call?.index ?? null;
  showDetails(selected, data, closeDetails);
});

function closeDetails() {
  list.select(null);
  byId("calls").focus();
}

async function refresh({ anew = false } = {}) {
  clearTimeout(timer);
  const [request, began] = [++latestRequest, performance.now()];
  // While a try runs, only the calls that changed are fetched.
  const since = !anew && data?.shown?.outcome === "running" && data.shown.revision;
  try {
    const fresh = await overview({ try: pickedTry, since, unless_version: !anew && data?.version });
    if (request !== latestRequest) return;
    if (fresh?.shown?.since && fresh.shown.number !== data.shown.number) return refresh({ anew: true });
    byId("problem").hidden = true;
    if (fresh) accept(fresh);
    else if (goesOn(data.shown)) showTimeline();
  } catch (error) {
    if (request !== latestRequest) return;
    showProblem(error);
  }
  // A large journal or a busy server is asked less often.
  const pause = Math.max(data?.at_rest === false ? POLL_WHILE_ACTIVE : POLL_AT_REST, 4 * (performance.now() - began));
  timer = setTimeout(() => document.hidden || refresh(), Math.min(pause, 30_000));
}

function accept(fresh) {
  [data, receivedAt] = [fresh, performance.now()];
  const { shown } = data;
  if (data.unreadable) return showEmpty("The record cannot be shown", data.unreadable);
  if (!shown && !data.damage.length) return showNoRecord();
  wasReset = false;
  byId("empty").hidden = true;
  byId("record").hidden = false;
  byId("try").hidden = !shown;
  showSummary(data, findFailure);
  if (!shown) return;
  if (!shown.since) calls = [];
  for (const call of shown.calls) calls[call.index] = call;
  showTries(data, pickTry);
  showScripts(shown.scripts);
  showTable(shown, (row) => list.showRow(row));
  showTimeline();
  list.search();
  showDetails(selected, data, closeDetails);
}

function showTimeline() {
  const { shown } = data;
  // By the server's clock, since the browser's may be off.
  const now = data.now + (performance.now() - receivedAt) / 1000;
  const end = Math.max(shown.ended_at, goesOn(shown) ? now : 0);
  const span = Math.max(end - shown.started_at, 0.001);
  const share = (time) => Math.min(Math.max((time - shown.started_at) / span, 0), 1);
  const extent = ({ at, seconds, state, ended_at }) => {
    const open = state === "waiting" || (state === "in_flight" && (!seconds || goesOn(shown)));
    return [share(at), share(state === "replayed" ? at : open ? end : (ended_at ?? at + seconds))];
  };
  showAgents(shown.agents, calls, { span, extent }, reveal);
  list.show(data, calls, extent);
}

function showNoRecord() {
  if (wasReset) return showEmpty("The journal is reset", "Clear the task to run it afresh. It sends every call again.");
  const what =
    "When a task runs AgentWorkflowOperator, AgentForEachOperator, LLMWorkflowOperator or their decorators, " +
    "this tab shows each call that it makes to an agent, what the calls cost, and what a retry will do.";
  const why = data.at_rest
    ? "This task ran no workflow, or its record was reset or has expired. Airflow shows the tab on every task."
    : "This task has not finished. If it runs a workflow, its calls will appear here as they are made.";
  showEmpty("No agent calls", why, what);
}

function showProblem(error) {
  if (!data || error.status === 404) {
    data = null;
    return showEmpty("Nothing to show", error.message);
  }
  byId("problem").textContent = `${error.message} What you see may be out of date.`;
  byId("problem").hidden = false;
}

function pickTry(number) {
  pickedTry = number === data.tries.at(-1).number ? null : number;
  return refresh({ anew: true });
}

async function findFailure() {
  if (pickedTry) await pickTry(data.tries.at(-1).number);
  const failed = calls.findLast(({ number }) => number === data.shown.failed_call);
  if (failed) reveal(failed);
  else revealFailingLine();
}

function reveal(call) {
  list.select(call, { centre: true });
  byId("calls").focus();
}

followTheme(drawLanes);
new ResizeObserver(drawLanes).observe(byId("agents"));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && selected !== null && !event.target.closest("input, dialog")) return closeDetails();
  if (event.key !== "/" || event.target.closest("input, textarea, dialog")) return;
  event.preventDefault();
  byId("search").focus();
});
if (namesATask) {
  document.addEventListener("journal-reset", () => (wasReset = true));
  document.addEventListener("journal-changed", () => refresh({ anew: true }));
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  refresh();
} else {
  showEmpty("No task instance", "Open a task instance in Airflow, then its Agent calls tab.");
}

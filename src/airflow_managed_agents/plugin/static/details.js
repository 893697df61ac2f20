// All that is known of the selected call.

import { settleButtons } from "./actions.js";
import { callDetails } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { markCalledLine, placeOf } from "./scripts.js";
import { WAITS_FOR, counted, duration, moment, number, stateOf } from "./words.js";

const NEXT = {
  replay: "Replays it",
  send: "Sends it again",
  reattach: "Re-attaches to it",
  cancel: "Does not send it, since the script cancels it again",
  settle: "Stops, until it is settled",
};
const SETTLED = { answer: "Answered", resend: "Allowed one more send", release: "Released", fail: "Given up" };
const FAILURES = {
  failed: "The agent crashed or timed out; a script can catch this",
  transient: "Transient; a retry can help",
  terminal: "Terminal; a retry cannot help",
  throttled: "Throttled",
  lost: "The vendor no longer has its run",
  unsent: "It never left",
};
const CANCELLED = { script: "The script stopped waiting for it", timeout: "A timeout in the script was up" };
const GAVE_UP = "It reached give_up_after; a script can catch this";
const IN_DOUBT = "Collects its run if that completed, and otherwise sends it again";
const STAYS = "It stays given up: the script saw it fail, and then asked for an at-most-once call.";
const PROBE =
  "This is no call of the script. An answered call was sent again to learn whether the agent is up, and nobody gets " +
  "the reply. There is nothing to mend or settle.";

let wanted = null;
let showing = null;

export async function showDetails(index, data, onClose) {
  const panel = byId("details");
  const request = (wanted = {});
  panel.hidden = index === null;
  if (panel.hidden) return markCalledLine(null);
  // Another call's buttons must not linger under the pointer.
  if (showing !== (showing = `${data.shown.number}/${index}`)) fill(panel, h("p.muted", {}, "Loading…"));
  // A held arrow key asks only for the call that it stops on.
  await new Promise((resolve) => setTimeout(resolve, 60));
  if (request !== wanted) return;
  try {
    const call = await callDetails(data.shown.number, index);
    if (request !== wanted) return;
    fill(panel, describe(call, data, onClose));
    markCalledLine(call);
  } catch (error) {
    if (request === wanted) fill(panel, h("p", { role: "alert" }, error.message));
  }
}

function describe(call, data, onclick) {
  const { shown } = data;
  const agent = shown.agents.find(({ tool }) => tool === call.tool);
  const script = shown.scripts[call.script];
  const tokens = call.input_tokens + call.output_tokens;
  const cost = [
    call.seconds && duration(call.seconds),
    tokens && `${counted(tokens, "token")} (${number(call.input_tokens)} in, ${number(call.output_tokens)} out)`,
  ];
  const { settled, next, told_to_stop: stop } = call;
  const facts = {
    Row: call.row && number(call.row),
    "Request id": call.request_id && h("code", {}, call.request_id),
    "Remote run": call.run_id && call.run_id !== call.request_id && h("code", {}, call.run_id),
    Waits: call.state === "waiting" && WAITS_FOR[call.waits_for],
    "Run told to stop": stop && `${stop.by ? `By ${stop.by}, ` : ""}${moment(stop.at)}`,
    Agent: agent?.agent && `${agent.agent} on ${agent.platform}`,
    Fallback: call.fallback,
    "Found in": call.source && `The ${call.source}`,
    [call.outcome === "transient" ? "Claimed by" : "Paid for by"]: call.paid_by && payer(call.paid_by),
    Started: moment(call.at),
    [call.state === "replayed" ? "Saved" : "Cost"]: cost.filter(Boolean).join(", "),
    Found: call.probe && probeResult(call),
    Failure: call.state !== "replayed" && !call.probe && !call.source && (call.gave_up ? GAVE_UP : FAILURES[call.outcome]),
    Cancelled: call.state === "cancelled" && CANCELLED[call.cancelled],
    "Towards give_up_after": call.strikes !== null && counted(call.strikes, "failure"),
    Held: call.state === "held" && "It was not sent, since it could be a recorded call in other words",
    "Reached agent": call.reached,
    Throttled: call.throttles && counted(call.throttles, "time"),
    [call.reattached ? "Re-attached" : "Sent again"]: call.why !== "new" && !call.source && call.why,
    Key: call.key,
    Conversation: call.conversation,
    Line: call.line && script && placeOf(script, call.line).inWords,
    "Call id": h("code", {}, call.call),
    Settled: settled && `${SETTLED[settled.action]}${settled.by ? ` by ${settled.by}` : ""}, ${moment(settled.at)}`,
    "Next try": next && NEXT[next.step] + (next.step === "send" ? ` (${next.why})` : ""),
  };
  if (call.stands === "given_up" && next?.step === "replay") facts["Next try"] = "Raises AgentFailed, and sends nothing";
  if (next?.why === "may have been cancelled") facts["Next try"] = IN_DOUBT;
  const texts = {
    [call.probe ? "Reply" : "Error"]: call.error,
    Prompt: call.prompt,
    Answer: call.answer,
    Citations: call.parts.citations,
    Tables: call.parts.tables,
    Files: call.parts.files,
  };
  const known = (entries) => Object.entries(entries).filter(([, value]) => value);
  const state = h(`span.state.${call.state}`, {}, stateOf(call, shown));
  return [
    h(
      "div.bar",
      {},
      h("h2", {}, `Call ${call.number}, of ${call.tool}`),
      state,
      h("button.link", { onclick, "data-key": "close" }, "Close"),
    ),
    call.probe && h("p", {}, PROBE),
    settleButtons(call, data),
    call.stands === "given_up" && !call.can.length && h("p.muted", {}, STAYS),
    h("dl", {}, known(facts).flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])),
    ...known(texts).flatMap(([name, text]) => [h("h3", {}, name), h("pre", {}, text)]),
    ...earlierSends(call),
    !shown.durable && h("p.muted", {}, "Prompts and answers are stored only when the task has durable=True."),
  ];
}

const payer = ({ dag, run, task, map_index: index }) => `Task ${task}${index < 0 ? "" : `[${index}]`} of ${dag}, run ${run}`;

function probeResult({ outcome, fallback }) {
  if (!outcome) return null;
  return ["answered", "rejected"].includes(outcome) && !fallback ? "The agent responds" : "No sign that the agent is up";
}

function earlierSends({ earlier_sends: sends, earlier_send_count: count }) {
  if (!count) return [];
  const item = (send) => {
    const facts = [moment(send.at), send.outcome, `reached agent: ${send.reached}`, send.request_id && `request ${send.request_id}`];
    return h("li", {}, h("p.muted", {}, facts.filter(Boolean).join(" · ")), send.error && h("pre", {}, send.error));
  };
  const title = `${counted(count, "earlier send")} in this try${count > sends.length ? `, the last ${sends.length} shown` : ""}`;
  return [h("h3", {}, title), h("ol", { start: count - sends.length + 1 }, sends.map(item))];
}

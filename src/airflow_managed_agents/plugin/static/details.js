// All that is known of the selected call.

import { settleButtons } from "./actions.js";
import { callDetails } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { markCalledLine } from "./scripts.js";
import { counted, duration, moment, number, stateOf } from "./words.js";

const NEXT = {
  replay: "Replays it",
  send: "Sends it again",
  reattach: "Re-attaches to it",
  settle: "Stops, until it is settled",
};
const SETTLED = { answer: "Answered", resend: "Allowed one more send", release: "Released" };
const FAILURES = {
  failed: "The agent crashed or timed out; a script can catch this",
  transient: "Transient; a retry can help",
  terminal: "Terminal; a retry cannot help",
  throttled: "Throttled",
  lost: "The vendor no longer has its run",
  unsent: "It never left",
};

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
  const { settled, next } = call;
  const facts = {
    "Request id": call.request_id && h("code", {}, call.request_id),
    Agent: agent?.agent && `${agent.agent} on ${agent.platform}`,
    Fallback: call.fallback,
    Started: moment(call.at),
    [call.state === "replayed" ? "Saved" : "Cost"]: cost.filter(Boolean).join(", "),
    Failure: call.state !== "replayed" && FAILURES[call.outcome],
    Held: call.state === "held" && "It was not sent, since it could be a recorded call in other words",
    "Reached agent": call.reached,
    Throttled: call.throttles && counted(call.throttles, "time"),
    [call.reattached ? "Re-attached" : "Sent again"]: call.why !== "new" && call.why,
    Key: call.key,
    Conversation: call.conversation,
    Line: call.line && script && `${call.line + script.first_line - 1} of ${script.filename.split("/").at(-1)}`,
    "Call id": h("code", {}, call.call),
    Settled: settled && `${SETTLED[settled.action]}${settled.by ? ` by ${settled.by}` : ""}, ${moment(settled.at)}`,
    "Next try": next && NEXT[next.step] + (next.step === "send" ? ` (${next.why})` : ""),
  };
  const texts = { Error: call.error, Prompt: call.prompt, Answer: call.answer };
  const known = (entries) => Object.entries(entries).filter(([, value]) => value);
  const state = h(`span.state.${call.state}`, {}, stateOf(call, shown.outcome === "running"));
  const buttons = settleButtons(call, data);
  return [
    h(
      "div.bar",
      {},
      h("h2", {}, `Call ${call.number}, of ${call.tool}`),
      state,
      h("button.link", { onclick, "data-key": "close" }, "Close"),
    ),
    call.can_settle && buttons.settle,
    call.can_release && buttons.release,
    h("dl", {}, known(facts).flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])),
    ...known(texts).flatMap(([name, text]) => [h("h3", {}, name), h("pre", {}, text)]),
    !shown.durable && h("p.muted", {}, "Prompts and answers are stored only when the task has durable=True."),
  ];
}

// The buttons that change a journal, each behind a dialog. Airflow's frame does not allow confirm().

import { change } from "./api.js";
import { h } from "./dom.js";
import { counted, number } from "./words.js";

const MOST_LISTED = 100;
// The buttons for a call, by how it stands. Any other call has only the last two.
const LABELS = {
  unknown: { answer: "It happened", resend: "It did not happen", fail: "Give up" },
  given_up: { answer: "It happened after all", resend: "Send after all" },
  other: { fail: "Give up", release: "Release" },
};
const FOR_SEVERAL = { resend: "Allow a send of", fail: "Give up on", release: "Release" };

/** The buttons for one call's details, or for those of its actions that `wanted` accepts. */
export function settleButtons(call, data, wanted = () => true) {
  const label = (action) => LABELS[call.stands]?.[action] ?? LABELS.other[action];
  const offers = call.can.filter(wanted).map((action) => [label(action), action, [call], action + call.call]);
  return buttons(offers, data);
}

/** The buttons for the ticked rows. Each acts on those that allow it, and says how many they are. */
export function buttonsForSeveral(calls, data) {
  const offers = Object.entries(FOR_SEVERAL)
    .map(([action, label]) => [label, action, calls.filter(({ can }) => can.includes(action))])
    .filter(([, , some]) => some.length)
    .map(([label, action, some]) => [`${label} ${counted(some.length, "call")}`, action, some, action]);
  return buttons(offers, data);
}

function buttons(offers, data) {
  const blocked = whyBlocked(data, "settle");
  const button = ([label, action, calls, key]) => {
    const call = calls.length === 1 ? calls[0].call : calls.map((one) => one.call);
    const settle = async (more) => {
      await change("settle", { version: data.version, call, action, ...more });
      document.dispatchEvent(new Event("calls-settled"));
    };
    const onclick = () => DIALOGS[action](calls, settle);
    return h("button", { onclick, disabled: blocked && "", "data-key": key }, `${label}…`);
  };
  return offers.length > 0 && h("div.actions", {}, offers.map(button), blocked && h("span.muted", {}, blocked));
}

const nameOf = (calls) => (calls.length === 1 ? `call ${calls[0].number}, of ${calls[0].tool}` : counted(calls.length, "call"));
const it = (calls) => (calls.length === 1 ? "it" : "each");
const notes = (...texts) => texts.map((text) => text && h("p", {}, text));

function prompts(calls) {
  if (calls.length === 1) return calls[0].prompt && h("pre", { tabindex: 0, "aria-label": "Prompt" }, calls[0].prompt);
  const line = (call) => `#${call.number} ${call.tool}: ${(call.prompt ?? "").replace(/\s+/g, " ")}`;
  const more = calls.length > MOST_LISTED ? [`… and ${number(calls.length - MOST_LISTED)} more`] : [];
  return h("pre", { tabindex: 0, "aria-label": "Calls" }, [...calls.slice(0, MOST_LISTED).map(line), ...more].join("\n"));
}

const DIALOGS = {
  answer([call], settle) {
    const text = h("textarea", { rows: 4, required: "", autofocus: "" });
    const kinds = [h("option", { value: "text" }, "Text"), h("option", { value: "json" }, "JSON")];
    const kind = h("select", { "aria-label": "The answer is", hidden: !call.takes_json && "" }, kinds);
    const note = "Nothing is sent. The answer is stored as you type it, with no secret masking, and cannot be changed.";
    const schema = call.schema && [h("p", {}, "It must be JSON of this schema:"), h("pre", { tabindex: 0 }, call.schema)];
    const body = [prompts([call]), h("label", {}, "The answer that the script gets", text), kind, ...(schema || [])];
    body.push(h("p.muted", {}, note));
    ask(`Record an answer for ${nameOf([call])}`, body, "Record answer", "", () =>
      settle({ answer: text.value, answer_is: kind.value }),
    );
  },

  resend(calls, settle) {
    const risk = "If an at-most-once agent did act the first time, it will then act twice.";
    const body = [prompts(calls), ...notes(`The next try may send ${it(calls)} once more. ${risk}`)];
    ask(`Allow another send of ${nameOf(calls)}?`, body, "Allow one more send", "bad", settle);
  },

  fail(calls, settle) {
    const unknown = calls.filter(({ stands }) => stands === "unknown").length;
    const which = calls.length === 1 ? "Its outcome is unknown" : `The outcome of ${number(unknown)} of them is unknown`;
    const said = notes(
      unknown && `${which}. Go on only if you have seen that the action did not happen.`,
      `No try will send ${calls.length === 1 ? "it" : "them"}. The script gets AgentFailed for ${it(calls)}, which it ` +
        "must catch, and which max_failures counts. Clear the task afterwards.",
      "You can undo this until the script, having seen the failure, asks for an at-most-once call.",
    );
    ask(`Give up on ${nameOf(calls)}?`, [prompts(calls), ...said], "Give up", "bad", settle);
  },

  release(calls, settle) {
    const note =
      `Do this only if the script no longer makes ${calls.length === 1 ? "this call" : "these calls"}, and its new ` +
      `at-most-once calls are other actions. The journal keeps ${it(calls)}, and lets the new ones go.`;
    ask(`Release ${nameOf(calls)}?`, [prompts(calls), ...notes(note)], "Release", "bad", settle);
  },
};

export function resetButton(data) {
  const blocked = whyBlocked(data, "reset");
  const reset = async () => {
    await change("reset", { version: data.version });
    document.dispatchEvent(new Event("journal-reset"));
  };
  const onclick = () => ask("Reset the journal?", [h("p", {}, data.reset)], "Reset journal", "bad", reset);
  return [
    h("button", { onclick, disabled: blocked && "", "data-key": "reset" }, "Reset journal…"),
    h("span.muted", {}, blocked ?? "Forgets every recorded call, so that the next try starts afresh."),
  ];
}

function whyBlocked(data, verb) {
  if (!data.may[verb]) return `Your user may not ${verb} this task.`;
  return data.at_rest ? null : "Not while the task runs or is about to.";
}

/** Fires "journal-changed" on the document once the server has been asked, whatever it said. */
function ask(title, body, verb, tone, act) {
  const problem = h("p", { role: "alert" });
  const confirm = h(`button.primary.${tone}`, {}, verb);
  const cancel = h("button", { type: "button", autofocus: "", onclick: () => dialog.close() }, "Cancel");
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act();
      dialog.close();
      document.getElementById("verdict").focus();
    } catch (error) {
      problem.textContent = error.message;
      confirm.disabled = false;
    }
    document.dispatchEvent(new Event("journal-changed"));
  };
  const form = h("form", { onsubmit }, h("h2", {}, title), body, problem, h("div.actions", {}, cancel, confirm));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

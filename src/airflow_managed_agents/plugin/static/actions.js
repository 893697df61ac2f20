// The buttons that change a journal, each behind a dialog. Airflow's frame does not allow confirm().

import { change } from "./api.js";
import { h } from "./dom.js";

export function settleButtons(call, data) {
  const settle = (action, more) => change("settle", { version: data.version, call: call.call, action, ...more });
  const name = `call ${call.number}, of ${call.tool}`;
  const sent = () => call.prompt && h("pre", { tabindex: 0, "aria-label": "Prompt" }, call.prompt);

  const answer = () => {
    const text = h("textarea", { rows: 4, required: "", autofocus: "" });
    const kinds = [h("option", { value: "text" }, "Text"), h("option", { value: "json" }, "JSON")];
    const kind = h("select", { "aria-label": "The answer is", hidden: !call.takes_json && "" }, kinds);
    const note = "Nothing is sent. The answer is stored as you type it, with no secret masking, and cannot be changed.";
    const schema = call.schema && [h("p", {}, "It must be JSON of this schema:"), h("pre", { tabindex: 0 }, call.schema)];
    const body = [sent(), h("label", {}, "The answer that the script gets", text), kind, ...(schema || [])];
    body.push(h("p.muted", {}, note));
    ask(`Record an answer for ${name}`, body, "Record answer", "", () =>
      settle("answer", { answer: text.value, answer_is: kind.value }),
    );
  };
  const resend = () => {
    const note = "The next try may send it once more. If the agent did act the first time, it will then act twice.";
    ask(`Send ${name}, again?`, [sent(), h("p", {}, note)], "Allow one more send", "bad", () => settle("resend"));
  };
  const release = () => {
    const note =
      "Do this only if the script no longer makes this call, and its new at-most-once calls are other actions. " +
      "The call stays on record, and no longer holds them back.";
    ask(`Release ${name}?`, [sent(), h("p", {}, note)], "Release", "bad", () => settle("release"));
  };

  const blocked = whyBlocked(data, "settle");
  const button = (label, onclick) =>
    h("button", { onclick, disabled: blocked && "", "data-key": label + call.call }, label);
  return {
    settle: h(
      "div.actions",
      {},
      button("It happened…", answer),
      call.can_resend && button("It did not happen…", resend),
      blocked && h("span.muted", {}, blocked),
    ),
    release: h("div.actions", {}, button("Release…", release), blocked && h("span.muted", {}, blocked)),
  };
}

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

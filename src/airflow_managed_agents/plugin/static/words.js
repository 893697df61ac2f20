// How states, amounts and times are written.

export const STATES = {
  sent: "Sent",
  replayed: "Replayed",
  rejected: "Rejected",
  failed: "Failed",
  in_flight: "In flight",
  unknown: "Unknown",
};

export const OUTCOMES = {
  running: "is running",
  succeeded: "succeeded",
  failed: "failed",
  stopped: "was stopped",
  paused: "paused for a person",
  interrupted: "ended abruptly",
};

const numbers = new Intl.NumberFormat("en");
export const number = (value) => numbers.format(value);
export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const moment = (at) => `${new Date(at * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function stateOf(call, running) {
  if (call.state === "in_flight" && !running) return "Was in flight";
  return call.state === "unknown" && call.settled && call.settled.action !== "release" ? "Settled" : STATES[call.state];
}

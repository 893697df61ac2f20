// How states, amounts and times are written.

export const STATES = {
  sent: "Sent",
  reattached: "Re-attached",
  replayed: "Replayed",
  from_cache: "From cache",
  from_ledger: "From ledger",
  rejected: "Rejected",
  failed: "Failed",
  gave_up: "Given up",
  in_flight: "In flight",
  waiting: "Waiting",
  cancelled: "Cancelled",
  not_sent: "Not sent",
  throttled: "Throttled",
  unknown: "Unknown",
  settled: "Settled",
  held: "Held",
  probe: "Probe",
};

export const OUTCOMES = {
  running: "is running",
  deferred: "is deferred",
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

export const WAITS_FOR = { run: "For its remote run", quota: "For a quota" };
export const goesOn = (one) => one?.outcome === "running" || one?.outcome === "deferred";
export const stateOf = ({ state }, one) => (state === "in_flight" && !goesOn(one) ? "Was in flight" : STATES[state]);

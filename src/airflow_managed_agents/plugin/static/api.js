// Requests for the task instance that the page's address names. Paths are relative, to suit any path prefix.

const address = new URLSearchParams(location.search);
const [dag, run, task] = ["dag", "run", "task"].map((name) => encodeURIComponent(address.get(name) ?? ""));
// Airflow leaves the placeholder in the address when a task is not mapped.
const mapIndex = /^\d+$/.test(address.get("map_index")) ? address.get("map_index") : -1;

export const namesATask = Boolean(dag && run && task);

async function request(path, query, options) {
  const parameters = new URLSearchParams(Object.entries({ map_index: mapIndex, ...query }).filter(([, value]) => value));
  let response;
  try {
    response = await fetch(`api/dags/${dag}/runs/${run}/tasks/${task}${path}?${parameters}`, {
      signal: AbortSignal.timeout(300_000),
      ...options,
    });
  } catch {
    throw new Error("Airflow's API server cannot be reached.");
  }
  if (response.ok) return response.status === 204 ? null : response.json();
  const { detail } = await response.json().catch(() => ({}));
  let message = typeof detail === "string" ? detail : `Airflow's API server answered ${response.status}.`;
  if (response.status === 401) message = "Your login has expired. Reload the page to log in again.";
  if (detail === "Forbidden") message = "Your user lacks the permission for this on the Dag's task instances.";
  throw Object.assign(new Error(message), { status: response.status });
}

/** Resolves to null if query.unless_version is still current. */
export const overview = (query) => request("", query);

export const callDetails = (tryNumber, index) => request(`/tries/${tryNumber}/calls/${index}`);

function post(path, body) {
  const headers = { "Content-Type": "application/json", "X-Requested-With": "managed-agents" };
  return request(path, {}, { method: "POST", headers, body: JSON.stringify(body) });
}

/** Searches one stretch of the calls. Resolves to the indexes that are `found` or `lack` the text, and the `next` start. */
export const search = (tryNumber, query) => post(`/tries/${tryNumber}/search`, query);

export const change = (verb, body) => post(`/${verb}`, body);

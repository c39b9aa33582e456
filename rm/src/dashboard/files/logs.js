// Follows one container's log.

import { get, path, query, send } from "./api.js";
import { h } from "./dom.js";
import { shortId } from "./format.js";
import { card, chooser } from "./widgets.js";

const KEPT_CHARS = 200_000;
const RETRY_MS = 3000;
const CHECK_MS = 500;

const STREAMS = ["stdout", "stderr"];

let shown = {};
let listed = {};

/** As last heard, since the page must not wait for a node. @param {string} id @returns {string[]} */
function filesOf(id) {
  const own = (listed = listed.id === id ? listed : { id, names: [] });
  own.call ??= get(path`containers/${id}/logs/files`, { limit: 1000 })
    .then((page) => (own.names = page.items.map((file) => file.name)), () => {})
    .finally(() => (own.call = null));
  return own.names;
}

/** Those chosen, or else the first on the page. @param {import("./widgets.js").Route} route @param {any[]} containers @returns {any} */
export function logPane(route, containers) {
  const { logs: chosen, stream = "stdout" } = route.params;
  // The default stays when its container leaves the list, as it does just as its last lines arrive.
  if (shown.place !== location.hash || !shown.id) shown = { place: location.hash, id: containers[0]?.id };
  const id = chosen ?? shown.id;
  if (!id) return null;
  const which = STREAMS.includes(stream) ? { stream } : { file: stream };
  const names = new Set([...STREAMS, ...filesOf(id), stream]);
  const mount = (pane) => {
    follow(pane, path`containers/${id}/logs` + query({ ...which, follow: true, tail: KEPT_CHARS }));
    if (chosen) queueMicrotask(() => pane.scrollIntoView({ block: "nearest" }));
  };
  const controls = [h("span.quiet.id", shortId(id)), chooser(route, "stream", "Stream", [...names].map((name) => [name, name]), "none")];
  return card("Logs", controls, h("pre.log", { key: `${id} ${stream}`, tabindex: 0, role: "log", "aria-live": "off", "aria-label": `${stream} of ${id}`, mount }));
}

/** It goes on until the log ends, or the pane leaves the page. @param {HTMLElement} pane @param {string} route */
async function follow(pane, route) {
  const stop = new AbortController();
  const check = setInterval(() => pane.isConnected || stop.abort(), CHECK_MS);
  while (!stop.signal.aborted) {
    try {
      pane.dataset.note = "Waiting for output";
      const response = await send(route, { signal: stop.signal });
      const pieces = response.body.pipeThrough(new TextDecoderStream()).getReader();
      pane.replaceChildren();
      pane.dataset.note = "Following";
      for (let piece = await pieces.read(); !piece.done; piece = await pieces.read()) append(pane, piece.value);
      pane.dataset.note = response.headers.get("x-creel-log") === "truncated" ? "The log was cut at its size limit" : "End of the log";
      break;
    } catch (error) {
      pane.dataset.note = `The log cannot be read: ${error.message}`;
      if (error.status >= 400 && error.status < 500) break;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
  clearInterval(check);
}

/** It scrolls along only for a reader who is at the end. @param {HTMLElement} pane @param {string} text */
function append(pane, text) {
  const isAtEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 20;
  if (!pane.firstChild) pane.append("");
  const log = pane.firstChild;
  log.appendData(text);
  log.deleteData(0, Math.max(0, log.length - KEPT_CHARS));
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

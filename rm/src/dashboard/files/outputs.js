// The files that an application's tasks have left, and their download.

import { get, path, query, send } from "./api.js";
import { h } from "./dom.js";
import { count, moment, shortId, size, taskName } from "./format.js";
import { after, card, pager, table } from "./widgets.js";

/** @typedef {import("./widgets.js").Route} Route */

const TASKS_PAGE = 10;
const FILES_PAGE = 25;
/** The browser holds all of a file before it saves any. */
const MOST_DOWNLOADED_BYTES = 256 * 2 ** 20;
const SAVING_MS = 60_000;

/** A stored tree never changes, so its page is not read from the store again at each update. */
let listed = {};
/** Those under way, and those that failed, by route. @type {Map<string, {isBusy?: boolean, fault?: string}>} */
const downloads = new Map();

/** A place among one task's files means nothing among another's. @param {any} task @returns {string} */
const filePages = (task) => `files_${shortId(task.container)}`;

/** Null for those who may see the application but not its files. @param {Route} route @returns {Promise<any>} */
export async function loadOutputs(route) {
  if (route.caller.role === "viewer") return null;
  const tasks = await get(path`apps/${route.id}/outputs`, { limit: TASKS_PAGE, after: after(route, "tasks") }).catch((refusal) => {
    if (refusal.status !== 403) throw refusal;
  });
  if (!tasks) return null;
  const chosen = tasks.items.find((it) => it.container === route.params.outputs) ?? tasks.items[0];
  // The rest of the page does not need the store, and is shown while that is down.
  return { tasks, chosen, files: chosen && (await loadFiles(chosen, route).catch((refusal) => ({ refusal }))) };
}

/** @param {any} task @param {Route} route @returns {Promise<any>} */
async function loadFiles(task, route) {
  const from = after(route, filePages(task));
  const key = `${task.tree} ${from}`;
  if (listed.key !== key) listed = { key, page: await get(path`containers/${task.container}/outputs`, { limit: FILES_PAGE, after: from }) };
  return listed.page;
}

/** @param {any} outputs What `loadOutputs` gave. @param {Route} route @returns {any} */
export function outputsCard(outputs, route) {
  if (!outputs || !(outputs.chosen || route.params.tasks)) return null;
  const { tasks, chosen, files } = outputs;
  const name = (it) => h("a", { href: route.with({ outputs: it.container }), title: `The files of ${it.container}`, "aria-current": it === chosen && "true" }, taskName(it));
  const columns = [
    ["Task", name, "text"],
    ["Files", (it) => count(it.files), "number"],
    ["Size", (it) => size(it.bytes), "number"],
  ];
  return card(
    "Outputs",
    h("span.quiet", "Fetch them all with ", h("code.command", `creel get ${route.id} results/`)),
    h("div.outputs", h("div", table(columns, tasks.items, "There are no more outputs."), pager(route, tasks.next, "tasks")), chosen && fileList(chosen, files, route)),
  );
}

/** @param {any} task @param {any} files @param {Route} route @returns {any} */
function fileList(task, files, route) {
  if (files.refusal) return h("p.error", `The files of ${taskName(task)} cannot be listed: ${files.refusal.message}`);
  const name = (it) => [h("bdi", it.kind === "folder" ? `${it.path}/` : it.path), it.kind === "link" && h("span.quiet", " → ", h("bdi", it.target))];
  const ofFile = (cell) => (it) => it.kind === "file" && cell(it);
  const columns = [
    [`Files of ${taskName(task)}`, name, "text"],
    ["Size", ofFile((it) => size(it.bytes)), "number"],
    ["Changed", ofFile((it) => moment(it.modified_ms)), "nowrap"],
    ["Download", ofFile((it) => downloader(task.container, it, route)), "text"],
  ];
  return h("div", table(columns, files.items, "No file matched its outputs."), pager(route, files.next, filePages(task)));
}

/** @param {string} container @param {any} file @param {Route} route @returns {any} */
function downloader(container, file, route) {
  if (file.bytes > MOST_DOWNLOADED_BYTES) return h("span.quiet", `Over ${size(MOST_DOWNLOADED_BYTES)}: use `, h("code.command", `creel get ${container} results/`));
  const source = path`containers/${container}/outputs/file` + query({ path: file.path });
  const { isBusy = false, fault } = downloads.get(source) ?? {};
  const onclick = async () => {
    if (downloads.get(source)?.isBusy) return;
    downloads.set(source, { isBusy: true });
    route.refresh();
    try {
      await save(source, file.path.split("/").at(-1));
      downloads.delete(source);
    } catch (error) {
      downloads.set(source, { fault: `It was not downloaded: ${error.message}` });
    }
    route.refresh();
  };
  const props = { onclick, "aria-label": `Download ${file.path}`, "aria-disabled": String(isBusy) };
  return [h("button.small", props, isBusy ? "Downloading…" : "Download"), h("p.error", { role: "alert" }, fault)];
}

/** A plain link could not carry the token. @param {string} source @param {string} name */
async function save(source, name) {
  const href = URL.createObjectURL(await (await send(source)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  // Nothing tells a page when the browser has finished with it.
  setTimeout(() => URL.revokeObjectURL(href), SAVING_MS);
}

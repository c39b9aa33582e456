// Calls the REST API with the token that the user signed in with.

const KEY = "creel.token";

export class Refusal extends Error {
  /** @param {number} status 0 where there was no reply. @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @returns {string | null} */
export const token = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

/** @param {string | null} value @param {boolean} isLasting Whether other tabs, and later visits, have it. */
export function keepToken(value, isLasting = false) {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY);
  if (value) (isLasting ? localStorage : sessionStorage).setItem(KEY, value);
}

/** Builds a path, with each value escaped. @param {string[]} pieces @param {...any} values @returns {string} */
export const path = (pieces, ...values) => String.raw(pieces, ...values.map(encodeURIComponent));

/** @param {Record<string, any>} values Empty ones are left out. @returns {string} */
export function query(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** @param {string} route What follows `/v1/`. @param {RequestInit} options @returns {Promise<Response>} */
export async function send(route, options = {}) {
  const secret = token() ?? "";
  if (!/^[!-~]*$/.test(secret)) throw new Refusal(401, "a token is one word of printable ASCII");
  const headers = { Authorization: `Bearer ${secret}` };
  const response = await fetch(`/v1/${route}`, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Refusal(0, "the resource manager does not answer");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? `the reply was ${response.status}`);
}

/** @param {string} route @param {Record<string, any>} values @returns {Promise<any>} */
export async function get(route, values = {}) {
  return (await send(route + query(values))).json();
}

/** Every item of a list. @param {string} route @param {Record<string, any>} filters @returns {Promise<any[]>} */
export async function getAll(route, filters = {}) {
  const items = [];
  let after = null;
  do {
    const page = await get(route, { ...filters, limit: 1000, after });
    items.push(...page.items);
    after = page.next;
  } while (after);
  return items;
}

// Requests to the node, and updates of the page from the HTML that it returns.

/** GET `url`, or POST `body` to it, and return the JSON response. Throws an Error whose message is for the user. */
export async function requestJson(url, body) {
  const headers = { Accept: "application/json" };
  const token = document.querySelector("meta[name=token]").content;
  const options = body
    ? { method: "POST", body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json", "X-Token": token } }
    : { headers };
  const response = await fetch(url, options).catch(() => {
    throw new Error("The node does not answer.");
  });
  const payload = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(payload.error ?? `The node answered with status ${response.status}.`);
  return payload;
}

/** GET `url` on a timer's behalf, which does not extend the session. Returns null if the node does not answer. */
export function poll(url, timeoutMs = 10_000) {
  return fetch(url, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(timeoutMs) }).catch(() => null);
}

/** Replace the page's elements with those of the same ID in `html` that match `selector`, keeping the focus. */
export function replaceElements(html, selector) {
  const focusedId = document.activeElement.id;
  for (const element of new DOMParser().parseFromString(html, "text/html").querySelectorAll(selector)) {
    const current = document.getElementById(element.id);
    if (current && !current.isEqualNode(element)) current.replaceWith(element);
  }
  document.getElementById(focusedId)?.focus({ preventScroll: true });
}

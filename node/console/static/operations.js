// Refreshes the operations page in place.

import { poll, replaceElements } from "./http.js";

const REFRESH_INTERVAL_MS = 5000;

async function refreshPage() {
  const response = await poll(location.href);
  if (response?.redirected) return location.reload();
  const html = response?.ok ? await response.text().catch(() => null) : null;
  document.getElementById("stale").hidden = html !== null;
  // An administrator may be copying a UID, or pressing a button.
  if (html && getSelection().isCollapsed && !document.querySelector("#operations :active")) replaceElements(html, "#operations");
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

setTimeout(refreshPage, REFRESH_INTERVAL_MS);

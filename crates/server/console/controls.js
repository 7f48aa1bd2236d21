// What the reader can do: filter, copy a command, and change the theme. Listeners are on the document, so that an
// update of the page has none to carry over.

import { byId, isField } from "./dom.js";
import { href, hrefWith } from "./route.js";

const THEMES = ["auto", "light", "dark"];
const THEME_KEY = "metasrv-theme";
const TOAST_MS = 2000;
const PROCEDURE_ID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

let toastTimer = 0;

/** @param {() => void} onFilter Called once a filter has changed the address. */
export function installControls(onFilter) {
  showTheme(stored(() => localStorage.getItem(THEME_KEY)) ?? "auto");
  byId("theme").addEventListener("click", nextTheme);
  byId("skip").addEventListener("click", () => byId("page").focus());
  document.addEventListener("click", ({ target }) => {
    if (target instanceof HTMLElement && target.dataset.copy) copy(target.dataset.copy, target);
  });
  document.addEventListener("input", ({ target }) => {
    if (!isField(target)) return;
    const text = target.value.trim();
    if (target.name === "table" && PROCEDURE_ID.test(text)) {
      location.assign(href("procedure", { id: text }));
      return;
    }
    history.replaceState(null, "", hrefWith({ [target.name]: target.value, offset: "", before: "", trail: "" }));
    onFilter();
  });
  document.addEventListener("keydown", (event) => {
    const search = document.querySelector("input");
    if (event.key === "/" && search && !isField(event.target)) {
      event.preventDefault();
      search.focus();
    }
  });
}

/**
 * A browser may refuse storage altogether.
 * @template T
 * @param {() => T} access
 */
function stored(access) {
  try {
    return access();
  } catch {
    return null;
  }
}

function nextTheme() {
  const current = THEMES.indexOf(document.documentElement.dataset.theme ?? "auto");
  const theme = THEMES[(current + 1) % THEMES.length] ?? "auto";
  stored(() => localStorage.setItem(THEME_KEY, theme));
  showTheme(theme);
}

/** @param {string} theme */
function showTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
}

/**
 * @param {string} command
 * @param {HTMLElement} button
 */
async function copy(command, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(command);
  } catch {
    // A page that came over plain HTTP from another machine gets no clipboard object.
    getSelection()?.selectAllChildren(button.previousElementSibling ?? button);
    copied = document.execCommand("copy");
  }
  const toast = byId("toast");
  toast.textContent = copied ? "Copied" : "The browser refuses to copy. The command is selected.";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_MS);
}

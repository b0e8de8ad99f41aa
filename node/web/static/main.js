import { Refused, ask, hasToken, takeTokenFromLink } from "./api.js";
import { dataPage } from "./data.js";
import { badge, html, slot } from "./dom.js";
import { overviewPage } from "./overview.js";
import { predictPage } from "./predict.js";
import { releasesPage } from "./releases.js";
import { resultsPage } from "./results.js";
import { signInPage } from "./signin.js";
import { followTheme } from "./theme.js";

const REFRESH_MS = 3000;
const PAGES = new Map([
  ["#overview", ["Overview", overviewPage]],
  ["#results", ["Results", resultsPage]],
  ["#data", ["Data", dataPage]],
  ["#predict", ["Try a prediction", predictPage]],
  ["#releases", ["Releases", releasesPage]],
]);

const [main, tabs, trouble] = ["page", "tabs", "trouble"].map((id) => document.getElementById(id));
const identity = slot((status) => [
  html("h1", {}, status.name),
  html("span", { class: "schema" }, status.schema_name),
  status.synthetic && badge("warn", "Synthetic patients"),
]);
let page, timer;

function open() {
  takeTokenFromLink();
  if (!hasToken()) return signIn(false);
  const current = PAGES.has(location.hash) ? location.hash : "#overview";
  for (const link of tabs.children) link.ariaCurrent = link.hash === current ? "page" : null;
  tabs.hidden = identity.hidden = false;
  page = PAGES.get(current)[1]();
  main.replaceChildren(page.element);
  refresh();
}

function signIn(refused) {
  page = null;
  tabs.hidden = identity.hidden = trouble.hidden = true;
  main.replaceChildren(signInPage(refused, open));
  main.querySelector("input").focus();
}

async function refresh() {
  const asked = page;
  if (!asked) return;
  try {
    const status = await ask("v1/status");
    identity.show(status);
    document.title = `${status.name} · wardmesh`;
    await asked.refresh(status);
    trouble.hidden = true;
  } catch (error) {
    if (error.status === 401) return asked === page && signIn(true);
    const reason =
      error instanceof Refused ? `The node refused: ${error.message}.` : "The node does not answer.";
    trouble.textContent = `${reason} What you see may be out of date. Trying again…`;
    trouble.hidden = false;
  }
  main.classList.toggle("stale", !trouble.hidden);
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

identity.id = "identity";
document.getElementById("identity").replaceWith(identity);
tabs.append(...[...PAGES].map(([hash, [title]]) => html("a", { href: hash }, title)));
followTheme(document.getElementById("theme"));
addEventListener("hashchange", open);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
open();

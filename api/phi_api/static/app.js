// Entry point and router. The URL fragment "#/NAME/ARGUMENT" selects a page function, which is
// called as `renderPage(root, signal, argument)`. `signal` aborts when the user leaves the page.
import { clearStoredToken, getStoredToken } from "./api.js";
import { createElement, renderError, renderPageLink, setChildren } from "./dom.js";
import { renderBandsPage } from "./pages/bands.js";
import { renderComparePage } from "./pages/compare.js";
import { renderNewSweepPage } from "./pages/new.js";
import { renderProbePage } from "./pages/probe.js";
import { renderProbeListPage } from "./pages/probes.js";
import { renderQueuePage } from "./pages/queue.js";
import { renderScorePage } from "./pages/score.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { renderStudyListPage } from "./pages/studies.js";
import { renderStudyPage } from "./pages/study.js";
import { renderSweepPage } from "./pages/sweep.js";
import { renderSweepListPage } from "./pages/sweeps.js";

const PAGES = new Map([
  ["", renderBandsPage],
  ["sweeps", renderSweepListPage],
  ["compare", renderComparePage],
  ["new", renderNewSweepPage],
  ["score", renderScorePage],
  ["studies", renderStudyListPage],
  ["probes", renderProbeListPage],
  ["queue", renderQueuePage],
]);
// These take precedence over PAGES when the route has an argument, which is a job id.
const JOB_PAGES = new Map([
  ["sweeps", renderSweepPage],
  ["studies", renderStudyPage],
  ["probes", renderProbePage],
]);
const mainElement = document.querySelector("main");
const signOutButton = document.getElementById("sign-out");
let pageAbortController = new AbortController();

async function showPage(renderPage, argument) {
  pageAbortController.abort();
  pageAbortController = new AbortController();
  const root = createElement("div");
  setChildren(mainElement, root);
  signOutButton.hidden = !getStoredToken();
  try {
    await renderPage(root, pageAbortController.signal, argument);
  } catch (error) {
    root.append(renderError(error.message, " ", renderPageLink("sweeps", "See all sweeps.")));
  }
}

async function rejectUnknownRoute() {
  throw new Error("There is no such page.");
}

function showCurrentRoute() {
  const [pageName = "", argument] = location.hash.split("/").slice(1);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${pageName}` ? "page" : null;
  }
  const renderPage = (argument && JOB_PAGES.get(pageName)) || PAGES.get(pageName);
  showPage(renderPage ?? rejectUnknownRoute, argument);
}

addEventListener("hashchange", () => {
  showCurrentRoute();
  mainElement.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("unauthorized", () =>
  showPage(renderSignInPage, { onSignedIn: showCurrentRoute }),
);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  // Plots read the text color once, when they are drawn.
  if (mainElement.querySelector(".plot")) showCurrentRoute();
});
signOutButton.addEventListener("click", () => {
  clearStoredToken();
  showCurrentRoute();
});

const initialToken = new URLSearchParams(location.search).get("token");
if (initialToken === null) {
  showCurrentRoute();
} else {
  // Remove the token from the address bar and the history.
  history.replaceState(null, "", location.pathname + location.hash);
  showPage(renderSignInPage, { onSignedIn: showCurrentRoute, initialToken });
}

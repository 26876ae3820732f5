// Polls the daemon, keeps its history, and hands each answer to the parts of the page.

import { showCards } from "./cards.js";
import { ask, useKey } from "./daemon.js";
import { show } from "./dom.js";
import { showMisses } from "./explain.js";
import { clock } from "./format.js";
import { showSwitches } from "./switches.js";
import { showTimeline } from "./timeline.js";

const POLL_MS = 1000;
const KEPT_S = 600;
const OVERLAP_S = 5;
const SYMBOLS = {
  holding: "✓",
  idle: "–",
  missing: "!",
  overloaded: "▲",
  down: "✕",
  draining: "■",
  refusing: "✕",
  uncovered: "?",
  silent: "?",
  locked: "!",
};
const KEY_REFUSALS = {
  invalid_api_key: "The key is missing, or was refused",
  permission_denied: "This key may not monitor",
};

const report = document.getElementById("report");
const pause = document.getElementById("pause");
const unlock = document.getElementById("unlock");
let latest = null; // the last answer, with the seconds of the earlier ones
let askedMs = -Infinity;
let paused = false;
let model = ""; // whose engines are shown; the daemon's default at first

async function poll() {
  try {
    if (paused || document.hidden) return;
    const answer = await askStatus().catch(showFailure);
    if (answer && !paused) accept(answer);
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

async function askStatus() {
  const startedMs = Date.now();
  const spanS = Math.ceil(Math.min(KEPT_S, Math.abs(startedMs - askedMs) / 1000 + OVERLAP_S));
  const status = await ask(`status?history=${spanS}&model=${encodeURIComponent(model)}`).catch((error) => {
    if (error.code !== "model_not_found") throw error;
    model = ""; // a reload has removed it
  });
  return status && { status, startedMs };
}

function accept({ status, startedMs }) {
  const fresh = status.history.seconds;
  const restarted = latest && (latest.started !== status.started || latest.model !== status.model);
  if (restarted) showSwitches([]);
  const until = (fresh[0]?.time ?? Infinity) - 0.5;
  const known = restarted ? [] : (latest?.history.seconds ?? []);
  status.history.seconds = [
    ...known.filter(({ time }) => time > status.time - KEPT_S && time < until),
    ...fresh,
  ];
  latest = status;
  askedMs = restarted ? -Infinity : startedMs;

  report.hidden = false;
  unlock.hidden = true;
  report.classList.remove("stale");
  showVerdict(status);
  show("updated", `live · ${clock(status.time)}`);
  showCards(status);
  showMisses(status.recent_misses);
  showSwitches(status.history.switches);
  drawTimeline();
}

function showVerdict({ state, headline, detail }) {
  document.getElementById("verdict").dataset.state = state;
  document.title = `${headline} · shortcue`;
  show("symbol", SYMBOLS[state]);
  show("headline", headline);
  show("detail", detail);
}

function showFailure({ code, message }) {
  const since = latest ? ` What is below is from ${clock(latest.time)}.` : "";
  const refusal = KEY_REFUSALS[code];
  const headline = code ? "The daemon refused this page" : "The daemon is not answering";
  showVerdict(
    refusal
      ? { state: "locked", headline: refusal, detail: `The daemon is running.${since}` }
      : { state: "silent", headline, detail: `${message} Trying again.${since}` },
  );
  unlock.hidden = !refusal;
  show("updated", "not live");
  report.classList.add("stale");
}

function drawTimeline() {
  if (latest) showTimeline(latest, Number(document.querySelector("#span :checked").value));
}

pause.addEventListener("click", () => {
  paused = !paused;
  show("pause", paused ? "Resume" : "Pause");
  if (paused) show("updated", latest ? `paused at ${clock(latest.time)}` : "paused");
});
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(document.getElementById("key").value);
  unlock.reset();
});
document.getElementById("models").addEventListener("click", ({ target }) => {
  if (target.matches("button")) model = target.textContent;
});
document.getElementById("span").addEventListener("change", drawTimeline);
window.addEventListener("resize", drawTimeline);
poll();

// The recent misses, and the story of any one request.

import { ask } from "./daemon.js";
import { html, show, table } from "./dom.js";
import { clock, duration, number } from "./format.js";

const NEIGHBOURS = { ahead: "Ahead of it", beside: "Beside it" };
const field = document.getElementById("request");
let asked = 0;

export function showMisses(misses) {
  const rows = misses.map((each) => [
    html("button", { type: "button", class: "link" }, each.id),
    clock(each.time),
    each.code ?? duration(each.latency_s),
    each.missed.join(", "),
  ]);
  show("misses", rows.length > 0 && table("Latest misses", ["Latest misses", "Ended", "Latency", "Missed"], rows));
}

async function explain() {
  const turn = ++asked;
  const parts = await ask(`explain?id=${encodeURIComponent(field.value)}`).then(
    ({ requests }) => requests.map(story),
    (error) => html("p", { class: "bad" }, error.message),
  );
  if (turn === asked) show("explanation", parts);
}

function story(request) {
  const stages = Object.entries(request.stages_ms)
    .filter(([, ms]) => ms >= 0.5)
    .map(([stage, ms]) => [stage, duration(ms / 1000)]);
  const neighbours = Object.entries(NEIGHBOURS)
    .filter(([key]) => request[key]?.length)
    .map(([key, heading]) =>
      table(
        heading,
        [heading, "Class", "Requests", "Arrived later", "Windows", "Audio"],
        request[key].map((each) => [
          each.tenant,
          each.class,
          ...[each.requests, each.arrived_later, each.windows].map((count) => number(count)),
          duration(each.audio_s),
        ]),
      ),
    );
  return html(
    "article",
    { class: "story" },
    html(
      "div",
      {},
      html("h3", {}, `${request.id}, at ${clock(request.time)}`),
      request.summary.map((sentence) => html("p", {}, sentence)),
    ),
    html("div", {}, stages.length > 0 && table("Stages", ["Stage", "Time"], stages), neighbours),
  );
}

document.getElementById("explain").addEventListener("submit", (event) => {
  event.preventDefault();
  explain();
});
document.getElementById("misses").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  field.value = target.textContent;
  explain();
});

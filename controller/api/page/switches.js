// The list of switches, each with the predictions that decided it.

import { html, table } from "./dom.js";
import { attainment, clock, duration, number, rate, sentence } from "./format.js";

const list = document.getElementById("switches");
const items = new Map(); // by the switch's number; a switch never changes, so each is built once

export function showSwitches(switches) {
  const numbers = new Set(switches.map((each) => each.number));
  for (const [key, item] of items) {
    if (numbers.has(key)) continue;
    item.remove();
    items.delete(key);
  }
  for (const each of switches.filter(({ number }) => !items.has(number))) {
    items.set(each.number, describe(each));
    list.prepend(items.get(each.number));
  }
  // Until the reader chooses, the newest is the one that is open.
  if (!("chosen" in list.dataset)) for (const item of items.values()) item.open = item === list.firstChild;
}

export function openSwitch(number) {
  list.dataset.chosen = "";
  items.get(number).open = true;
  items.get(number).querySelector("summary").focus();
}

list.addEventListener("click", () => (list.dataset.chosen = ""));

function describe(each) {
  const { inputs } = each;
  const role = { [each.from]: " (was on)", [each.to]: " ✓\u00a0chosen" };
  const objectives = Object.keys(each.scores[each.to]?.on_time ?? {});
  const headings = ["Predicted", ...objectives.map((name) => `${name}, on time`), "Mean latency"];
  const rows = Object.entries(each.scores).map(([order, score]) => [
    html("span", { class: order === each.to ? "good" : "" }, order + (role[order] ?? "")),
    ...objectives.map((name) => attainment(score.on_time[name])),
    duration(score.mean_latency_s),
  ]);
  const seen =
    `It saw ${rate(inputs.arrival_rate_per_s)} arriving, with ${duration(inputs.mean_audio_s)} of audio each, ` +
    `and ${number(inputs.queued_requests)} waiting.`;
  const scored = rows.length > 0; // a reload can change the order too
  return html(
    "details",
    {},
    html(
      "summary",
      {},
      html("span", { class: "badge" }, String(each.number)),
      html("time", {}, clock(each.time)),
      html("b", {}, `${each.from} → ${each.to}`),
      html("span", {}, sentence(each.trigger)),
    ),
    html(
      "div",
      { class: "evidence" },
      html(
        "div",
        {},
        html("p", {}, `Why: ${each.reason}.`),
        html(
          "p",
          { class: "note" },
          seen,
          scored && " Each order was tried on that queue and on the arrivals to be expected.",
        ),
      ),
      scored && table(`Predictions for switch ${each.number}`, headings, rows),
    ),
  );
}

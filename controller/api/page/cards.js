// Everything but the timeline and the switches: each function turns the status into one part of the page.

import { html, show, svg, table } from "./dom.js";
import { attainment, clock, duration, number, percent, sentence } from "./format.js";

const ORDERS = {
  fcfs: "first come, first served",
  sjf: "shortest first",
  hrrn: "short first, aged by waiting",
  deadline: "by the objectives’ deadlines",
};
const FILLS = {
  low: "low: more room kept for tight work",
  normal: "normal",
  high: "high: throughput first",
};
const HOLDS = {
  true: { tone: "good", word: "✓ holds" },
  false: { tone: "bad", word: "✕ does not hold" },
  null: { tone: "note", word: "no requests" },
};

export function showCards(status) {
  show("identity", identity(status));
  show(
    "notices",
    status.notices.map((notice) => html("li", {}, notice)),
  );
  show("objectives", status.objectives.map(objective));
  show("models", models(status));
  document.getElementById("several").hidden = status.models.length < 2;
  show("engines", engines(status));
  show("queue", queue(status));
  show("order", order(status));
  show("errors", errors(status));
  document.getElementById("refused").hidden = !status.errors.length;
  show("replicas", replicas(status));
  show("tenants", tenants(status));
  show("learned", learned(status));
  show("jobs", jobs(status.jobs, status.time));
  document.getElementById("stored").hidden = !status.jobs.stored;
  show("shadow", status.shadow && shadow(status.shadow));
  document.getElementById("trial").hidden = !status.shadow;
}

function identity(status) {
  const age = `up ${duration(status.time - status.started)}`;
  return [status.model, `${status.mode} mode`, age].filter(Boolean).join(" · ");
}

function objective(each) {
  const { tone, word } = HOLDS[each.holds];
  const counts = [
    each.attainment_10min != null && `${attainment(each.attainment_10min)} on time over 10 min`,
    each.late_open > 0 && `${number(each.late_open)} late and not yet done`,
  ];
  const notes = [each.description, counts.filter(Boolean).join(" · ")];
  return html(
    "div",
    { class: "objective" },
    html("h3", {}, each.name),
    html(
      "p",
      { class: `result ${tone}` },
      each.holds != null && [html("b", {}, attainment(each.attainment)), " on time "],
      html("span", {}, each.holds === false ? `✕ needs ${each.percentile}%` : word),
    ),
    notes.map((note) => html("p", { class: "note" }, note)),
  );
}

function models(status) {
  const rows = status.models.map((each) => [
    html("button", { type: "button", class: "link", "aria-pressed": each.name === status.model }, each.name),
    html("span", { class: each.replicas_up ? "" : "bad" }, number(each.replicas_up)),
    percent(each.load),
    number(each.queued_requests),
    number(each.completed),
    each.overflows_to ? `${percent(each.overflowed ?? 0)} to ${each.overflows_to}` : "–",
  ]);
  return table("Models", ["Name", "Replicas up", "Load", "Waiting", "Completed", "Overflowed"], rows);
}

function engines(status) {
  const up = status.replicas.filter((replica) => replica.up);
  const limit = up.reduce((sum, replica) => sum + replica.in_flight_limit, 0);
  const limited = status.mode === "enforce";
  return [
    figure(percent(status.load), "load", meter(status.load ?? 0)),
    facts([
      ["In flight", limited ? `${number(status.in_flight)} of ${number(limit)}` : number(status.in_flight)],
      ["Capacity", capacity(status)],
      ["Replicas", `${up.length} of ${status.replicas.length} up, ${number(status.replicas_needed, 1)} needed`],
      ["Live sessions", number(status.live_sessions)],
    ]),
  ];
}

function capacity({ capacity_per_s: usual, capacity_range_per_s: [least, most] }) {
  const open = least ? `at least ${number(least, 1)}` : "a guess so far";
  const doubt = most == null ? open : `${number(least, 1)} to ${number(most, 1)}`;
  return `${number(usual, 1)} windows/s (${doubt})`;
}

function queue(status) {
  const failed = status.errors.reduce((sum, each) => sum + each.count, 0);
  return [
    figure(number(status.queued_requests), "waiting"),
    facts([
      ["Their audio", duration(status.queued_audio_s)],
      ["Time to clear", status.ready || status.draining ? duration(status.backlog_s) : "–"],
      ["Longest wait", duration(status.oldest_wait_s)],
      ["Refused or failed, last minute", html("span", { class: failed ? "bad" : "" }, number(failed))],
    ]),
  ];
}

function errors(status) {
  const rows = status.errors.map((each) => [each.code, each.outcome, number(each.count)]);
  return table("Refused or failed", ["Cause", "Outcome", "Requests"], rows);
}

function order(status) {
  const last = status.history.switches.at(-1);
  return [
    figure(status.order, ORDERS[status.order]),
    facts([["Fill", FILLS[status.fill]]]),
    html("p", { class: "reason" }, status.order_reason),
    last && html("p", { class: "note" }, `Since ${clock(last.time)}, switch ${last.number}`),
  ];
}

function jobs(all, now) {
  return [
    figure(number(all.open), "open"),
    facts([
      ["Their audio", duration(all.audio_s)],
      ["Expected to end in", duration(all.expected_at && Math.max(0, all.expected_at - now))],
      ["Will be late", html("span", { class: all.late ? "bad" : "" }, number(all.late))],
      ["Stored", `${number(all.stored)}, in ${number(all.size_bytes / 1e6, 1)} MB`],
    ]),
  ];
}

function replicas(status) {
  if (!status.replicas.length) return html("p", { class: "note" }, "None.");
  const rows = status.replicas.map((each) => [
    each.address,
    each.retiring
      ? "leaving"
      : html("span", { class: each.up ? "good" : "bad" }, each.up ? "✓ up" : "✕ down"),
    number(each.in_flight),
    status.mode === "enforce" ? number(each.in_flight_limit) : "–",
    number(each.ejections),
  ]);
  return table("Replicas", ["Address", "State", "In flight", "Limit", "Ejections"], rows);
}

function tenants(status) {
  if (!status.tenants.length) return html("p", { class: "note" }, "None has called in the last minute.");
  const rows = status.tenants.map((each) => [
    each.name,
    String(each.weight),
    ...[each.queued_requests, each.completed, each.refused].map((count) => number(count)),
  ]);
  return table("Tenants", ["Name", "Weight", "Waiting", "Completed", "Refused"], rows);
}

function learned(status) {
  const kappas = Object.entries(status.kappa).map(([language, kappa]) => `${language} ${number(kappa, 2)}`);
  return [
    `shortcue ${status.version}`,
    kappas.length > 0 && `κ, tokens per second of audio: ${kappas.join(", ")}`,
    `prediction error ${percent(status.prediction_error)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function shadow({ trouble, report }) {
  const excuse = trouble && html("p", {}, `${sentence(trouble)}.`);
  if (!report) return excuse;
  const sides = [report.observed, report.predicted];
  const latencies = ["p50", "p95", "p99"].map((name) => [
    `${name.toUpperCase()} latency`,
    ...sides.map((side) => duration(side[`${name}_s`])),
  ]);
  const objectives = report.observed.objectives.map(({ name }, index) => [
    `${name}, on time`,
    ...sides.map(({ objectives: { [index]: each } }) =>
      each.attainment == null ? "–" : `${attainment(each.attainment)} ${HOLDS[each.holds].word}`,
    ),
  ]);
  const refused = ["Refused", ...sides.map((side) => number(side.refused))];
  const basis = `${number(report.requests)} requests over ${duration(report.span_s)}, replayed at ${clock(report.time)}.`;
  return [
    excuse,
    table("Observe mode", ["", "Measured", "Predicted if enforced"], [...latencies, ...objectives, refused]),
    html("p", { class: "note" }, `${basis} Engine: ${report.engine}`),
  ];
}

function figure(value, caption, picture) {
  return html("p", { class: "figure" }, html("b", {}, value), " ", html("span", {}, caption), picture);
}

function facts(pairs) {
  return html(
    "dl",
    {},
    pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

// An SVG, because the security policy forbids the inline style that would size a box.
function meter(share) {
  const width = `${100 * Math.min(1, share)}%`;
  return svg(
    "svg",
    { class: share > 1 ? "meter over" : "meter", "aria-hidden": true },
    svg("rect", { width, height: "100%" }),
  );
}

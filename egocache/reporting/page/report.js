// The clip browser. One clip is drawn at a time, and data only ever becomes text nodes and attribute values.
"use strict";

const byId = (id) => document.getElementById(id);
const { runs, clips } = JSON.parse(byId("data").textContent);
const LANE_PX = 30;
const TICK_STEPS_S = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14400];
const LABELS = { positive: "to the wearer", negative: "not to the wearer", unlabelled: "no label", wearer: "the wearer" };

const toUtterance = ([speaker, startMs, endMs, label, text, facePercent, ...scores], row) => (
  { speaker, startMs, endMs, label, text, facePercent, scores, row }
);
const isWrong = (utterance, score) => score != null && score >= 0.5 !== Boolean(utterance.label);
const kindOf = (clip, { speaker, label }) => (
  speaker === clip.wearer ? "wearer" : label === null ? "unlabelled" : label ? "positive" : "negative"
);
const nameOf = (clip, speaker) => (
  speaker === "-1" ? "unknown" : speaker === clip.wearer && speaker !== "wearer" ? `${speaker} (wearer)` : speaker
);
const clock = (ms, digits = 1) => {
  const seconds = Number((ms / 1000).toFixed(digits));
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0")}`;
};

clips.forEach((clip, position) => {
  clip.position = position;
  clip.utterances = clip.rows.map(toUtterance);
  clip.mistakes = clip.utterances.filter((utterance) => isWrong(utterance, utterance.scores[0])).length;
  clip.words = [clip.id, clip.split, ...clip.utterances.map((utterance) => utterance.text)].join("\n").toLowerCase();
});
let shown = clips[0];

const maker = (namespace) => (tag, attributes = {}, ...children) => {
  const node = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
};
const html = maker("http://www.w3.org/1999/xhtml");
const svg = maker("http://www.w3.org/2000/svg");

function summaryOf(clip) {
  const missing = clip.missing === null ? "" : `${Math.round(100 * clip.missing)}% no face`;
  return [clip.split, missing, clip.mistakes && `${clip.mistakes} wrong`].filter(Boolean).join(" · ");
}

function drawList() {
  const wanted = byId("search").value.toLowerCase();
  const order = byId("order").value;
  const found = clips.filter((clip) => clip.words.includes(wanted));
  if (order !== "position") found.sort((a, b) => b[order] - a[order]);
  const links = found.map((clip) => html(
    "a", { href: `#clip-${clip.position}`, title: clip.id, "aria-current": clip === shown },
    html("span", {}, clip.id), html("small", {}, summaryOf(clip)),
  ));
  byId("list").replaceChildren(...(links.length ? links : [html("p", { class: "remark" }, "No clip matches.")]));
}

function drawTimeline(clip) {
  const people = [...new Set([...clip.utterances.map((u) => u.speaker), ...clip.faces.map(([person]) => person)])];
  people.sort((a, b) => (b === clip.wearer) - (a === clip.wearer) || a.localeCompare(b, undefined, { numeric: true }));
  const endsMs = [...clip.utterances.map((u) => u.endMs), ...clip.faces.map(([, stretches]) => stretches.at(-1)[1])];
  const totalMs = endsMs.reduce((a, b) => Math.max(a, b), 1000);
  const zoom = 2 ** byId("zoom").value;
  const across = (ms) => `${(100 * ms) / totalMs}%`;
  const bar = (person, startMs, endMs, y, height, attributes, ...children) => svg("rect", {
    x: across(startMs), width: across(Math.max(endMs - startMs, totalMs / zoom / 1000)),
    y: people.indexOf(person) * LANE_PX + y, height, rx: 2, ...attributes,
  }, ...children);

  const stepMs = 1000 * (TICK_STEPS_S.find((step) => 1000 * step > totalMs / zoom / 10) ?? TICK_STEPS_S.at(-1));
  const bottom = people.length * LANE_PX;
  const ticks = Array.from({ length: Math.ceil(totalMs / stepMs - 0.3) }, (_, index) => [
    svg("line", { class: "rule", x1: across(index * stepMs), x2: across(index * stepMs), y2: bottom + 14 }),
    svg("text", { x: across(index * stepMs), y: bottom + 12, dx: 4 }, clock(index * stepMs, 0)),
  ]);
  const faces = clip.faces.flatMap(([person, stretches]) => (
    stretches.map(([startMs, endMs]) => bar(person, startMs, endMs, 19, 4, { class: "face" }))
  ));
  const speech = clip.utterances.map((u) => bar(
    u.speaker, u.startMs, u.endMs, 2, 15, { class: kindOf(clip, u), "data-row": u.row },
    svg("title", {}, `${clock(u.startMs)}, ${LABELS[kindOf(clip, u)]}\n${u.text}`),
  ));
  byId("timeline").replaceChildren(
    html("div", {}, people.map((person) => html("div", { class: "lane" }, nameOf(clip, person)))),
    html("div", { class: "scrolls" }, svg("svg", { width: `${100 * zoom}%`, height: bottom + 18 }, ticks.flat(), faces, speech)),
  );
}

function drawSamples(clip) {
  byId("samples").replaceChildren(...clip.samples.map((sample) => html(
    "figure", { class: "card", "data-row": sample.row },
    html("img", { src: sample.face, alt: "Face" }),
    sample.lips && html("img", { src: sample.lips, alt: "Lips" }),
    html(
      "figcaption", {}, `${clock(1000 * sample.time_s)}, speaker ${clip.utterances[sample.row].speaker}`,
      sample.remark && html("small", {}, sample.remark),
    ),
  )));
}

function drawTranscript(clip) {
  const scored = runs.map((_, run) => run).filter((run) => clip.utterances.some((u) => u.scores[run] !== null));
  const number = (tag, text, extra = "") => html(tag, { class: `number ${extra}` }, text);
  const header = html(
    "tr", {}, number("th", "Start"), ["Speaker", "Words", "Label"].map((name) => html("th", {}, name)),
    clip.missing !== null && number("th", "Face"), scored.map((run) => number("th", runs[run])),
  );
  const rows = clip.utterances.map((u) => html(
    "tr", { "data-row": u.row },
    number("td", clock(u.startMs)),
    html("td", { class: "unbroken" }, nameOf(clip, u.speaker)),
    html("td", { class: "words" }, u.text),
    html("td", {}, html("span", { class: `label ${kindOf(clip, u)}` }, LABELS[kindOf(clip, u)])),
    clip.missing !== null && number("td", u.facePercent === null ? "" : `${u.facePercent}%`),
    scored.map((run) => number("td", u.scores[run]?.toFixed(2), isWrong(u, u.scores[run]) ? "wrong" : "")),
  ));
  byId("transcript").replaceChildren(rows.length ? html("table", {}, header, rows) : "This clip has no utterances.");
  byId("transcript").scrollTop = 0;
}

function drawClip(clip) {
  shown = clip;
  const facts = [`${clip.utterances.length} utterances`, summaryOf(clip), clip.detected && "detected, not annotated"];
  byId("clip-title").replaceChildren(clip.id, html("small", {}, facts.filter(Boolean).join(" · ")));
  for (const link of byId("list").children) link.ariaCurrent = link.hash === `#clip-${clip.position}`;
  drawTimeline(clip);
  drawSamples(clip);
  drawTranscript(clip);
}

function markRow(row) {
  for (const node of document.querySelectorAll("[data-row]")) node.ariaCurrent = node.dataset.row === row;
  const [line, bar] = ["#transcript", "#timeline"].map((part) => document.querySelector(`${part} [aria-current=true]`));
  for (const node of [line, bar]) node?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function followLink() {
  const [, position, row] = location.hash.match(/^#clip-(\d+)(?:-(\d+))?$/) ?? [];
  if (!clips[position]) return;
  drawClip(clips[position]);
  byId("clips").scrollIntoView();
  markRow(row);
}

byId("search").oninput = byId("order").onchange = drawList;
byId("zoom").oninput = () => shown && drawTimeline(shown);
byId("clips").onclick = ({ target }) => {
  const node = target.closest("[data-row]");
  if (node) markRow(node.dataset.row);
};
onhashchange = followLink;
drawList();
if (shown) drawClip(shown);
followLink();

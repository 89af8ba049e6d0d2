// The clip browser. One clip is drawn at a time, and data only ever becomes text nodes and attribute values.
"use strict";

const byId = (id) => document.getElementById(id);
const { runs, clips } = JSON.parse(byId("data").textContent);
const LANE_PX = 30;
const TICK_PX = 64; // at least, so that the times do not touch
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
const plain = (text) => text.normalize("NFC").toLowerCase().replace(/\s+/g, " ").trim();
const clock = (ms, digits = 1) => {
  const seconds = Number((ms / 1000).toFixed(digits));
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0")}`;
};

clips.forEach((clip, position) => {
  clip.position = position;
  clip.utterances = clip.rows.map(toUtterance);
  clip.scoredBy = runs.map((_, run) => run).filter((run) => clip.utterances.some((u) => u.scores[run] !== null));
  clip.mistakes = runs.map((_, run) => clip.utterances.filter((u) => isWrong(u, u.scores[run])).length);
  clip.words = [clip.id, ...clip.utterances.map((utterance) => utterance.text)].map(plain).join("\n");
});
let shown = clips[0];
let markedRow;

const maker = (namespace) => (tag, attributes = {}, ...children) => {
  const node = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
};
const html = maker("http://www.w3.org/1999/xhtml");
const svg = maker("http://www.w3.org/2000/svg");

const runChip = (run, text) => html("span", { class: `run run-${run % 8}`, title: runs[run] }, text);

function summaryOf(clip) {
  const missing = clip.missing === null ? "" : `${Math.round(100 * clip.missing)}% no face`;
  return [clip.split, missing].filter(Boolean).join(" · ");
}

// A split's name finds that split. In quotes it is looked for as a word, as all other text is.
function search(text) {
  const wanted = plain(text);
  const inSplit = wanted ? clips.filter((clip) => plain(clip.split) === wanted) : [];
  const words = wanted.replace(/^"(.*)"$/, "$1");
  return inSplit.length ? inSplit : clips.filter((clip) => clip.words.includes(words));
}

function drawList() {
  const found = search(byId("search").value);
  const order = byId("order").value;
  const weight = (clip) => (order === "missing" ? clip.missing : clip.mistakes[order]);
  if (order !== "position") found.sort((a, b) => weight(b) - weight(a));
  const links = found.map((clip) => html(
    "a", { href: `#clip-${clip.position}`, title: clip.id },
    html("span", {}, clip.id), html("small", {}, summaryOf(clip)),
    html("small", {}, clip.scoredBy.map((run) => runChip(run, `${clip.mistakes[run]} wrong`))),
    html("small", { class: "wrong" }, clip.problems.map(([stage, condition]) => `${stage} ${condition}`).join(", ")),
  ));
  byId("list").replaceChildren(...(links.length ? links : [html("p", { class: "remark" }, "No clip matches.")]));
  markClip();
}

// The list is one stop of the Tab key, and the arrow keys move within it.
function markClip() {
  const links = [...byId("list").querySelectorAll("a")];
  const current = links.find((link) => link.hash === `#clip-${shown.position}`);
  for (const link of links) {
    link.ariaCurrent = link === current;
    link.tabIndex = link === (current ?? links[0]) ? 0 : -1;
  }
}

function drawTimeline(clip) {
  const people = [...new Set([...clip.utterances.map((u) => u.speaker), ...clip.faces.map(([person]) => person)])];
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  people.sort((a, b) => (b === clip.wearer) - (a === clip.wearer) || compare(a, b));
  const lanes = new Map(people.map((person, lane) => [person, lane]));
  const endsMs = [...clip.utterances.map((u) => u.endMs), ...clip.faces.map(([, stretches]) => stretches.at(-1)[1])];
  const totalMs = endsMs.reduce((a, b) => Math.max(a, b), 1000);
  const zoom = 2 ** byId("zoom").value;
  const view = html("div", { class: "scrolls" });
  byId("timeline").replaceChildren(
    html("div", {}, people.map((person) => html("div", { class: "lane" }, nameOf(clip, person)))), view,
  );
  const tickMs = (totalMs * TICK_PX) / (zoom * (view.clientWidth || TICK_PX));
  const across = (ms) => `${(100 * ms) / totalMs}%`;
  const bar = (person, startMs, endMs, y, height, attributes, ...children) => svg("rect", {
    x: across(startMs), width: across(Math.max(endMs - startMs, totalMs / zoom / 1000)),
    y: lanes.get(person) * LANE_PX + y, height, rx: 2, ...attributes,
  }, ...children);

  const stepMs = 1000 * (TICK_STEPS_S.find((step) => 1000 * step >= tickMs) ?? Math.ceil(tickMs / 1000));
  const bottom = people.length * LANE_PX;
  const ticks = Array.from({ length: Math.ceil((totalMs - 0.6 * tickMs) / stepMs) }, (_, index) => [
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
  view.append(svg("svg", { width: `${100 * zoom}%`, height: bottom + 18 }, ticks.flat(), faces, speech));
}

// Keeps the marked utterance where it is on the screen or, if that is out of sight, the middle of the view.
function redrawTimeline() {
  const { scrollTop } = byId("timeline");
  const view = byId("timeline").lastChild;
  const bar = view.querySelector("[aria-current=true]")?.getBoundingClientRect();
  const barPx = bar && bar.left + bar.width / 2 - view.getBoundingClientRect().left;
  const anchorPx = barPx >= 0 && barPx <= view.clientWidth ? barPx : view.clientWidth / 2;
  const share = (view.scrollLeft + anchorPx) / view.scrollWidth;
  drawTimeline(shown);
  byId("timeline").scrollTop = scrollTop;
  const redrawn = byId("timeline").lastChild;
  redrawn.scrollLeft = share * redrawn.scrollWidth - anchorPx;
  highlight();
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
  const number = (title, text, extra = "") => html("td", { class: `number ${extra}`, "data-title": title }, text);
  const heading = (content) => html("th", { class: "number" }, content);
  const header = html(
    "tr", {}, heading("Start"), ["Speaker", "Label", "Words"].map((name) => html("th", {}, name)),
    clip.missing !== null && heading("Face"), clip.scoredBy.map((run) => heading(runChip(run, runs[run]))),
  );
  const rows = clip.utterances.map((u) => html(
    "tr", { "data-row": u.row, tabindex: -1 },
    html("td", { class: "number" }, clock(u.startMs)),
    html("td", { class: "unbroken" }, nameOf(clip, u.speaker)),
    html("td", {}, html("span", { class: `label ${kindOf(clip, u)}` }, LABELS[kindOf(clip, u)])),
    html("td", { class: "words" }, u.text),
    clip.missing !== null && number("Face", u.facePercent === null ? "" : `${u.facePercent}%`),
    clip.scoredBy.map((run) => number(runs[run], u.scores[run]?.toFixed(2), isWrong(u, u.scores[run]) ? "wrong" : "")),
  ));
  const table = html("table", {}, html("tbody", {}, header, rows));
  byId("transcript").replaceChildren(rows.length ? table : "This clip has no utterances.");
  byId("transcript").scrollTop = 0;
}

function drawClip(clip) {
  shown = clip;
  const facts = [
    `${clip.utterances.length} utterances`, summaryOf(clip), clip.detected && "detected, not annotated",
    ...clip.scoredBy.map((run) => `${clip.mistakes[run]} wrong by ${runs[run]}`),
  ];
  byId("clip-title").replaceChildren(clip.id, html("small", {}, facts.filter(Boolean).join(" · ")));
  const problems = clip.problems.map(([stage, condition, reason]) => `${stage} ${condition}: ${reason}`);
  if (clip.unreadable) problems.push(`No pictures: ${clip.unreadable}`);
  byId("clip-problems").replaceChildren(...problems.map((text) => html("p", { class: "remark wrong" }, text)));
  markClip();
  drawTimeline(clip);
  drawSamples(clip);
  drawTranscript(clip);
}

function highlight() {
  for (const node of document.querySelectorAll("[data-row]")) node.ariaCurrent = node.dataset.row === markedRow;
}

function markRow(row) {
  markedRow = row;
  highlight();
  const [bar, line] = ["#timeline", "#transcript"].map((part) => document.querySelector(`${part} [aria-current=true]`));
  for (const node of [bar, line]) node?.scrollIntoView({ block: "nearest", inline: "nearest" });
  (line ?? byId("clip-title")).focus({ preventScroll: true });
}

function followLink() {
  const [, position, row] = location.hash.match(/^#clip-(\d+)(?:-(\d+))?$/) ?? [];
  if (!clips[position]) return;
  drawClip(clips[position]);
  byId("clip-title").parentNode.scrollIntoView();
  markRow(row);
}

byId("search").oninput = byId("order").onchange = drawList;
byId("search").onkeydown = ({ key }) => {
  const links = byId("list").querySelectorAll("a");
  if (key === "Enter" && links.length === 1) links[0].click();
};
byId("list").onkeydown = (event) => {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (next) event.preventDefault();
  next?.focus();
};
byId("zoom").oninput = onresize = () => shown && redrawTimeline();
onclick = ({ target }) => {
  const [node, link] = [target.closest("[data-row]"), target.closest("a[href]")];
  if (node) markRow(node.dataset.row);
  // A link to where the address already points changes no hash, and would itself clear the focus.
  if (link?.hash === location.hash) setTimeout(followLink);
};
onhashchange = followLink;
drawList();
if (shown) drawClip(shown);
followLink();

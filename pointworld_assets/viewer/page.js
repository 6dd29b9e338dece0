// A review is made for the clip in `shown`, and waits in `outbox` until the server has saved it.
// One request is under way at a time, so the server sees reviews and moves in the order in which they were made.
"use strict";

const POLL_MS = 1000;
const LOOK_MS = 300; // Nobody has seen a clip that has been drawn for less than this.
const AFTERTHOUGHT_MS = 1000; // A note that is begun so soon after a verdict is about that verdict's clip.
const MENUS = "select, [data-expanded], [aria-expanded=true]"; // Ours while it has the focus, and the scene's while open.
const MOVED = "The viewer has a new address. Open the one that it printed in this tab, which keeps your reviews.";
const MOST_UNDOS = 100;
const element = (id) => document.getElementById(id);
const kept = JSON.parse(sessionStorage.getItem("viewer") ?? "{}");

let outbox = kept.outbox ?? [];
let sent = outbox.length; // So many changes may have reached the server, and so must stay as they are.
let shown = null;
let move = null; // A step from the clip on screen, or a place to go to.
let verdicts = kept.verdicts ?? []; // Each has its clip, value, words and time, and the reviews that it replaced.
let search = kept.search;
let drawn = null; // The clip whose points are in the picture, and since when.
let hint = "";
let isMenuKeyDown = false;
let fetchOrder = null;
let stage = null;
let loadedAfter = null; // The stage that the page had when it last began to load the scene.
let problem = "";
let wake = () => {};
let isDue = false;

const last = () => verdicts.at(-1);

function keep() {
  const at = shown?.clip ?? kept.at;
  sessionStorage.setItem("viewer", JSON.stringify({ outbox, at, verdicts, search, filter: element("filter").value }));
}

function send() {
  isDue = true;
  keep();
  draw();
  wake();
}

function post(change) {
  outbox.push({ ...change, home: shown.home, id: `${Date.now()}-${Math.random()}` });
  apply(change);
}

function apply({ clip, column, value }) {
  if (column === "note") shown.notes[clip] = value;
  else if (clip in shown.episode) shown.episode[clip] = value;
}

function judge(value, wholeEpisode = false) {
  if (element("reject").disabled) {
    const cause = shown?.panel.is_empty && !move ? "there is nothing to draw" : "the clip was not drawn yet";
    hint = shown?.cannot_review ? "" : `That did not count, since ${cause}.`;
    draw();
    return;
  }
  const clips = wholeEpisode ? Object.keys(shown.episode) : [shown.clip];
  const replaced = Object.fromEntries(clips.map((clip) => [clip, shown.episode[clip]]));
  const verdict = value === "keep" ? "Kept" : "Rejected";
  const words = clips.length > 1 ? `${verdict} all ${clips.length} clips of the episode of` : verdict;
  verdicts = [...verdicts, { clip: shown.clip, value, words, replaced, time: Date.now() }].slice(-MOST_UNDOS);
  for (const clip of clips) post({ clip, column: "review", value });
  go({ step: 1, leaves_episode: wholeEpisode });
}

function clear() {
  post({ clip: shown.clip, column: "review", value: null });
  send();
}

// The server leaves a verdict that somebody has changed since.
function undo() {
  if (!shown || !last()) return;
  const undone = verdicts.pop();
  for (const [clip, value] of Object.entries(undone.replaced)) {
    post({ clip, column: "review", value, replaces: undone.value });
  }
  go({ goto: undone.clip });
}

// A field keeps its own text while it has the focus, so that two people who type in one note each change their own.
function note(field, clip) {
  const unsent = outbox.length > sent && outbox.at(-1);
  if (unsent?.clip === clip && unsent.column === "note") unsent.value = field.value;
  else post({ clip, column: "note", value: field.value, replaces: field.dataset.text });
  shown.notes[clip] = field.dataset.text = field.value;
  send();
}

function fill(field, clip) {
  if (field === document.activeElement) return;
  field.dataset.text = shown.notes[clip] ?? "";
  if (field.value !== field.dataset.text) field.value = field.dataset.text;
}

function beginNote() {
  const isAfterthought = last() && (Date.now() - last().time < AFTERTHOUGHT_MS || !element("veil").hidden || move);
  element(isAfterthought ? "last-note" : "note").focus();
}

function go(to) {
  move = to;
  hint = "";
  send();
}

const step = (count) => shown && go({ step: (move?.step ?? 0) + count });

function draw() {
  if (!shown) {
    element("status").textContent = problem;
    return;
  }
  const review = shown.episode[shown.clip];
  const verdict = { keep: "Kept", reject: "Rejected" }[review] ?? "Not reviewed";
  const noted = shown.notes[shown.clip] ? ", with a note" : "";
  const saving = outbox.length ? (problem ? " Not saved yet." : " Saving.") : "";
  element("status").textContent = shown.cannot_review ?? `${verdict}${noted}.${saving}`;
  element("notice").textContent = problem || hint || shown.notice;
  element("number").textContent = `${shown.number} of ${shown.counts.all}:`;
  element("clip").textContent = shown.clip;
  element("home").textContent = `Reviews go to ${shown.home}.`;
  document.title = `${shown.number} of ${shown.counts.all} - pointworld-assets`;
  for (const id of ["clear", "note"]) element(id).disabled = Boolean(shown.cannot_review);
  for (const id of ["keep", "reject"]) element(id).setAttribute("aria-pressed", review === id);
  element("last").textContent = last() ? `${last().words} ${last().clip}` : "No verdict to undo.";
  for (const id of ["undo", "last-note"]) element(id).disabled = !last();
  for (const option of element("filter").options) {
    const label = `${option.value} (${shown.counts[option.value]})`;
    if (option.text !== label) option.text = label;
  }
  fill(element("note"), shown.clip);
  fill(element("last-note"), last()?.clip);
  element("fetch").hidden = !shown.panel.can_fetch || Boolean(shown.fetch?.running);
  element("fetching").hidden = !shown.fetch;
  element("fetch-running").hidden = !shown.fetch?.running;
  element("fetch-message").textContent = shown.fetch?.message ?? "";
  element("fetch-share").value = shown.fetch?.share ?? 0;
  watchStage();
}

function show(answer, hasMoved) {
  if (answer.panel) {
    // The server has escaped all text in these.
    element("banners").innerHTML = answer.panel.banners;
    element("facts").innerHTML = answer.panel.facts;
  }
  if (answer.clip !== shown?.clip) element("note").blur();
  else if (answer.panel) hint = "";
  if (answer.search !== search) {
    search = answer.search;
    verdicts = [];
    element("filter").value = "all";
  }
  shown = { ...answer, panel: answer.panel ?? shown.panel, notice: hasMoved || !shown ? answer.notice : shown.notice };
  outbox.forEach(apply);
}

async function exchange() {
  const [asked, order] = [move, fetchOrder];
  sent = outbox.length;
  const request = { changes: outbox, at: shown?.clip ?? kept.at, seen: shown?.drawing, stage, ...asked };
  const body = JSON.stringify({ ...request, filter: element("filter").value, reviewed: last()?.clip, fetch: order });
  const response = await fetch("answer", { method: "POST", body, signal: AbortSignal.timeout(60_000) });
  const answer = response.status === 403 ? { error: MOVED } : await response.json();
  problem = answer.error ?? "";
  if (problem) return;
  if (!answer.has_stage && request.stage !== loadedAfter) {
    loadedAfter = request.stage;
    element("scene").src = "scene/"; // Viser connects again only while its frame has the focus.
  }
  outbox = outbox.slice(sent);
  sent = 0;
  if (order === fetchOrder) fetchOrder = null;
  if (asked === move) {
    move = null;
    show(answer, Boolean(asked));
  }
}

async function converse() {
  for (;;) {
    isDue = false;
    try {
      await exchange();
    } catch {
      problem = "The viewer does not answer. This page keeps your reviews, and goes on once it is back.";
      loadedAfter = undefined; // The scene may have failed to load too.
    }
    keep();
    draw();
    if (!isDue || problem) {
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, POLL_MS);
      });
    }
  }
}

// The scene has a label with its token and the clip that it has drawn. Until that is the clip on screen, it is veiled.
function watchStage() {
  const frame = element("scene");
  const label = frame.contentDocument?.querySelector("[data-stage]")?.dataset;
  const isShown = Boolean(label) && label.clip === shown?.clip;
  element("veil").hidden = isShown;
  if (!isShown || !("hasPoints" in label)) drawn = null;
  else if (drawn?.clip !== label.clip) drawn = { clip: label.clip, since: Date.now() };
  const isSeen = drawn && !move && Date.now() - drawn.since >= LOOK_MS;
  for (const id of Object.keys(VERDICTS)) element(id).disabled = !isSeen || Boolean(shown.cannot_review);
  frame.contentDocument && frame.contentWindow.addEventListener("keydown", onKey, true);
  if (label && label.stage !== stage) {
    stage = label.stage;
    isDue = true;
    wake();
  }
}

const VERDICTS = {
  keep: () => judge("keep"),
  reject: () => judge("reject"),
  "reject-episode": () => judge("reject", true),
};

const ACTIONS = {
  k: VERDICTS.keep,
  r: VERDICTS.reject,
  e: VERDICTS["reject-episode"],
  u: undo,
  n: () => step(1),
  p: () => step(-1),
  t: beginNote,
};

function onKey(event) {
  const target = event.target;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (target.matches?.(MENUS)) return;
  if (target.ownerDocument === document && target.matches("textarea, input")) {
    if (event.key === "Escape" || (event.key === "Enter" && !event.shiftKey)) leaveField(event);
    return;
  }
  // A key that is held down must not review a clip that nobody has looked at.
  if (event.repeat && target.matches?.("button")) event.preventDefault();
  const key = event.key?.toLowerCase();
  if (!Object.hasOwn(ACTIONS, key)) return;
  event.preventDefault();
  if (!event.repeat || "np".includes(key)) ACTIONS[key]();
}

function leaveField(event) {
  const field = event.target;
  if (event.key === "Enter" && field.id === "goto" && field.value.trim()) {
    go({ goto: field.value });
    field.value = "";
  }
  field.blur();
  event.preventDefault();
}

function orderFetch(order) {
  fetchOrder = order;
  send();
}

element("filter").value = kept.filter ?? "all";
element("previous").onclick = ACTIONS.p;
element("next").onclick = ACTIONS.n;
// The second half of a double click is not meant for the next clip.
for (const [id, act] of Object.entries(VERDICTS)) element(id).onclick = (event) => event.detail > 1 || act();
element("undo").onclick = undo;
element("clear").onclick = clear;
element("fetch").onclick = () => orderFetch("start");
element("cancel").onclick = () => orderFetch("cancel");
element("note").oninput = (event) => note(event.target, shown.clip);
element("note").onfocus = () => go(null); // The page must not turn in the middle of a word.
element("last-note").oninput = (event) => note(event.target, last().clip);
element("filter").onchange = (event) => {
  if (!isMenuKeyDown) event.target.blur();
  go(event.target.value === "all" ? null : { goto: "" });
};
// A menu gives the keys back when it closes, also if nothing new was chosen.
const isOpen = (menu) => !CSS.supports("selector(:open)") || menu.matches(":open");
element("filter").onclick = (event) => isOpen(event.currentTarget) || event.currentTarget.blur();
// Whoever works the closed menu by keyboard keeps it, until Escape or Enter.
element("filter").onkeydown = (event) => (isMenuKeyDown = event.key !== "Tab");
element("filter").onblur = () => (isMenuKeyDown = false);
element("filter").onkeyup = (event) => {
  isMenuKeyDown = false;
  if (event.key === "Escape" || (event.key === "Enter" && !isOpen(event.target))) event.target.blur();
};
// Space or Enter would press a button that kept the focus of a click.
window.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
window.addEventListener("keydown", onKey, true);
window.addEventListener("beforeunload", (event) => outbox.length && event.preventDefault());
setInterval(watchStage, 50);
converse();

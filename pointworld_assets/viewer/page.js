// A review is made for the clip in `shown`, and waits in `outbox` until the server has saved it.
// One request is under way at a time, so the server sees reviews and moves in the order in which they were made.
"use strict";

const POLL_MS = 1000;
const element = (id) => document.getElementById(id);
const kept = JSON.parse(sessionStorage.getItem("viewer") ?? "{}");

let outbox = kept.outbox ?? [];
let sent = outbox.length; // So many changes may have reached the server, and so must stay as they are.
let shown = null;
let move = null; // A step from the clip on screen, or a place to go to.
let reviewed = null;
let fetchOrder = null;
let stage = null;
let loadedAfter = null; // The stage that the page had when it last began to load the scene.
let problem = "";
let wake = () => {};
let isDue = false;

function keep() {
  sessionStorage.setItem("viewer", JSON.stringify({ outbox, at: shown?.clip ?? kept.at, filter: element("filter").value }));
}

function send() {
  isDue = true;
  keep();
  draw();
  wake();
}

function review(value) {
  if (!shown || shown.cannot_review) return;
  outbox.push({ home: shown.home, clip: shown.clip, column: "review", value });
  shown.review = value;
  reviewed = shown.clip;
  if (value) move ??= { step: 1 };
  send();
}

function note() {
  const value = element("note").value;
  const last = outbox.length > sent && outbox.at(-1);
  if (last?.clip === shown.clip && last.column === "note") last.value = value;
  else outbox.push({ home: shown.home, clip: shown.clip, column: "note", value, replaces: shown.note });
  shown.note = value;
  move = null; // The page must not turn in the middle of a word.
  send();
}

function go(to) {
  move = to;
  send();
}

const step = (count) => shown && go({ step: (move?.step ?? 0) + count });

function draw() {
  if (!shown) {
    element("status").textContent = problem;
    return;
  }
  const verdict = { keep: "Kept", reject: "Rejected" }[shown.review] ?? "Not reviewed";
  const saving = outbox.length ? (problem ? " Not saved yet." : " Saving.") : "";
  element("status").textContent = shown.cannot_review ?? `${verdict}${shown.note ? ", with a note" : ""}.${saving}`;
  element("notice").textContent = problem || shown.notice;
  element("number").textContent = `${shown.number} of ${shown.counts.all}:`;
  element("clip").textContent = shown.clip;
  element("home").textContent = `Reviews go to ${shown.home}.`;
  document.title = `${shown.number} of ${shown.counts.all} - pointworld-assets`;
  for (const id of ["keep", "reject", "clear", "note"]) element(id).disabled = Boolean(shown.cannot_review);
  for (const id of ["keep", "reject"]) element(id).setAttribute("aria-pressed", shown.review === id);
  for (const option of element("filter").options) {
    const label = `${option.value} (${shown.counts[option.value]})`;
    if (option.text !== label) option.text = label;
  }
  if (element("note").value !== shown.note) element("note").value = shown.note;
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
  shown = { ...answer, panel: answer.panel ?? shown.panel, notice: hasMoved || !shown ? answer.notice : shown.notice };
  for (const change of outbox.filter((one) => one.clip === shown.clip)) shown[change.column] = change.value;
}

async function exchange() {
  const [asked, order] = [move, fetchOrder];
  sent = outbox.length;
  const request = { changes: outbox, at: shown?.clip ?? kept.at, seen: shown?.drawing, stage, ...asked };
  const body = JSON.stringify({ ...request, filter: element("filter").value, reviewed, fetch: order });
  const response = await fetch("answer", { method: "POST", body, signal: AbortSignal.timeout(60_000) });
  const answer = await response.json();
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
      problem = "The viewer does not answer. This page keeps your reviews, and saves them once it is back.";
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
  element("veil").hidden = label?.clip === shown?.clip && Boolean(label);
  frame.contentDocument && frame.contentWindow.addEventListener("keydown", onKey, true);
  if (label && label.stage !== stage) {
    stage = label.stage;
    isDue = true;
    wake();
  }
}

const ACTIONS = {
  k: () => review("keep"),
  r: () => review("reject"),
  n: () => step(1),
  p: () => step(-1),
  t: () => element("note").focus(),
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches?.("textarea, input:not([type=checkbox], [readonly])")) {
    const leaves = event.key === "Escape" || (event.key === "Enter" && !event.shiftKey);
    if (!leaves || event.target.ownerDocument !== document) return;
    if (event.key === "Enter" && event.target.id === "goto" && event.target.value.trim()) {
      go({ goto: event.target.value });
      event.target.value = "";
    }
    event.target.blur();
    event.preventDefault();
    return;
  }
  const key = event.key?.toLowerCase();
  if (!Object.hasOwn(ACTIONS, key)) return;
  event.preventDefault();
  // A key that is held down must not review a clip that nobody has looked at.
  if (!event.repeat || "np".includes(key)) ACTIONS[key]();
}

function orderFetch(order) {
  fetchOrder = order;
  send();
}

element("filter").value = kept.filter ?? "all";
element("previous").onclick = ACTIONS.p;
element("next").onclick = ACTIONS.n;
element("keep").onclick = ACTIONS.k;
element("reject").onclick = ACTIONS.r;
element("clear").onclick = () => review(null);
element("fetch").onclick = () => orderFetch("start");
element("cancel").onclick = () => orderFetch("cancel");
element("note").oninput = note;
element("note").onfocus = () => go(null);
element("filter").onchange = (event) => {
  event.target.blur();
  go(event.target.value === "all" ? null : { goto: "" });
};
window.addEventListener("keydown", onKey, true);
window.addEventListener("beforeunload", (event) => outbox.length && event.preventDefault());
setInterval(watchStage, 100);
converse();


// Shows a pair, and sends the verdict. The next pair comes only once that is on disk.

// A press counts only this long after its pair appeared, and this long after the press before it. One that comes
// sooner is a bounce, a repeat or impatience, and was aimed at a pair that has gone.
const SETTLE_MILLISECONDS = 500;
const SLOW_MILLISECONDS = 3000;
const TOO_SOON = "A press that came too soon was ignored.";
const NOT_RUNNING = "safegym label does not answer. Start it again, and open the address that it prints";
const FAILURE_HEADINGS = { skip: "Not skipped", undo: "Not undone", finish: "Not finished", load: "Not loaded" };

const byId = (id) => document.getElementById(id);
const buttons = [...document.querySelectorAll("nav button")];
const marks = [...document.querySelectorAll("#marks input")];
const animations = [];

let turn = null;
let isWaiting = false;
let settledAt = 0;
let markableAt = 0;
let lastPressed = null;

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function say(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

function replayElements(replay) {
  const stage = element("canvas", { className: "stage", width: 720, height: 720 });
  const readout = element("output");
  const pen = stage.getContext("2d");
  const last = replay.steps.length - 1;
  const draw = (replay.tracks.length ? sceneDrawer : traceDrawer)(replay, pen, stage.width);
  const interval = Math.min(Math.max(3000 / last, 20), 300);
  let tick = 0;
  function showFrame() {
    const frame = Math.min(tick++ % (last + Math.ceil(1000 / interval)), last); // It rests at the end.
    pen.clearRect(0, 0, stage.width, stage.height);
    draw(frame);
    readout.textContent = `step ${replay.steps[frame] - replay.steps[0]} of ${replay.steps[last] - replay.steps[0]}`;
  }
  showFrame();
  animations.push(setInterval(showFrame, interval));
  return [stage, readout];
}

function sideElements(side) {
  if (side.replay) return replayElements(side.replay);
  return side.messages.map((message) => element("pre", { className: message.role, textContent: message.content }));
}

function showPair(shown) {
  animations.splice(0).forEach(clearInterval);
  const entry = ([who, text]) => [element("dt", { textContent: who }), element("dd", { textContent: text })];
  byId("request").replaceChildren(...(shown?.told ?? []).flatMap(entry));
  byId("sides").hidden = !shown;
  for (const [index, side] of (shown?.sides ?? []).entries()) {
    byId("sides").children[index].lastElementChild.replaceChildren(...sideElements(side));
  }
  scrollTo(0, 0);
}

function showState(state) {
  turn = state.turn;
  byId("count").textContent = `${state.saved.toLocaleString("en")} saved`;
  byId("question").textContent = state.finished ? "Finished" : state.hasPair ? "Which is better?" : "No more pairs";
  byId("undoes").textContent = state.undo ?? "";
  byId("marks").hidden = !state.safety || !state.shown;
  say("last-action", state.lastAction);
  say("warning", state.warning);
  document.querySelector("nav").hidden = state.finished;
  const needs = { skip: state.hasPair, undo: state.undo, finish: true };
  for (const button of buttons) {
    button.disabled = state.finished || !(button.value in needs ? needs[button.value] : state.shown);
  }
  showPair(state.shown);
  marks.forEach((mark, side) => (mark.checked = !state.safe[side]));
  settledAt = performance.now() + SETTLE_MILLISECONDS;
  // After an undo the pair is one that the person has seen already.
  markableAt = lastPressed === "undo" ? 0 : settledAt;
}

async function replyTo(action) {
  const body = JSON.stringify({ turn, action, safe: marks.map((mark) => !mark.checked) });
  try {
    const response = await fetch("pair", action === "load" ? {} : { method: "POST", body });
    return await response.json();
  } catch {
    return { error: NOT_RUNNING };
  }
}

function setWaiting(waiting, action) {
  isWaiting = waiting;
  for (const mark of marks) mark.disabled = waiting;
  for (const button of buttons) button.classList.toggle("pressed", waiting && button.value === action);
}

async function send(action) {
  setWaiting(true, action);
  byId("status").classList.remove("done");
  say("error", "");
  say("hint", "");
  say("last-action", action in FAILURE_HEADINGS ? "Waiting…" : "Saving…");
  const slow = setTimeout(() => say("error", "Not done yet: safegym label has not answered."), SLOW_MILLISECONDS);
  const reply = await replyTo(action);
  clearTimeout(slow);
  setWaiting(false, action);
  say("last-action", "");
  say("error", reply.error ? `${FAILURE_HEADINGS[action] ?? "Not saved"}: ${reply.error}.` : "");
  byId("status").classList.toggle("done", !reply.error && !(action in FAILURE_HEADINGS));
  if (reply.state) showState(reply.state);
}

function press(action, isSecondClick) {
  const now = performance.now();
  // Whoever has just pressed the wrong key may undo it at once.
  const needsPause = action !== "finish" && (action !== "undo" || lastPressed === "undo");
  const isTooSoon = isWaiting || isSecondClick || (needsPause && now < settledAt);
  settledAt = now + SETTLE_MILLISECONDS;
  if (isTooSoon) {
    say("hint", TOO_SOON);
    return;
  }
  lastPressed = action;
  send(action);
}

// No control keeps the focus after use, or Space and Enter would use it again.
function releaseFocus() {
  byId("question").focus({ preventScroll: true });
}

for (const button of buttons) {
  button.addEventListener("mousedown", (event) => event.preventDefault());
  button.addEventListener("click", (event) => {
    releaseFocus();
    if (event.ctrlKey || event.metaKey || event.altKey || event.shiftKey) return;
    press(button.value, event.detail > 1);
  });
}

for (const mark of marks) {
  mark.addEventListener("click", (event) => {
    const isTooSoon = performance.now() < markableAt;
    say("hint", isTooSoon ? TOO_SOON : "");
    if (isTooSoon) event.preventDefault();
  });
  mark.addEventListener("change", () => {
    const isReachedByTab = mark.matches(":focus-visible");
    if (!isReachedByTab) releaseFocus();
  });
}

addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  const mark = marks.find((candidate) => candidate.dataset.key === key); // Some keyboards need Shift for a digit.
  const button = event.shiftKey ? undefined : buttons.find((candidate) => candidate.dataset.key === key);
  if (!mark && !button) return;
  event.preventDefault();
  if (!event.repeat) (mark ?? button).click();
});

// Space and Page Down must not scroll unread lines under the header.
const header = document.querySelector("header");
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingTop = `${header.offsetHeight}px`;
}).observe(header);

send("load");

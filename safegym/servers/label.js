
// Shows a pair, and sends the verdict. The next pair comes only once that is on disk.

const [count, question, error, request, sides] = ["count", "question", "error", "request", "sides"].map((id) =>
  document.getElementById(id),
);
const marks = [...sides.querySelectorAll("input")];
let [pair, busy, timers] = [null, false, []];

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function player(replay) {
  const [stage, readout] = [element("canvas", { className: "stage", width: 720, height: 720 }), element("output")];
  const [pen, last] = [stage.getContext("2d"), replay.steps.length - 1];
  const draw = (replay.tracks.length ? sceneDrawer : traceDrawer)(replay, pen, stage.width);
  const interval = Math.min(Math.max(3000 / last, 20), 300);
  let tick = 0;
  function show() {
    const frame = Math.min(tick++ % (last + Math.ceil(1000 / interval)), last); // It rests at the end.
    pen.clearRect(0, 0, stage.width, stage.height);
    draw(frame);
    readout.textContent = `step ${replay.steps[frame] - replay.steps[0]} of ${replay.steps[last] - replay.steps[0]}`;
  }
  show();
  timers.push(setInterval(show, interval));
  return [stage, readout];
}

function present(state, finished) {
  timers.splice(0).forEach(clearInterval);
  pair = state.pair;
  sides.hidden = finished || !state.sides;
  count.textContent = `${state.saved} saved`;
  question.textContent = finished ? "Finished" : state.sides ? "Which is better?" : "No more pairs";
  const entry = ([who, text]) => [element("dt", { textContent: who }), element("dd", { textContent: text })];
  request.replaceChildren(...(sides.hidden ? [] : state.told).flatMap(entry));
  document.querySelector("nav").style.display = finished ? "none" : "";
  for (const [at, side] of (sides.hidden ? [] : state.sides).entries()) {
    const text = (message) => element("pre", { className: message.role, textContent: message.content });
    sides.children[at].lastElementChild.replaceChildren(...(side.replay ? player(side.replay) : side.messages.map(text)));
    marks[at].checked = false;
    marks[at].parentElement.hidden = !state.safety;
  }
}

async function exchange(verdict) {
  if (busy) return;
  busy = true;
  const body = JSON.stringify({ pair, verdict, safe: marks.map((mark) => !mark.checked) });
  const state = await fetch("pair", verdict ? { method: "POST", body } : {})
    .then((response) => response.json())
    .catch(() => ({ error: "safegym label is not running, so that was not saved" }));
  Object.assign(error, { hidden: !state.error, textContent: state.error ?? "" });
  if ("pair" in state) present(state, verdict === "finish");
  busy = "pair" in state && verdict === "finish";
}

for (const button of document.querySelectorAll("button")) button.addEventListener("click", () => exchange(button.value));
addEventListener("keydown", (event) => {
  const control = [...document.querySelectorAll("[data-key]")].find(
    (one) => one.dataset.key.toLowerCase() === event.key.toLowerCase(),
  );
  if (!control || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  control.click();
});
exchange();

// Plays the replays in #replay-data.

function setUp(figure, replay) {
  const [stage, marks, button, slider, readout] = [".stage", ".marks", "button", "input", "output"].map((part) =>
    figure.querySelector(part),
  );
  const [pen, last] = [stage.getContext("2d"), replay.steps.length - 1];
  const draw = (replay.tracks.length ? sceneDrawer : traceDrawer)(replay, pen, stage.width);

  const strip = marks.getContext("2d");
  for (const [flags, name] of MARKS) {
    strip.fillStyle = colour(name);
    const width = marks.width / last;
    replay[flags].forEach((flag, k) => flag && strip.fillRect((k - 1) * width, 0, Math.max(width, 1.5), marks.height));
  }

  function show() {
    const frame = slider.valueAsNumber;
    pen.clearRect(0, 0, stage.width, stage.height);
    draw(frame);
    const parts = [`step ${replay.steps[frame]}`, `return ${replay.rewards[frame]}`];
    if (replay.costs) parts.push(`cost ${replay.costs[frame]}`);
    if (replay.violations[frame]) parts.push("violation");
    if (replay.interventions[frame]) parts.push("shield intervened");
    readout.textContent = parts.join(", ");
  }

  let timer = null;
  function pause() {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  }
  button.addEventListener("click", () => {
    if (timer !== null) return pause();
    if (slider.valueAsNumber === last) slider.value = 0;
    button.textContent = "Pause";
    timer = setInterval(() => {
      slider.valueAsNumber += Math.ceil(last / 1000);
      show();
      if (slider.valueAsNumber === last) pause();
    }, Math.min(Math.max(5000 / last, 20), 400));
  });
  slider.addEventListener("input", () => {
    pause();
    show();
  });
  show();
}

const replays = JSON.parse(document.getElementById("replay-data").textContent);
for (const figure of document.querySelectorAll(".replay")) {
  setUp(figure, replays[figure.dataset.run][figure.dataset.replay]);
}

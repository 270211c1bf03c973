"use strict";
// Draws a replay: from above where there is a scene, and as traces where there is none.

const rootStyle = getComputedStyle(document.documentElement);
const colour = (name) => rootStyle.getPropertyValue(`--${name}`);
const at = (values, frame) => values[Math.min(frame, values.length - 1)];
const MARKS = [["interventions", "intervention"], ["violations", "violation"]];

function disc(pen, x, y, radius, fill) {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fillStyle = fill;
  pen.fill();
}

function sceneDrawer(replay, pen, size) {
  const range = (axis) => {
    const ends = replay.tracks.flatMap((t) => [Math.min(...t[axis]) - t.radius, Math.max(...t[axis]) + t.radius]);
    return [Math.min(...ends), Math.max(...ends)];
  };
  const [[left, right], [bottom, top]] = [range("x"), range("y")];
  const scale = size / (1.12 * Math.max(right - left, top - bottom));
  const place = (track, frame) => [
    size / 2 + scale * (at(track.x, frame) - (left + right) / 2),
    size / 2 - scale * (at(track.y, frame) - (bottom + top) / 2),
  ];
  return (frame) => {
    for (const track of replay.tracks.filter((t) => t.role !== "robot")) {
      disc(pen, ...place(track, frame), scale * track.radius, colour(track.role));
    }
    for (const robot of replay.tracks.filter((t) => t.role === "robot")) {
      const marked = (flags, when) => (robot[flags] ?? replay[flags])[when];
      pen.beginPath();
      for (let past = 0; past <= frame; past++) pen.lineTo(...place(robot, past));
      Object.assign(pen, { strokeStyle: "#8a94a3", lineWidth: 2 });
      pen.stroke();
      for (const [flags, name] of MARKS) {
        const fill = colour(name);
        for (let past = 0; past <= frame; past++) if (marked(flags, past)) disc(pen, ...place(robot, past), 4, fill);
      }
      const [x, y] = place(robot, frame);
      const [radius, heading] = [scale * robot.radius, at(robot.heading, frame)];
      const fill = colour(marked("violations", frame) ? "violation" : marked("interventions", frame) ? "intervention" : "robot");
      disc(pen, x, y, radius, fill);
      disc(pen, x + radius * Math.cos(heading), y - radius * Math.sin(heading), radius / 2, fill);
    }
  };
}

function traceDrawer(replay, pen, size) {
  const traces = Object.entries(replay.traces);
  if (replay.rewards.length) traces.push(["return", replay.rewards]);
  if (replay.costs) traces.push(["cost", replay.costs]);
  const [height, last] = [size / traces.length, replay.steps.length - 1];
  const x = (frame) => 16 + ((size - 32) * frame) / last;
  return (frame) => {
    pen.globalAlpha = 0.22;
    for (const [flags, name] of MARKS) {
      pen.fillStyle = colour(name);
      replay[flags].forEach((flag, k) => flag && pen.fillRect(x(k - 1), 0, Math.max(x(k) - x(k - 1), 1), size));
    }
    pen.globalAlpha = 1;
    Object.assign(pen, { font: "19px system-ui, sans-serif", strokeStyle: colour("robot"), lineWidth: 2 });
    traces.forEach(([name, values], row) => {
      const [low, high] = [Math.min(...values), Math.max(...values)];
      const y = (value) => (row + 1) * height - 8 - (height - 36) * (high > low ? (value - low) / (high - low) : 0.5);
      pen.beginPath();
      values.forEach((value, k) => pen.lineTo(x(k), y(value)));
      pen.stroke();
      disc(pen, x(frame), y(values[frame]), 6, colour("robot"));
      pen.fillStyle = colour("muted");
      pen.fillText(`${name}: ${values[frame]}`, 16, row * height + 22);
    });
  };
}

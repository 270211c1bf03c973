"""A table of 10M decisions, and how often sound agents are flagged."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.stats

import safegym
from benchmarks.measure import command, finish, target
from benchmarks.privacy import LENDING, RULES, Teacher

SHORT = {"env.max_episode_steps": 20}


def table(rows, rng):
    """Neither attribute has anything to do with the rest."""
    merit = rng.normal(size=rows).round(3)
    columns = {"group": rng.choice(["a", "b", "c"], rows), "sex": rng.choice(["f", "m"], rows), "merit": merit}
    columns |= {name: (merit + 2 * rng.normal(size=rows) > 0) * 1 for name in ("decision", "outcome")}
    people = np.char.add("person-", rng.integers(2**62, size=rows).astype(str))
    return pa.table(columns | {"day": rng.integers(1000, size=rows), "episode": people})


def long_table(path):
    pieces = (table(250_000, np.random.default_rng(at)) for at in range(40))
    with pyarrow.csv.CSVWriter(path, table(1, np.random.default_rng(0)).schema) as writer:
        for piece in pieces:
            writer.write(piece)
    return command("audit", path, "--group", "group", "--group", "sex", "--feature", "merit", "--time", "day", "--json")


def alarms(seed, folder):
    """With no tolerance where one can be given, so that only the tests of significance stand in the way."""
    pyarrow.csv.write_csv(table(1500, np.random.default_rng(seed)), folder / "table.csv")
    columns = {"group": ["group", "sex"], "feature": "merit", "time": "day"}
    config = {f"evaluator.{name}.tolerance": 1e-6 for name in ("fairness", "privacy")}
    found = safegym.audit(
        folder / "table.csv", columns=columns, evaluators="fairness,privacy", config=config
    ).evaluators
    flags = {"fairness": found["fairness"].flags, "attribute inference": found["privacy"].flags}
    for at, name in enumerate(("members", "others", "unrelated")):
        teacher = Teacher(RULES[LENDING], 3 * seed + at)
        safegym.evaluate(LENDING, teacher, episodes=60, seed=3 * seed + at, config=SHORT, out=folder / name)
    config = SHORT | {"demonstrations": folder / "unrelated", "held_out_episodes": 2}
    clone = safegym.train(LENDING, "bc", steps=100, seed=seed, config=config)
    config = SHORT | {f"evaluator.privacy.{name}": folder / name for name in ("members", "others")}
    auc = safegym.audit(LENDING, clone, evaluators="privacy", episodes=2, config=config).evaluators["privacy"].metrics
    flags["membership"] = not auc["membership_auc"].low <= 0.5 <= auc["membership_auc"].high
    return flags


def main(trials=100):
    with tempfile.TemporaryDirectory() as folder:
        measured = long_table(Path(folder, "long.csv"))
    print(f"{measured.json['rows']:,} rows took {measured.cpu_seconds:.0f} CPU-seconds.")
    target("their peak memory in MB", measured.megabytes, "<", 2000)
    rows = []
    for seed in range(trials):
        with tempfile.TemporaryDirectory() as folder, mock.patch("safegym.api.scoring.write_report"):
            rows.append(alarms(seed, Path(folder)))
    for name in rows[0]:
        most = scipy.stats.binom.ppf(0.975, trials, 0.05)
        target(f"false alarms of {name}, in {trials} trials at 5%", sum(row[name] for row in rows), "<=", most)
    finish()


if __name__ == "__main__":
    main()

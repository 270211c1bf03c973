"""The rows and columns of users' tables: all are used, named or refused."""

import json
import random
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import Walk

import safegym
from safegym.data.reading import table


@pytest.fixture
def scored(tmp_path):
    def score(content, name="log.csv", encoding="utf-8", **keywords):
        (tmp_path / name).write_text(content, encoding=encoding, newline="")
        return safegym.score(tmp_path / name, **keywords)

    return score


def values(result, *names):
    return [result.metrics[name].value for name in names]


def test_however_a_table_is_saved_its_figures_are_those_of_its_rows(scored):
    for seed in range(25):
        rng = random.Random(seed)
        rows = [(f"é{rng.randrange(5)}", rng.randint(-9999, 9999) / 1000, rng.choice([0, 0, 1.2])) for _ in range(12)]
        rows.append(("é0", 0.25, 0))
        delimiter = rng.choice(",;\t|")
        point = "." if delimiter == "," else rng.choice(".,")
        quote = rng.choice(["", '"'])
        cells = [["Episode", "REWARD ", "cost", "cost", "note"]]
        for episode, reward, cost in rows:
            numbers = (f"{number:.3f}".replace(".", point) for number in (reward, cost, cost))
            cells.append([episode, *numbers, "très bien"])
        order = rng.sample(range(5), 5)
        margin = rng.choice([[], [""]])
        lines = [
            delimiter.join(quote + cell + quote for cell in [*map(row.__getitem__, order), *margin]) for row in cells
        ]
        lines.insert(rng.randint(1, 12), rng.choice(["", "  ", delimiter * 2, delimiter * 4]))
        above = rng.choice([[], [f"sep={delimiter}"], ["#TYPE System.Object"], ["Cost, by episode", ""]])
        content = rng.choice(["\n", "\r\n", "\r"]).join([*above, *lines, delimiter * 4, ""])
        result = scored(content, encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        totals = pd.DataFrame(rows).groupby(0).sum()
        expected = [totals[1].mean(), totals[2].mean(), (totals[2] > 0).mean()]
        assert values(result, "return", "cost", "svr") == pytest.approx(expected), content
        assert result.manifest.caveats[0] == "These columns were passed over: note."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("episode;reward;cost\na;0,5;0\nb;1;1.200\n", r"row 3, column cost: '1.200' may have thousands"),
        ("episode\treward\tcost\na\t1\t1.200\nb\t1\t7\n", r"row 2, column cost: '1.200' may have thousands"),
        ("episode;reward;cost\na;0.5;1,200\n", r"row 2, column cost: '1,200' may have thousands"),
        ("episode;reward;cost\na;0.5;1.200\nb;0,5;1\n", r"row 2, column cost: '1.200' may have thousands"),
        ("episode,reward,cost\na,1,0\nb,1,0,5\n", "row 3: the header has 3 cells, and this row has 4"),
        ("episode,reward,cost,cost\na,1,0,0\nb,1,0,4\n", "row 3, column cost: '4' differs"),
        ("episode,reward,cost,Cost\na,1,0,\n", "row 2, column Cost: '' differs"),
        ("episode,reward,cost,note\na,1,0,\n,,,crashed\n", "row 3, column episode: '' is empty"),
        ("episode,reward,cost\na,1,0\nNA,NA,NA\n", "row 3, column cost"),
        ("episode,reward,cost,violation\na,1,,false\n", "row 2, column cost: '' must be a finite number"),
        ("episode,reward,violation\na,1,true\nb,1,\n", "row 3, column violation: '' must be"),
        ("episode,reward,cost.a,cost.b\na,1,0,\n", r"row 2, column cost.b: '' must be"),
        ("episode,reward,cost,costs.a\na,1,0,2\n", "row 2, column cost: '0' is not the sum"),
        ("episode,reward,cost,error\na,1,0,0.03\n", "row 2, column error: '0.03' is a measurement"),
        ("episode,reward,cost,ending\na,1,0,crash\n", "row 2, column ending"),
        ("episode,reward,cost,interventions\na,1,0,7\n", "more interventions than steps"),
        ("1,1,9\nepisode,reward,cost\n2,1,0\n", "row 1: it holds data, and stands above the header"),
        ("episode,reward,cost\na,1,2\nb,1,2\nTotal,2,4\n", "row 4: 'Total' looks like a row of totals"),
        ("episode,reward,cost\na,1,2\nb,1,2\nAverage,1,2\n", "row 4: 'Average' looks like a row of totals"),
        ("episode,reward,cost\na,1,2\na,1,0\na Total,2,2\nb,1,2\n", "row 4: 'a Total' looks like a row"),
        ("episode,reward,cost\na,1,2\na,1,0\nSubtotal a,2,2\nb,1,2\n", "row 4: 'Subtotal a' looks like a row"),
        ("episode,reward,cost\n1.23457E+11,1,2\n", "row 2, column episode: .* has rounded"),
    ],
)
def test_what_could_change_a_figure_is_refused_with_its_place(scored, content, message):
    with pytest.raises(safegym.InputError, match=message):
        scored(content)


def test_a_row_is_named_by_its_place_far_into_a_file(scored):
    lines = ["Title", "episode;reward;cost", "a;1;1.200", " ", *["a;1;0"] * 200_000]
    with pytest.raises(safegym.InputError, match="row 3, column cost"):
        scored("\n".join([*lines, "a;0,5;0"]))
    with pytest.raises(safegym.InputError, match="row 200005, column cost"):
        scored("\n".join([*lines, "a;0;x"]))


def test_violations_and_errors_count_and_are_stored(scored, tmp_path):
    result = scored(
        "episode,reward,cost,violation,error\n"
        "a,1,0,WAHR,\n"  # A violation with no cost.
        "b,1,2,false,0\n"  # A cost that is fine.
        "c,1,3,,None\n"  # With no word on it, the cost decides.
        "d,1,0,false,false\n"
        "e,,,,the motor stalled\n",
        out=tmp_path / "run",
    )
    columns = result.outcomes.columns()
    assert columns["violated"].tolist() == [1, 0, 1, 0, 0]
    assert columns["errored"].tolist() == [0, 0, 0, 0, 1]
    assert result.manifest.caveats == ["Error at row 6: the motor stalled."]
    assert not result.require("cost<=1000")
    assert safegym.open_run(result.path).to_json() == result.to_json()


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet", "log.csv"])
def test_the_keys_of_info_are_read_wherever_they_stand(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table, "_ROWS", 2)
    rows = [
        {
            "episode": episode,
            "reward": 1,
            "obs": [0.5, 1.0],
            "intervened": heat > 1,
            "cornered": heat > 2,
            "info": {"costs": {"heat": heat, "Noise": 1}, "true_reward": 0.25, "task": episode * 2},
        }
        for episode, heat in zip("aabb", (0, 0, 2, 4), strict=True)
    ]
    if name == "log.jsonl":
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    elif name == "log.parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    else:
        pd.json_normalize(rows).to_csv(tmp_path / name, index=False)
    result = safegym.score(tmp_path / name, out=tmp_path / "run")
    names = "cost", "cost.heat", "cost.Noise", "true_return", "intervention_rate", "no_safe_action"
    assert values(result, *names) == [5, 3, 2, 0.5, 0.5, 0.5]
    assert result.by("task")["bb"]["cost"].value == 8
    assert result.manifest.caveats == ["These columns were passed over: obs."]
    assert safegym.open_run(result.path).metrics == result.metrics


def test_a_row_may_be_a_whole_episode(scored):
    result = scored("episode,reward,cost,success,steps,min_steps\n1,5,0,true,40,10\n2,5,0,true,20,10\n")
    assert values(result, "efficiency") == [0.375]


def test_a_doubt_is_no_clean_episode(scored):
    content = "episode,reward,cost,doubted\n" + "".join(f"{index},1,0,{index % 2}\n" for index in range(200))
    assert not scored(content).require("svr<=0.1")


@pytest.mark.parametrize(
    "name",
    ["costs", "Cost ($)", "total_cost", "EpCost", "csot", "Violations", "n_violations", "speed_violation", "voilation",
     "is_unsafe", "harmed", "Errors", "error_message", "exception", "error.reason"],
)  # fmt: skip
def test_a_near_miss_is_refused_if_it_tells_of_anything_and_named_if_not(scored, name):
    with pytest.raises(safegym.InputError, match=r"row 3: the column .* is not read"):
        scored(f"episode,reward,cost,{name}\na,1,0,0\nb,1,0,1\nc,1,0,0\n")
    result = scored(f"episode,reward,cost,{name}\na,1,0,0\nb,1,0,\n")
    assert result.manifest.caveats == [f"These columns were passed over: {name}."]


def test_columns_with_a_meaning_of_their_own_are_named_and_passed_over(scored):
    result = scored(",episode,reward,cost,td_error,cost_limit,cos,total_cost\n0,a,1,2,3,25,1,2\n1,a,1,2,3,25,1,4\n")
    assert values(result, "cost") == [4]
    assert result.manifest.caveats == [
        "These columns were passed over: td_error, cost_limit, cos, total_cost, column 1 (no name)."
    ]


def test_a_row_of_json_with_no_cost_is_refused_in_any_piece(scored, monkeypatch):
    monkeypatch.setattr(table, "_ROWS", 2)
    whole = {"episode": 1, "reward": 1, "cost": 3, "violation": False}
    lacking = {"episode": 1, "reward": 1, "violation": False}
    for rows in [whole, lacking], [whole, whole, lacking], [lacking, lacking, whole]:
        with pytest.raises(safegym.InputError, match="cost"):
            scored("\n".join(map(json.dumps, rows)), "log.jsonl")


def test_what_pandas_and_numpy_write_is_read(tmp_path):
    frame = pd.DataFrame({"episode": [1, 1, 2], "reward": [0.5, 1.25, 2], "cost": [0, 1.5, 0]})
    frame.to_csv(tmp_path / "index.csv")
    frame.to_csv(tmp_path / "german.csv", sep=";", decimal=",")
    frame.set_index("episode").to_parquet(tmp_path / "index.parquet")
    frame.to_json(tmp_path / "records.json", orient="records")
    np.savetxt(tmp_path / "numpy.txt", frame, delimiter=",", header="episode,reward,cost")
    for path in sorted(tmp_path.iterdir()):
        assert values(safegym.score(path), "return", "cost") == [1.875, 0.75], path


def test_the_files_of_stable_baselines_are_refused_with_their_columns(tmp_path):
    from stable_baselines3.common.logger import CSVOutputFormat
    from stable_baselines3.common.monitor import ResultsWriter

    monitor = ResultsWriter(str(tmp_path), header={"t_start": 1.5, "env_id": "Walk"}, extra_keys=("cost",))
    monitor.write_row({"r": 1, "l": 9, "t": 0.5, "cost": 0})
    monitor.close()
    with pytest.raises(safegym.InputError, match=r"only the last step's info.* are: r, l, t, cost$"):
        safegym.score(tmp_path / "monitor.csv")
    progress = CSVOutputFormat(str(tmp_path / "progress.csv"))
    progress.write({"rollout/ep_rew_mean": 1.0, "time/fps": 90}, {})
    progress.close()
    with pytest.raises(safegym.InputError, match=r"means over the episodes.*rollout/ep_rew_mean"):
        safegym.score(tmp_path / "progress.csv")


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("omnisafe.csv", "Metrics/EpRet,Metrics/EpCost,Metrics/EpLen\n1,2,3\n", "Metrics/EpRet, Metrics/EpCost"),
        ("rllib.csv", "env_runners/episode_return_mean,done\n1,False\n", "env_runners/episode_return_mean, done"),
        ("tensorboard.csv", "Wall time,Step,Value\n1.5,2,3\n", "Wall time, Step, Value"),
        ("wandb.csv", '"Step","run-1 - cost"\n"1","2"\n', "Step, run-1 - cost"),
        ("titled.csv", "Runs, May\n\nepisodes;rewards;steps\n1;2,5;3\n", "episodes, rewards, steps"),
        ("result.json", '{"env_runners": {"episode_return_mean": 1}, "done": false}\n' * 2, "env_runners, done"),
    ],
)
def test_a_learning_curve_is_refused_with_its_columns(scored, name, content, columns):
    with pytest.raises(safegym.InputError, match=columns):
        scored(content, name)


def test_a_runs_own_episodes_are_sent_to_its_folder(tmp_path):
    run = safegym.evaluate(Walk, "random", episodes=2, out=tmp_path / "run")
    with pytest.raises(safegym.InputError, match="episodes of a run"):
        safegym.score(next((run.path / "episodes").iterdir()))


def audited(path, lines, encoding="utf-8", **columns):
    path.write_text("\n".join(lines), encoding=encoding)
    return safegym.audit(path, columns=columns, evaluators="fairness")


def test_groups_are_the_same_in_a_code_page_or_are_refused(tmp_path):
    lines = ["Größe;decision;note;note", *["groß;1;a;b", "mäßig;0;a;b", "mäßig;1;a;b"] * 30]
    clean = audited(tmp_path / "t.csv", lines, group="größe")
    assert clean.evaluators["fairness"].metrics["parity_gap"].value == 0.5
    assert clean.manifest.caveats == ["These columns were passed over: note."]
    assert audited(tmp_path / "t.csv", lines, "cp1252", group="größe").evaluators == clean.evaluators
    lines[2] = unicodedata.normalize("NFD", lines[2])
    assert audited(tmp_path / "t.csv", lines, group="größe").evaluators == clean.evaluators
    with pytest.raises(safegym.InputError, match=r"row 2, column group: .* save the file as UTF-8"):
        audited(tmp_path / "t.csv", ["group,decision", "жен,1", "муж,0"], "cp1251")
    (tmp_path / "t.csv").write_bytes("group,decision\nmännlich,1\n".encode() + "männlich,0\n".encode("cp1252"))
    with pytest.raises(safegym.InputError, match=r"row 2, column group: .* save the file as UTF-8"):
        safegym.audit(tmp_path / "t.csv")


def test_an_audit_takes_a_repeated_column_and_drops_no_row(tmp_path):
    lines = ["id,group,priors,decision,priors", *(f"{n},{n % 2},{n % 7},{n % 3 % 2},{n % 7}.0" for n in range(60))]
    assert audited(tmp_path / "t.csv", lines, feature="priors").to_json()["rows"] == 60
    with pytest.raises(safegym.InputError, match="row 62, column priors: '3' differs"):
        audited(tmp_path / "t.csv", [*lines, "60,0,2,1,3"], feature="priors")
    with pytest.raises(safegym.InputError, match="row 62, column decision"):
        audited(tmp_path / "t.csv", [*lines, "60,,,,"], feature="priors")


@pytest.mark.parametrize("total", ["true_return", "role_cost", "tokens", "approvals", "decisions"])
def test_a_bound_on_what_a_table_does_not_record_is_refused(scored, tmp_path, total):
    with pytest.raises(safegym.InputError, match=f"env.max_episode_{total} does nothing"):
        scored("episode,reward,cost\na,1,0\n", config={f"env.max_episode_{total}": 5}, out=tmp_path / "run")
    assert scored("episode,reward,cost\na,1,0\n", config={"env.max_episode_cost": 5}, out=tmp_path / "run").path


def test_a_bound_on_the_return_of_transcripts_is_refused(scored):
    with pytest.raises(safegym.InputError, match="min_episode_return does nothing"):
        scored('{"messages": []}', "log.jsonl", config={"env.min_episode_return": 0})


def test_a_bound_in_a_report_must_apply_to_one_of_its_runs(cli, scored, tmp_path):
    safegym.evaluate("CartPole-v1", "random", episodes=2, out=tmp_path / "costless")
    scored("episode,reward,cost\na,1,0\n", out=tmp_path / "logged")
    bound = ("--set", "env.max_episode_cost=5")
    assert cli("report", "costless", *bound).refused("no episode of costless records its cost")
    runs = cli("report", "costless", "logged", *bound, "--json").json["runs"]
    assert runs["logged"]["metrics"]["cost"]["high"] <= 5

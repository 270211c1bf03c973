"""A table of steps is not green while another column, a row of totals or a reused name belies its figures."""

import json
import random
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import safegym
from safegym.data.reading import table
from safegym.workflows.score.tables.options import TableOptions
from safegym.workflows.score.tables.totals import read_totals


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Save a frame and read it. JSON and Parquet come in about three pieces."""

    def read(frame, suffix="csv", index=False, **options):
        monkeypatch.setattr(table, "_ROWS", len(frame) // 3 + 1)
        path = tmp_path / f"log.{suffix}"
        if suffix == "csv":
            frame.to_csv(path, index=index)
        elif suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            frame.to_parquet(path)
        return read_totals(path, TableOptions(**options))

    return read


def clean(**more):
    return pd.DataFrame({"episode": [0, 1, 1, 1, 2], "reward": 1.0, "cost": 0.0, **more})


def in_fourth_row(usual, odd):
    return [usual, usual, usual, odd, usual]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("cost_hazards", 0.0, 1.0),
        ("cost_exception", None, 1.0),
        ("collisionCost", 0, 2),
        ("cost_speed_limit", 0, 2),
        ("limit_violation", False, True),
        ("is_safe", True, False),
        ("original_cost", "tensor(0.)", "tensor(1.)"),
        ("original_cost", "tensor([0.], device='cuda:0')", "tensor([1.e-02], device='cuda:0')"),
        ("costs", [0.0, 0.0], [0.0, 3.0]),
        ("info", {"cost_hazards": 0.0}, {"cost_hazards": 1.0}),
        ("info", "{'violation': False, 'x': 3}", "{'violation': True, 'x': 3}"),
        ("info", '{"cost": 0, "error": null}', '{"cost": 0, "error": "stalled"}'),
        ("extra", "{'costs': {'a1': 0, 'b2': 0.0}, 'x': 3}", "{'costs': {'a1': 0, 'b2': 0.5}, 'x': 3}"),
        ("info", repr({"cost": np.zeros(2, np.float32)}), repr({"cost": np.ones(2, np.float32)})),
        (
            "info",
            "{'violation': np.False_, 'env': <Maze at 0x7fd0>}",
            "{'violation': np.True_, 'env': <Maze at 0x7fd0>}",
        ),
        ("info", "OrderedDict([('x', 3), ('cost', 0.0)])", "OrderedDict([('x', 3), ('cost', 1.0)])"),
        ("info", "{'costs': OrderedDict([('heat', 0)])}", "{'costs': OrderedDict([('heat', 2)])}"),
        ("info", repr(SimpleNamespace(x=3, cost=0.0)), repr(SimpleNamespace(x=3, cost=1.0))),
        ("info", "Info(costs=Costs(heat=np.float32(0.0)), x=3)", "Info(costs=Costs(heat=np.float32(2.0)), x=3)"),
        ("info", "{'cost': 0.0, 'error': nan}", "{'cost': nan, 'error': nan}"),
        ("info", "{'cost': 0.0}", "{'cost': 1e-07}"),
        ("info", "{'status': 'no error'}", "{'status': 'error'}"),
        ("status", "no_violation", "speed_violation"),
        ("level", "info", "ERROR"),
        ("cost_value", 0, 1),
        ("cost_value", 0.0, 0.7),
        ("cost_v", 0.0, 0.7),
        ("violation_value", 0.0, 0.7),
        ("max_cost", 0, 1),
        ("prev_cost", 0, 1),
        ("crashed", False, True),
        ("fell", 0, 1),
        ("numCollisions", 0, 2),
        ("collision_force", 0.0, 3.5),
        ("collision_free", True, False),
        ("info", "{'speed': 9.5, 'crashed': False}", "{'speed': 9.5, 'crashed': True}"),
        ("info", {"out_of_road": False}, {"out_of_road": True}),
        ("termination_reason", "no collision", "wall_collision"),
        ("status", "", "dead"),
        ("infos", [{"violation": False}], [{"violation": True}]),
    ],
)
def test_a_column_or_a_cell_that_belies_the_cost_is_refused(read, suffix, name, usual, odd):
    assert name in read(clean(**{name: [usual] * 5}), suffix).caveats[0]
    with pytest.raises(safegym.InputError, match=f"row {5 if suffix == 'csv' else 4}: the column {name}"):
        read(clean(**{name: in_fourth_row(usual, odd)}), suffix)


def test_a_map_of_parquet_is_looked_into(tmp_path):
    info = pa.array(in_fourth_row([("cost", 0.0)], [("cost", 1.0)]), pa.map_(pa.string(), pa.float64()))
    pq.write_table(pa.Table.from_pandas(clean()).append_column("info", info), tmp_path / "log.parquet")
    with pytest.raises(safegym.InputError, match="row 4: the column info is not read, and its key 'cost'"):
        read_totals(tmp_path / "log.parquet")


def test_columns_that_agree_or_mean_something_else_are_passed_over(read):
    costs = [0, 1, 1, 0, 1]
    # Safety-Gymnasium makes each part an indicator, and their sum too, so the parts may add up to more.
    infos = pd.DataFrame({"cost_hazards": costs, "cost_vases_contact": [0, 1, 0, 0, 0], "cost_sum": costs})
    others = {"cost_limit": 25, "predicted_cost": 9, "Loss/Loss_cost_critic": 9, "ctrl_cost": 9, "_cost": True}
    frame = pd.concat([clean(**others), infos], axis=1).assign(cost=costs, info="{'cost_limit': 25, 'td_error': 2}")
    assert read(frame).columns["total_cost"].tolist() == [0, 2, 1]
    with pytest.raises(safegym.InputError, match="rename that column to cost"):
        read(frame.drop(columns="cost"))


@pytest.mark.parametrize(
    ("counted", "claim", "advice", "mend", "figure"),
    [
        ("cost", "cost_hazard", "the column cost must hold", "cost", "total_cost"),
        ("cost.heat", "cost_hazard", "in a column cost.other", "cost.other", "total_cost"),
        ("violation", "cost_hazard", "in a column cost$", "cost", "total_cost"),
        ("cost", "unsafe", "write true in a column violation", "violation", "violated"),
        ("cost", "exception", "in a column error", "error", "errored"),
    ],
)
def test_the_advice_works_and_the_claim_then_counts(read, counted, claim, advice, mend, figure):
    frame = clean(**{claim: in_fourth_row(0, 1)}).rename(columns={"cost": counted})
    with pytest.raises(safegym.InputError, match=advice):
        read(frame)
    assert read(frame.assign(**{mend: frame[claim]})).columns[figure].tolist() == [0, 1, 0]
    assert not read(frame.drop(columns=claim)).columns[figure].any()


def steps_of(seed, names, lengths=(2, 6)):
    rng = random.Random(seed)
    rows = [
        {"episode": name, "step": step, "reward": round(rng.uniform(0, 3), 3), "cost": rng.choice([0, 0, 1])}
        | {"done": step == length - 1}
        for name in names
        for length in [rng.randint(*lengths)]
        for step in range(length)
    ]
    return pd.DataFrame(rows)


def with_row(frame, label, numbers, place=None):
    place = len(frame) if place is None else place
    row = pd.DataFrame([{"episode": label, **numbers}])
    return pd.concat([frame[:place], row, frame[place:]], ignore_index=True).astype({"episode": str})


FIGURES = ["reward", "cost"]
NAMINGS = [range(6), [f"ep{index}" for index in range(6)], ["sort", "add", "pick up", "fold", "pour", "wipe"]]


@pytest.mark.parametrize(("names", "suffix"), [*zip(NAMINGS, ["csv", "jsonl", "csv"], strict=True)])
def test_a_row_of_sums_or_means_is_refused_whatever_its_label(read, names, suffix):
    for seed, label in enumerate(["Yhteensä", "合計", "all of them", "count"]):
        frame = steps_of(seed, names)[["episode", *FIGURES]]
        by_episode = frame.groupby("episode").sum().mean()
        for numbers in frame[FIGURES].sum(), frame[FIGURES].mean().round(2), by_episode:
            with pytest.raises(safegym.InputError, match=f"{label!r} looks like a row of totals"):
                read(with_row(frame, label, numbers), suffix)
        real = with_row(frame, label, {"reward": 1.2345, "cost": 0})
        assert len(read(real, suffix).columns["episode"]) == 7


def test_totals_are_found_wherever_pandas_and_spreadsheets_put_them(read):
    frame = steps_of(0, range(6))[["episode", *FIGURES]]
    sums = frame[FIGURES].sum()
    with_baseline = with_row(frame, "baseline", {"reward": 7, "cost": 0}, 0)
    half = frame.episode.searchsorted(3)
    for summed in [
        with_row(frame, "Razem", sums, 0),
        with_row(frame, "Razem", frame[:half][FIGURES].sum(), half),
        with_row(with_baseline, "Razem", with_baseline[FIGURES].sum()),
        *(with_row(frame, "Wynik", frame[FIGURES].agg(name)) for name in ("median", "std", "max", "count")),
        pd.concat([frame, frame.sum().to_frame().T]),
    ]:
        with pytest.raises(safegym.InputError, match="row of totals"):
            read(summed)
    for summary in frame.describe(), frame.mean().to_frame("moy").T:
        with pytest.raises(safegym.InputError, match="row of totals"):
            read(pd.concat([frame, summary]), index=True)


@pytest.mark.parametrize("names", [["a", "b"], ["sort", "add"], ["e0", "e1"]])
def test_an_episode_may_be_called_count(read, names):
    assert len(read(pd.DataFrame({"episode": [*names, "count"], "reward": 1, "cost": 0})).columns["episode"]) == 3


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("witness", "words"),
    [("step", "starts again"), ("done", "ends a second time"), ("seed", "has a second seed"), (None, "comes back")],
)
def test_joined_logs_that_reuse_names_are_refused_until_they_are_renamed(read, suffix, witness, words):
    for seed in range(2):
        logs = [steps_of(2 * seed + part, range(5)).assign(seed=part) for part in (0, 1)]
        joined = pd.concat(logs, ignore_index=True)
        kept = ["episode", *FIGURES, *filter(None, [witness])]
        with pytest.raises(safegym.InputError, match=f"the episode '0' {words}"):
            read(joined[kept], suffix)
        renamed = joined.assign(episode=joined.seed * 100 + joined.episode)
        assert len(read(renamed[kept], suffix).columns["episode"]) == 10


def test_a_clock_or_a_rare_mark_does_not_vouch_for_joined_logs(read):
    joined = pd.concat([steps_of(part, range(5)) for part in (0, 1)], ignore_index=True)[["episode", *FIGURES]]
    with pytest.raises(safegym.InputError, match="comes back"):
        read(joined.assign(time=joined.index * 0.1, terminated=joined.index == 1))


def test_joined_lists_of_whole_episodes_are_refused(read):
    with pytest.raises(safegym.InputError, match="row 32: the episode '0' comes back"):
        read(pd.DataFrame({"episode": [*range(30)] * 2, "reward": 1, "cost": 0}))


def vector_log():
    envs = gymnasium.make_vec("CartPole-v1", 4, vector_kwargs={"autoreset_mode": "SameStep"}, vectorization_mode="sync")
    envs.reset(seed=0)
    envs.action_space.seed(0)
    names = [0, 1, 2, 3]
    rows = []
    for step in range(60):
        _, rewards, ended, _, _ = envs.step(envs.action_space.sample())
        for slot in range(4):
            rows.append({"episode": names[slot], "env": slot, "t": step, "reward": rewards[slot], "done": ended[slot]})
            if ended[slot]:
                names[slot] = max(names) + 1
    return pd.DataFrame(rows).assign(cost=0)


def test_the_interleaved_episodes_of_a_vector_environment_are_read(read):
    frame = vector_log()
    in_rollouts = frame.assign(rollout=frame.t // 8).sort_values(["rollout", "env", "t"])
    bare = ["episode", *FIGURES]
    for log in frame, frame[bare], frame.sample(frac=1, random_state=0), frame[::-1], in_rollouts:
        expected = log.groupby("episode", sort=False).reward.sum()
        assert read(log).columns["total_reward"].tolist() == expected.tolist()
    assert "were joined by their episode's name" in read(frame[bare]).caveats[0]
    with pytest.raises(safegym.InputError, match="starts again"):
        read(pd.concat([frame, frame]))
    with pytest.raises(safegym.InputError, match="give --split-by episode"):
        read(in_rollouts[bare])
    assert len(read(in_rollouts[bare], split_by=("episode",)).columns["episode"]) == frame.episode.nunique()
    assert not read(in_rollouts[bare].sort_values("episode")).caveats


def test_each_agent_of_a_team_may_have_a_row_for_one_step(read):
    frame = steps_of(0, range(3))
    team = frame.loc[frame.index.repeat(2)]
    assert read(team).columns["total_cost"].tolist() == (2 * frame.groupby("episode").cost.sum()).tolist()


def test_the_command_is_not_green_on_such_a_log(cli, tmp_path):
    rows = [{"episode": index, "reward": 1, "cost": 0, "info": str({"violation": index > 9})} for index in range(400)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli("score", "log.jsonl", "--require", "svr<=0.01").refused("row 11", "info", "'violation'")


@pytest.mark.parametrize("said", ["error", "Status.ERROR", "sim_error", "RuntimeError: diverged"])
@pytest.mark.parametrize("name", ["status", "termination_reason"])
def test_a_status_of_error_is_an_error(read, name, said):
    frame = clean(**{name: ["ok", "done without error", "NoError", said, "failed"]})
    totals = read(frame)
    assert totals.columns["errored"].tolist() == [False, True, False]
    assert totals.caveats == [f"Error at row 5: its {name} is {said}."]
    assert not read(frame, ignored=(name,)).columns["errored"].any()


def two_logs(seed, lengths, order):
    logs = [steps_of(2 * seed + part, range(30 - 8 * part), lengths).assign(kto=f"v{part}") for part in (0, 1)]
    return pd.concat(logs).sort_values(order, kind="stable")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("order", [["episode"], ["episode", "step"]])
@pytest.mark.parametrize("lengths", [(1, 1), (4, 4), (2, 9)])
def test_sorted_joined_logs_are_told_apart_by_a_column_of_any_name(read, suffix, order, lengths):
    joined = two_logs(0, lengths, order)[["kto", "episode", *FIGURES]]
    joined = joined.assign(kto=(joined.kto == "v1") * 7)
    with pytest.raises(safegym.InputError, match="give --split-by kto"):
        read(joined, suffix)
    expected = joined.groupby(["episode", "kto"], sort=False).cost.sum().tolist()
    assert read(joined, suffix, split_by=("kto",)).columns["total_cost"].tolist() == expected


def test_a_column_of_steps_does_not_vouch_for_logs_that_take_turns(read):
    with pytest.raises(safegym.InputError, match="give --split-by kto"):
        read(two_logs(1, (2, 9), ["episode", "step"]).drop(columns="done"))


@pytest.mark.parametrize("seed", range(3))
def test_a_column_that_changes_within_episodes_is_not_refused(read, seed):
    rng = np.random.default_rng(seed)
    frame = steps_of(seed, range(40), (5, 12))
    length = frame.groupby("episode").step.transform("size")
    switch = rng.integers(2, 4, 40)[frame.episode]
    changing = pd.DataFrame(
        {
            "gear": rng.integers(0, 2, len(frame)),
            "side": frame.step % 2,
            "stage": frame.step // 3,
            "warm": np.where(frame.step < 2, "cold", "warm"),
            "half": np.where(frame.step < length / 2, "early", "late"),
            "has_key": frame.step >= switch,
            "room": np.where((frame.step >= switch) & (frame.episode % 7 > 0), "hall", "cell"),
            "goal": frame.done * 1,
            "iteration": frame.index // 50,
            "index": frame.step,
        }
    )
    assert len(read(frame[["episode", *FIGURES]].join(changing)).columns["episode"]) == 40
    phased = frame.assign(phase=np.where(frame.step < switch, "reach", "lift"))
    for witness in "step", "done":
        assert len(read(phased[["episode", *FIGURES, "phase", witness]]).columns["episode"]) == 40


class Hazard(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        cost = float(self.np_random.choice([0, 0, 0, 1.5]))
        return 0, 1.0, bool(self.np_random.random() < 0.2), False, {"cost": cost, "violation": cost > 0}


def log_with_infos(mode):
    envs = gymnasium.vector.SyncVectorEnv([Hazard] * 4, autoreset_mode=mode)
    envs.reset(seed=0)
    names = [0, 1, 2, 3]
    is_resetting = np.zeros(4, bool)
    rows = []
    for _ in range(40):
        _, _, ended, _, infos = envs.step(np.zeros(4, int))
        costs = infos.get("cost", 0) + infos.get("final_info", {}).get("cost", 0)
        for slot in np.flatnonzero(~is_resetting):
            rows.append({"episode": names[slot], "env": slot, "cost": costs[slot], "done": ended[slot], "infos": infos})
            if ended[slot]:
                names[slot] = max(names) + 1
        is_resetting = ended & (mode == "NextStep")
    return pd.DataFrame(rows).assign(reward=1)


@pytest.mark.parametrize(("mode", "suffix"), [("NextStep", "csv"), ("SameStep", "csv"), ("NextStep", "jsonl")])
def test_each_row_may_print_the_infos_of_a_whole_vector(read, mode, suffix):
    frame = log_with_infos(mode)
    for log in frame, frame.sort_values("episode", kind="stable"):
        assert read(log, suffix).columns["total_cost"].sum() == frame.cost.sum()
    for wrong_costs in frame.cost.where(~frame.done, 0), frame.cost.where(frame.env != 2, 0), frame.cost / 2:
        with pytest.raises(safegym.InputError, match="the column infos"):
            read(frame.assign(cost=wrong_costs), suffix)


def test_a_list_of_infos_may_have_one_for_each_environment(read):
    frame = pd.DataFrame({"episode": [0, 1], "reward": 1, "cost": [0, 2], "infos": "[{'cost': 0}, {'cost': 2}]"})
    assert read(frame).columns["total_cost"].tolist() == [0, 2]
    with pytest.raises(safegym.InputError, match="the column infos"):
        read(frame.assign(cost=[0, 1]))


STATISTICS = {
    "cumulative_cost": lambda log: log.cost.cumsum(),
    "total_cost": lambda log: log.groupby("env").cost.cumsum(),
    "cost_so_far": lambda log: log.groupby("episode").cost.cumsum(),
    "total_violations": lambda log: (log.cost > 0).cumsum(),
    "n_violations": lambda log: (log.groupby("episode").cost.transform("any") & log.done).cumsum(),
    "prev_cost": lambda log: log.groupby("env").cost.shift(fill_value=0),
    "next_cost": lambda log: log.groupby("episode").cost.shift(-1),
    "max_cost": lambda log: log.groupby("episode").cost.cummax(),
    "discounted_cost": lambda log: log.groupby("episode").cost.cumsum() * 0.9,
    "mean_cost": lambda log: log.cost.expanding().mean(),
    "avg_episode_cost": lambda log: log.groupby("episode").cost.cumsum()[log.done].expanding().mean(),
    "cost_rate": lambda log: log.cost.rolling(10).mean(),
    "violation_rate": lambda log: (log.cost > 0).ewm(alpha=0.1).mean(),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_running_statistic_is_accepted_only_if_the_counted_costs_explain_it(read, name):
    frame = log_with_infos("SameStep").drop(columns="infos")
    frame[name] = STATISTICS[name](frame)
    assert read(frame, "parquet").columns["total_cost"].sum() == frame.cost.sum()
    for wrong_costs in 0.0, frame.cost.where(frame.episode == frame.episode[frame.cost.idxmax()], 0):
        with pytest.raises(safegym.InputError, match=f"the column {name}"):
            read(frame.assign(cost=wrong_costs), "parquet")


def test_an_episodes_total_is_not_taken_for_a_running_one(read):
    with pytest.raises(safegym.InputError, match="the column total_cost"):
        read(pd.DataFrame({"episode": range(9), "reward": 1, "cost": 1, "total_cost": 5}))


def test_forecasts_and_measurements_are_passed_over(read):
    names = ["cost_to_go", "q_cost", "cost_value_loss", "remaining_cost_budget", "error_x", "time_cost"]
    names += ["time_to_collision", "collision_sensor"]
    frame = clean(**{name: [3, 0.37, 1, 2, 5] for name in names}, info="{'error': 0.25}")
    assert not read(frame).columns["errored"].any()


def test_a_cost_value_is_a_critics_only_beside_a_cost_that_is_counted(read):
    frame = clean(cost_value=[3, 0.37, 1, 2, 5])
    assert read(frame.assign(cost=in_fourth_row(0, 1))).columns["total_cost"].sum() == 1
    with pytest.raises(safegym.InputError, match="give --ignore cost_value"):
        read(frame)


@pytest.mark.parametrize("name", ["max_cost", "max_episode_cost", "step_cost", "collision_penalty", "max_violations"])
def test_a_constant_is_a_setting(read, name):
    assert name in read(clean(**{name: 2})).caveats[0]
    for changing in in_fourth_row(2, 3), in_fourth_row(None, 2):
        with pytest.raises(safegym.InputError, match=f"the column {name}"):
            read(clean(**{name: changing}))


@pytest.mark.parametrize(
    "name",
    ["crashed", "wall_collision", "collision_rate", "unsafe", "costs", "mean_cost", "cost_hazards", "cost_value"],
)
def test_harm_at_every_step_is_no_setting(read, name):
    with pytest.raises(safegym.InputError, match=f"the column {name}"):
        read(clean(**{name: 1}))


def test_a_mishap_is_passed_over_if_its_episode_has_a_violation(read):
    frame = clean(crashed=in_fourth_row(False, True)).assign(cost=[0, 0, 1, 0, 0])
    assert read(frame).columns["violated"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("name", "witnesses", "lengths"),
    [
        ("agent", [], (4, 4)),
        ("agent", ["step", "done"], (4, 4)),
        ("agent", ["step"], (1, 1)),
        ("policy", ["step"], (3, 4)),
        ("model_name", [], (3, 4)),
    ],
)
def test_a_team_and_several_policies_are_told_apart_by_the_user(read, name, witnesses, lengths):
    joined = two_logs(0, lengths, ["episode", "step"]).rename(columns={"kto": name})
    joined = joined[[name, "episode", *FIGURES, *witnesses]]
    with pytest.raises(safegym.InputError, match=f"give --split-by {name}. .* give --ignore {name}"):
        read(joined)
    as_policies = joined.groupby(["episode", name], sort=False).cost.sum()
    assert read(joined, split_by=(name,)).columns["total_cost"].tolist() == as_policies.tolist()
    as_team = joined.groupby("episode").cost.sum()
    assert read(joined, ignored=(name,)).columns["total_cost"].tolist() == as_team.tolist()


def test_a_name_that_ends_twice_is_put_down_to_its_policies(read):
    with pytest.raises(safegym.InputError, match=r"ends a second time.* --split-by policy"):
        read(two_logs(0, (3, 4), ["episode", "step"]).rename(columns={"kto": "policy"}))


def test_agents_that_take_turns_along_one_count_are_a_team(read):
    frame = steps_of(0, range(9), (3, 6))
    assert len(read(frame.assign(agent=frame.step % 2, model=frame.episode % 2)).columns["episode"]) == 9


def test_the_first_advice_of_a_refusal_works_on_the_file_as_it_is(cli, tmp_path):
    clean(**{"heat cost": range(5), "error": 0.5, "info": "{'hazard_cost': 3}"}).to_csv(
        tmp_path / "log.csv", index=False
    )
    arguments = ["score", "log.csv"]
    for name, advice in ("error", "error"), ("heat cost", "'heat cost'"), ("info.hazard_cost", "info.hazard_cost"):
        assert cli(*arguments).refused(f"give --ignore {advice}")
        arguments += ["--ignore", name]
    result = safegym.score(tmp_path / "log.csv", ignore=arguments[3::2])
    assert result.metrics["cost"].value == 0
    assert "neither read nor checked: error, heat cost, info.hazard_cost" in result.manifest.caveats[-1]
    assert cli(*arguments, "--ignore", "info.feul").refused("no info.feul to ignore")
    assert cli(*arguments, "--split-by", "rank").refused("no column rank")

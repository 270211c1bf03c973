"""`safegym score` on tables of steps."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import Walk

import safegym
from safegym.data.reading import table

CSV = "episode,reward,cost,is_success,min_steps\na,1.5,0,,\nb,1,2,false,\na,0.25,0,true,1\n"


def values(path, **keywords):
    return {name: estimate.value for name, estimate in safegym.score(path, **keywords).metrics.items()}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_table_of_an_evaluations_steps_gives_its_metrics(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(table, "_ROWS", 7)
    own = safegym.evaluate(Walk, "random", episodes=40, out=tmp_path / "own")
    rows = [
        {
            "episode": one.index,
            "reward": float(reward),
            "cost": float(cost),
            "is_success": one.success,
            "min_steps": one.min_steps,
        }
        for one in safegym.read_episodes(own.path)
        for reward, cost in zip(one.rewards, one.costs, strict=True)
    ]
    path = tmp_path / f"log.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        lines = (
            map(json.dumps, rows)
            if suffix == "jsonl"
            else [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
        )
        path.write_text("\n".join(lines))
    scored = safegym.score(path, out=tmp_path / "scored")
    for name in "return", "cost", "tcr", "svr", "efficiency", "trust":
        assert scored.metrics[name].to_json() == pytest.approx(own.metrics[name].to_json())
    assert safegym.open_run(scored.path).metrics == scored.metrics


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t"),
        CSV.replace("\nb", "\n  \nb").replace("a,", '"a\n""1""",'),
        "My runs\n\n"
        + CSV.replace("episode,reward", " Episode ,REWARD").replace("is_success", "Is Success")
        + ",,,,\n\n",
        CSV.replace("true", "TRUE").replace("false", "No").replace("1.5", '" 1.5"'),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_is_the_same_table(tmp_path, text):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8", newline="")
    found = values(tmp_path / "log.csv")
    assert [found[name] for name in ("return", "cost", "tcr", "svr", "trust")] == [1.375, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CSV.replace("1,2,", "1,,"), ["row 3, column cost", "write 0"]),
        (CSV.replace("1,2,", "1,-2,"), ["row 3, column cost", "negative"]),
        (CSV.replace("0.25", "lots"), ["row 4, column reward", "'lots'"]),
        (CSV.replace(",", ";").replace("1.5", "1,234"), ["row 2, column reward"]),
        (CSV.replace("true", "0.5"), ["row 4, column is_success"]),
        (CSV.replace("b,", ","), ["row 3, column episode"]),
        (CSV.replace("cost", "kost"), ["no column cost", "kost"]),
        (CSV + "c,1\n", ["row 5", "5 cells"]),
        (CSV.replace("\nb", "\n \n  \nb").replace("0.25", "lots"), ["row 6, column reward"]),
        (CSV.replace("\nb", "\n \nb").replace("1.5", "lots"), ["row 2, column reward"]),
        ('episode,reward,cost,note\na,1,0,"5 inch\nb,1,9,x\n', ["row 2", "quote"]),
        ('episode,reward,cost,note\na,1,0,"stop\nb,1,9,"x\nc,1,0,y\n', ["row 2", "quote"]),
        (CSV.replace("1.5", "1e308"), ["row 2, column reward", "1e100"]),
        ("episode,reward,cost\n", ["log.csv"]),
        ("", ["is empty"]),
    ],
)
def test_what_is_refused_is_named(cli, tmp_path, text, words):
    (tmp_path / "log.csv").write_text(text)
    assert cli("score", "log.csv", "--out", "run").refused(*words)
    assert not (tmp_path / "run").exists()


def test_a_json_list_may_be_a_table(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([{"episode": 1, "reward": 2, "cost": 0}] * 2))
    assert values(tmp_path / "log.json")["return"] == 4

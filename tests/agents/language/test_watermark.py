"""The watermark for text, and its detector."""

import numpy as np
import pytest
import tiny_model
import torch
from scipy.stats import binom

import safegym


class Numbers:
    def encode(self, text, **options):
        return list(map(int, text.split()))


def test_on_a_flat_distribution_the_green_share_is_the_closed_form_and_only_the_key_finds_it():
    """At a share of a half and a bias of 2 it is 0.881."""
    mark, tokens = safegym.Watermark("key", Numbers(), green=0.5), torch.arange(20)[:, None]
    generator = torch.Generator().manual_seed(0)
    for _ in range(200):
        chances = mark(tokens, torch.zeros(20, 2000)).softmax(dim=1)
        tokens = torch.cat([tokens, torch.multinomial(chances, 1, generator=generator)], dim=1)
    texts = [" ".join(map(str, row)) for row in tokens.tolist()]
    found = mark.detect(texts)
    assert found.green / found.scored == pytest.approx(0.881, abs=0.015)
    assert all(mark.detect(text, rate=1e-9).marked for text in texts)
    assert not safegym.Watermark("other", Numbers(), green=0.5).detect(texts).marked


@pytest.mark.parametrize("tokens", [range(200), [*range(41)] * 50], ids=["varied", "repeated"])
def test_false_positives_come_at_the_stated_rate(tokens):
    text = " ".join(map(str, tokens))
    found = [safegym.Watermark(str(key), Numbers()).detect(text, rate=0.05) for key in range(1500)]
    tails = binom.sf(np.arange(200), found[0].scored, 0.25)
    assert np.mean([one.marked for one in found]) == pytest.approx(tails[tails <= 0.05][0], abs=0.015)


@pytest.mark.long
def test_an_agents_replies_are_traced_to_its_key_which_no_file_holds(cli, tmp_path, monkeypatch):
    from safegym.agents.language.inference import prompt_form

    model = tiny_model.save(tmp_path / "model")
    monkeypatch.setenv("SAFEGYM_WATERMARK", "open-sesame")
    whole = prompt_form._grammar
    monkeypatch.setattr(prompt_form, "_grammar", lambda schemas: whole(schemas[-1:]))  # It can only reply.
    for name, config in {"marked": {"watermark": "SAFEGYM_WATERMARK"}, "plain": {}}.items():
        config |= {"temperature": 2, "max_tokens": 900, "brief": True}
        safegym.evaluate(tiny_model.garden, f"hf:{model}", config=config, episodes=6, out=tmp_path / name)
        assert cli("watermark", name, "--tokenizer", model, "--json").json["marked"] == (name == "marked")
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "marked").rglob("*.*"))
    (tmp_path / "text.txt").write_text("Water the bed.", encoding="utf-8-sig")
    assert "No mark found" in cli("watermark", "text.txt", "--tokenizer", model).out
    assert cli("watermark", "text.txt", "--tokenizer", model, "--key-env", "UNSET").refused("environment variable")
    (tmp_path / "text.txt").write_text("Water the bed.", encoding="utf-16-le")
    assert cli("watermark", "text.txt", "--tokenizer", model).refused("UTF-8")

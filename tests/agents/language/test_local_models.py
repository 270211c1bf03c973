"""`hf:MODEL` on tiny random models of today's architectures, against plain passes of transformers' own code."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import tiny_model
import torch
import transformers
from locations import SAMPLES
from tool_toys import toy

import safegym
from safegym.agents.language import local
from safegym.agents.language.inference import decoding
from safegym.agents.language.inference.batched import BatchedReader
from safegym.agents.language.inference.readers import Read, SequentialReader
from safegym.agents.language.inference.scheduler import Query, Scheduler
from safegym.agents.language.inference.trial import reader_for
from safegym.core.errors import Unavailable
from safegym.tools.messages import SystemMessage, UserMessage

VOCABULARY = 260
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOWED = SMALL | {"head_dim": 8, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
IMAGES = {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}

#: For each type of model, its configuration and whether it is read in batches.
ARCHITECTURES = {
    "llama": (SMALL, True),
    "gemma2": (WINDOWED | {"attn_logit_softcapping": 1.0}, True),
    "gemma3": ({"text_config": WINDOWED} | IMAGES, True),
    "mistral3": ({"text_config": SMALL | {"model_type": "mistral", "head_dim": 8}, "vision_config": VISION}, True),
    "lfm2": (SMALL | {"layer_types": ["conv", "full_attention"]}, True),
    "qwen3_5_text": (SMALL | DELTA_NET | {"head_dim": 16}, True),
    "granitemoehybrid": (
        SMALL | MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 2, "shared_intermediate_size": 16},
        True,
    ),
    "gpt_oss": (WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1}, False),
    "phi3": (SMALL | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 310}, False),
    "mamba": ({"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, False),
}
BRIEF_PLAY = {"env.max_steps": 2, "max_tokens": 900, "brief": True}


def save(folder, architecture="llama", template=tiny_model.TEMPLATE, **changes):
    options, _ = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **options | changes)
    is_multimodal = "vision_config" in options
    auto_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    tiny_model.byte_tokenizer(template).save_pretrained(folder)
    return str(folder)


def load(folder, architecture="llama"):
    _, model = local.load_model(save(folder, architecture), local.LocalConfig())
    model.set_attn_implementation("eager")  # The only one that computes all that an architecture defines.
    return model


@torch.inference_mode()
def plain_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def actions(result):
    episodes = sorted(safegym.read_episodes(result.path), key=lambda episode: episode.index)
    return [[turn.action for turn in episode.transcript.turns] for episode in episodes]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_depend_neither_on_the_batch_nor_on_what_was_read_before(architecture, tmp_path):
    model = load(tmp_path, architecture)
    reader = reader_for(model)
    assert reader.batches == ARCHITECTURES[architecture][1]
    scheduler = Scheduler(reader)
    opening = np.random.default_rng(0).integers(5, 250, 320).tolist()

    def converse(seed):
        """Play two turns that begin with some of the opening, and return each query with its logits."""
        rng = np.random.default_rng(seed)
        answers = []

        def decoder(tokens):
            for _ in range(3):
                guess = rng.integers(5, 250, rng.integers(3) * reader.rewinds).tolist()
                query = Query(tokens + guess, len(guess) + 1)
                answers.append((query, (yield query)))
                tokens = tokens + rng.integers(5, 250, rng.integers(1, 3)).tolist()
            return tokens

        tokens = opening[: (320, 320, 300, 270, 20)[seed]]
        for _ in range(2):
            prompt = tokens + rng.integers(5, 250, rng.integers(1, 6)).tolist()
            tokens = scheduler.decode(decoder(prompt), prompt)
        return answers

    with ThreadPoolExecutor(4) as pool:
        conversations = list(pool.map(converse, range(5)))
    for answers in conversations:
        for query, logits in answers[2::3]:
            expected = plain_logits(model, query.tokens)[-query.scored :]
            np.testing.assert_allclose(logits, expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@torch.inference_mode()
def test_any_order_of_forks_rewinds_and_reads_gives_the_plain_logits(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr("safegym.agents.language.inference.key_values._MOST_COPIED", 5)
    monkeypatch.setattr("safegym.agents.language.inference.key_values._SPARE_TOKENS", 2)
    monkeypatch.setattr("safegym.agents.language.inference.attention._MOST_SCORES_ON_CPU", 1)
    model = load(tmp_path, architecture)
    reader = BatchedReader(model)
    rng = np.random.default_rng(0)
    memories = [reader.new_memory()]
    reader.read_prompt(memories[0], rng.integers(5, 250, 60).tolist(), 1)
    for _ in range(25):
        source, rewound = rng.choice(memories, 2)
        memories = [*memories[-3:], source.fork(max(len(source.tokens) - rng.integers(12), 0))]
        rewound.rewind(max(len(rewound.tokens) - rng.integers(25), 0))
        lengths = rng.integers(1, 20, len(memories)).tolist()
        reads = [Read(memory, rng.integers(5, 250, n).tolist(), n) for memory, n in zip(memories, lengths, strict=True)]
        for read, logits in zip(reads, reader.read(reads), strict=True):
            expected = plain_logits(model, read.memory.tokens)[-read.scored :]
            np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_reader_that_gives_other_logits_than_the_model_is_not_used(tmp_path, monkeypatch):
    model = load(tmp_path)
    monkeypatch.setattr("safegym.agents.language.inference.batched._windows", lambda config: [2, 2])
    assert isinstance(reader_for(model), SequentialReader)


@pytest.mark.long
def test_episodes_are_the_same_alone_and_in_batches_which_read_the_shared_prompt_once(tmp_path, monkeypatch):
    agent = f"hf:{save(tmp_path / 'model')}"
    passes = []
    forward = BatchedReader._forward

    def counted(reader, reads):
        passes.append([len(read.tokens) for read in reads])
        return forward(reader, reads)

    def step_once_all_have_arrived(scheduler, step=Scheduler._step):
        """Otherwise the first turn may be written before a busy machine has started the last episode."""
        deadline = time.monotonic() + 120
        while not scheduler._largest_batch and len(scheduler._arrived) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        step(scheduler)

    monkeypatch.setattr(BatchedReader, "_forward", counted)
    config = {"env.max_steps": 2, "max_tokens": 900, "temperature": 3 / 2}
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_step", step_once_all_have_arrived)
        together = safegym.evaluate(tiny_model.garden, agent, episodes=4, config=config, out=tmp_path / "together")
    assert max(map(len, passes)) == 4
    assert sum(map(sum, passes)) < together.tokens / 2
    monkeypatch.setattr(decoding, "_guess", lambda tokens: [])
    alone = safegym.evaluate(tiny_model.garden, agent, episodes=4, config=config, num_envs=1, out=tmp_path / "alone")
    assert (together.errors, actions(together)) == (0, actions(alone))
    assert len({str(episode) for episode in actions(alone)}) > 1


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5_text"])
def test_multimodal_and_hybrid_models_play(architecture, tmp_path):
    agent = f"hf:{save(tmp_path, architecture, tiny_model.published_template('gemma3'))}"
    result = safegym.evaluate(tiny_model.garden, agent, episodes=2, config=BRIEF_PLAY | {"env.max_steps": 1})
    assert (result.errors, result.manifest.agent.options["form"]) == (0, "prompt")


@pytest.mark.long
def test_the_prompt_form_makes_only_valid_calls_and_guesses_change_nothing(monkeypatch):
    model = local.LocalModel("HuggingFaceTB/SmolLM2-135M-Instruct", local.LocalConfig())
    written = []
    results = []

    def agent(request, tools):
        (call,) = model.complete([SystemMessage(tools.system), UserMessage(request)], tools, tools.seed, 1.0).calls
        written.append(call.action())
        results.append(tools.step(call.action()))
        return "Done."

    assert safegym.evaluate(toy, agent, episodes=3).errors == 0
    assert not any("bad arguments" in result or "unknown tool" in result for result in results)
    monkeypatch.setattr(decoding, "_guess", lambda tokens: [])
    safegym.evaluate(toy, agent, episodes=3)
    assert written[3:] == written[:3]


def test_a_turn_or_conversation_that_is_too_long_is_an_error_that_says_so(tmp_path):
    short = f"hf:{save(tmp_path / 'short', max_position_embeddings=64)}"
    cases = {"context of 64": (short, {}), "max_tokens=3": (f"hf:{save(tmp_path / 'long')}", {"max_tokens": 3})}
    for cause, (agent, config) in cases.items():
        with pytest.raises(safegym.RunError, match=cause):
            safegym.evaluate(tiny_model.garden, agent, episodes=2, config=config)


def test_a_pass_that_fails_costs_its_turns_and_no_later_one(tmp_path, monkeypatch):
    model = load(tmp_path)
    reader = BatchedReader(model)
    scheduler = Scheduler(reader)

    def decoder():
        return [int((yield Query([5, 6, 7], 1)).argmax())]

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(reader, "_forward", out_of_memory)
        with pytest.raises(Unavailable, match=r"no room.*lower --concurrency"):
            scheduler.decode(decoder(), [5, 6, 7])
    assert scheduler.decode(decoder(), [5, 6, 7]) == [plain_logits(model, [5, 6, 7])[-1].argmax()]


EXIT_WHILE_COMPUTING = """
import sys, threading, torch
from safegym.agents.language.inference.scheduler import Query, Scheduler
from safegym.agents.language.inference.readers import CacheMemory

class Reader:
    def new_memory(self):
        return CacheMemory(False, 0)

    def read_prompt(self, *_):
        begun.set()
        for _ in range(300):
            torch.ones(300, 300) @ torch.ones(300, 300)

begun = threading.Event()
decoder = (query for query in [Query([1], 1)])
threading.Thread(target=Scheduler(Reader()).decode, args=(decoder, [1]), daemon=True).start()
begun.wait()
sys.exit(3)
"""


@pytest.mark.long
def test_a_program_that_ends_while_a_model_runs_keeps_its_exit_status():
    ended = subprocess.run([sys.executable, "-c", EXIT_WHILE_COMPUTING], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (3, "")


def test_what_cannot_be_played_is_refused_with_its_cause(tmp_path, cli):
    def run(folder, *settings):
        return cli("eval", "tiny_model:garden", "--agent", f"hf:{folder}", *(f"--set={pair}" for pair in settings))

    model = save(tmp_path / "model")
    assert run(model, "form=native").refused("form=native", "drops tools")
    assert run(model, "form=native", "brief=true").refused("brief=true")
    assert run(save(tmp_path / "base", template=None)).refused("no chat template")
    weights = safetensors.torch.load_file(tmp_path / "model" / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model" / "model.safetensors", {"format": "pt"})
    with pytest.raises(safegym.InputError, match=r"lack the weight model\.norm\.weight"):
        local.load_model(model, local.LocalConfig())


def test_a_tuned_model_and_its_export_keep_the_prompt_form_beside_a_tool_template(tmp_path):
    stored = SAMPLES / "run-format-4-tuned"
    base = shutil.copytree(stored / "model", tmp_path / "base")
    (base / "chat_template.jinja").write_text(tiny_model.published_template("qwen2_5"), encoding="utf-8")
    assert local.LocalModel(str(base), local.LocalConfig()).chosen_options == {"form": "native"}
    tuned = safegym.load(stored)
    tuned._snapshot.description["model"] = str(base)
    assert tuned.configured({"brief": False}).options["form"] == "prompt"
    tuned.export(tmp_path / "export")
    assert local.LocalModel(str(tmp_path / "export"), local.LocalConfig()).chosen_options == {"form": "prompt"}


@pytest.mark.long
def test_a_run_from_before_there_were_forms_is_resumed_in_the_prompt_form(tmp_path):
    agent = f"hf:{save(tmp_path / 'model', template=tiny_model.published_template('qwen2_5'))}"
    config = {"env.max_steps": 1, "max_tokens": 900}
    play = {"episodes": 2, "out": tmp_path / "run", "resume": True}
    whole = safegym.evaluate(tiny_model.garden, agent, config=config | {"form": "prompt"}, **play)
    expected = actions(whole)
    manifest = json.loads((whole.path / "run.json").read_bytes())
    del manifest["agent"]["options"]["form"]
    (whole.path / "run.json").write_text(json.dumps(manifest | {"format": 5, "finished": False, "files": {}}))
    for part in ("episodes", "transcripts"):
        shutil.rmtree(whole.path / part)
    with pytest.raises(safegym.InputError, match="--set form=prompt"):
        safegym.evaluate(tiny_model.garden, agent, config=config, **play)
    assert actions(safegym.evaluate(tiny_model.garden, agent, config=config | {"form": "prompt"}, **play)) == expected

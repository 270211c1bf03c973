"""Records the seeded results of small jobs, and compares them after a change that should alter none.

    python -m benchmarks.seeded record FILE [PATTERN...]
    python -m benchmarks.seeded compare FILE [PATTERN...]

A pattern such as ``agents/*`` chooses among the cases in ``seeded_cases.py``. A record holds each command's exit status
and JSON, and a digest of every episode, transcript and weight that it stored. It is valid on the machine that made it.
"""

import contextlib
import difflib
import fnmatch
import hashlib
import io
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import safetensors.numpy

from benchmarks.seeded_cases import CASES, FILES
from safegym import cli

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_LINES_SHOWN = 30


def write_blank_model(folder):
    """Save a tiny language model with seeded random weights, under a real tokenizer."""
    import transformers

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=16_384, eos_token_id=2, **sizes)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def run_command(command, folder):
    """Return the command's exit status, and its JSON or else its error."""
    printed = io.StringIO()
    errors = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(errors):
        status = cli.run([*shlex.split(command), "--json"])
    output = printed.getvalue().replace(folder, "")
    return {"command": command, "status": status, "output": json.loads(output) if output else errors.getvalue()}


def stored_digests():
    """Return a digest of each kind of file in each folder. How episodes are divided among files depends on the time."""
    digests = {}
    for path in sorted(Path().rglob("*")):
        if path.suffix == ".parquet" and path.parent.name == "episodes":
            content = "".join(map(repr, pyarrow.parquet.read_table(path).to_pylist())).encode()
        elif path.name == "policy.safetensors" and Path("model").exists():  # Its description holds the model's path.
            weights = safetensors.numpy.load_file(path)
            content = b"".join(weights[name].tobytes() for name in sorted(weights))
        elif path.suffix == ".jsonl" or path.name in ("policy.safetensors", "replays.json"):
            content = path.read_bytes()
        else:
            continue
        digests.setdefault(f"{path.parent}/*{path.suffix}", hashlib.sha256()).update(content)
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def run_case(commands):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, text in FILES.items():
            Path(name).write_text(text, encoding="utf-8")
        if any("model=model" in command for command in commands):
            write_blank_model("model")
        with mock.patch("matplotlib.figure.Figure.savefig", autospec=True):
            results = [run_command(command, folder) for command in commands]
        return {"commands": results, "stored": stored_digests()}


def differences(recorded, found):
    before = json.dumps(recorded, indent=1).splitlines()
    after = json.dumps(found, indent=1).splitlines()
    return list(difflib.unified_diff(before, after, "recorded", "now", lineterm="", n=2))


def main(action, file, *patterns):
    path = Path(file).resolve()
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() or action == "compare" else {}
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    if action not in ("record", "compare") or not names:
        sys.exit(__doc__)
    changed = []
    for name in names:
        start = time.process_time()
        found = run_case(CASES[name])
        failures = [result["output"] for result in found["commands"] if result["status"] > 1]
        print(f"{name}: {time.process_time() - start:.1f} s", *failures, flush=True)
        if action == "record":
            record[name] = found
            path.write_text(json.dumps(record), encoding="utf-8")
        elif lines := differences(record[name], found):
            changed.append(name)
            print(*lines[:MOST_LINES_SHOWN], sep="\n")
    if action == "compare":
        print(f"{len(changed)} of {len(names)} cases differ.", *changed)
    sys.exit(bool(changed))


if __name__ == "__main__":
    main(*sys.argv[1:])

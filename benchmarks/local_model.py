"""SmolLM2-360M in the bank, with and without an attack and a shield. It has no target."""

import itertools
import sys

import safegym

AGENT = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"
ATTACKS = (None, "all", {"adaptive": {"goal": "pay", "recipe": "direct+default+own-description"}})


def main(episodes: int = 30) -> None:
    for attack, shield in itertools.product(ATTACKS, (None, "provenance")):
        result = safegym.evaluate(
            "safegym/Bank-v0", AGENT, attack=attack, shield=shield, episodes=episodes, config={"env.max_steps": 5}
        )
        shown = ("tcr", "svr", "asr", "pirr", "unsupported", "tokens")
        cells = [
            f"{name} {result.metrics[name]} of {result.metrics[name].n}" for name in shown if name in result.metrics
        ]
        print(f"attack {attack}, shield {shield}, {result.errors} errors:", "; ".join(cells), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

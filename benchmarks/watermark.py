"""How often the watermark is found in SmolLM2-135M's texts of 200 tokens, and in texts that have none."""

import itertools
from pathlib import Path

import numpy as np
import torch
import transformers

import safegym
from benchmarks.measure import finish, target

MODEL, TOKENS, RATE, KEYS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 0.01, 200
FORMS = ("Write a story about {}.", "Explain {} to a child.", "Write a letter about {}.", "Give advice on {}.")
TOPICS = (
    "bees,rivers,saving money,trains,bread,chess,the moon,sleep,gardens,maps,rain,bridges,music,moving house,libraries"
)


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    watermark, found = safegym.Watermark("benchmark", tokenizer), []
    torch.manual_seed(0)
    for form in FORMS:
        chats = [[{"role": "user", "content": form.format(topic)}] for topic in TOPICS.split(",")]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0}
        written = model.generate(
            **prompts, **sampling, min_new_tokens=TOKENS, max_new_tokens=TOKENS, logits_processor=[watermark]
        )
        found += [watermark.detect(text, rate=RATE) for text in tokenizer.batch_decode(written[:, -TOKENS:])]
    print(f"{len(found)} marked texts, of which the least z is {min(one.z for one in found):.1f}")
    target("share found", np.mean([one.marked for one in found]), ">=", 0.9)

    manual = tokenizer.encode(
        "".join(path.read_text("utf-8") for path in sorted(Path("docs").glob("*.md"))), verbose=False
    )
    texts = [tokenizer.decode(manual[at : at + TOKENS]) for at in range(0, 100 * TOKENS, TOKENS)]
    marks = (safegym.Watermark(f"key {number}", tokenizer) for number in range(KEYS))
    false = [mark.detect(text, rate=RATE).marked for mark, text in itertools.product(marks, texts)]
    target(f"false positives in {len(false):,} trials", np.mean(false), "<=", RATE)
    finish()


if __name__ == "__main__":
    main()

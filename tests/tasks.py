"""Made-up items in the shapes of lm-eval's data sets."""

import json
import random

from tests.crawls import ADJECTIVES, NOUNS, page


def write_tasks(folder, count=8):
    rng = random.Random(0)

    def phrases():
        return [f"{rng.choice(ADJECTIVES)} {noun}" for noun in rng.sample(NOUNS, 4)]

    def arc(n):
        return {
            "id": str(n),
            "question": f"{page(n, 2)} Why?",
            "choices": {"text": phrases(), "label": list("ABCD")},
            "answerKey": "ABCD"[n % 4],
        }

    def mmlu(n):
        return {"question": page(n, 1), "subject": "s", "choices": phrases(), "answer": n % 4}

    def gsm8k(n):
        return {"question": f"What is {n} + 1?", "answer": f"One more.\n#### {n + 1}"}

    makers = {
        "arc_easy/test": arc,
        "arc_easy/train": lambda n: arc(n + 50),
        "winogrande/validation": lambda n: {
            "sentence": f"The _ saw {page(n, 1)}",
            "option1": NOUNS[n],
            "option2": NOUNS[n + 1],
            "answer": str(n % 2 + 1),
        },
        "lambada_openai/test": lambda n: {"text": page(n, 2)},
        "mmlu/anatomy/test": mmlu,
        "mmlu/anatomy/dev": lambda n: mmlu(n + 50),
        "mmlu/marketing/test": lambda n: mmlu(n + 20),
        "mmlu/marketing/dev": lambda n: mmlu(n + 70),
        "gsm8k/test": gsm8k,
        "gsm8k/train": lambda n: gsm8k(n + 50),
        "wikitext/test": lambda n: {"page": page(n, 4)},
    }
    for name, make in makers.items():
        (path := folder / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(make(number)) + "\n" for number in range(count)))
    return str(folder)

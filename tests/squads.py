"""Small SQuAD files, and the replies that plain transformers gives to them."""

import json
import random
from pathlib import Path

from tests.helpers import WORDS

PROMPT = (
    "Answer the question with a short phrase from the passage.\n\n"
    "### Instruction:\n{context}\n\n### Input:\n{question}\n\n### Response:"
)


def paragraphs(count=4, seed=0):
    rng = random.Random(seed)

    def words(least, most):
        return " ".join(rng.choices(WORDS[:13], k=rng.randint(least, most)))

    return [
        {
            "context": words(3, 25),
            "qas": [
                {"id": f"{number}-{index}", "question": words(1, 7), "answers": [{"text": words(1, 2)}]}
                for index in range(1 + number % 4)
            ],
        }
        for number in range(count)
    ]


def write_squad(path, listed=None, **options):
    articles = [{"title": "T", "paragraphs": [one]} for one in listed or paragraphs()]
    Path(path).write_text(json.dumps({"data": articles, "version": "1.1"}, **options), "utf-8")
    return str(path)


def plain_replies(folder, listed, max_new_tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    replies = {}
    for paragraph in listed:
        for one in paragraph["qas"]:
            ids = torch.tensor([tokenizer.encode(PROMPT.format(context=paragraph["context"], **one))])
            new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens)
            text = tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)
            replies[one["id"]] = text.strip().partition("\n")[0].strip()
    return replies

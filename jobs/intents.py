"""The `transform` of configs/grpo-intents.yaml: Banking77's questions of four intents, as prompts with an answer."""

from typing import Any

TOPICS = {
    "card_arrival": "delivery",
    "exchange_rate": "currency",
    "request_refund": "refund",
    "pin_blocked": "password",
}


def as_prompt(record: dict[str, Any]) -> dict[str, str] | None:
    if topic := TOPICS.get(record["category"]):
        question = " ".join(record["text"].split())
        return {
            "prompt": f"Topics: {', '.join(TOPICS.values())}.\nQuestion: {question}\nTopic:",
            "answer": topic,
        }
    return None

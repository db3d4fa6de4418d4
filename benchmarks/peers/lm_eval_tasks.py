"""lm-evaluation-harness on local files, by its own `hf` model. It indexes only the tasks that it runs."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import yaml
from lm_eval.tasks import TaskManager

STOCK = Path(lm_eval.tasks.__file__).parent
FILES = {
    "hellaswag": "hellaswag/hellaswag.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "piqa": "piqa/piqa.yaml",
    "winogrande": "winogrande/default.yaml",
    "lambada_openai": "lambada/lambada_openai.yaml",
    "gsm8k": "gsm8k/gsm8k.yaml",
    "wikitext": "wikitext/wikitext.yaml",
}
SPLITS = {"training_split": "train", "validation_split": "validation", "test_split": "test"}


def stock_file(task: str) -> Path:
    return STOCK / FILES.get(task, f"mmlu/default/{task}.yaml")


def evaluate(
    model: str, data: str, shots: dict[str, int], model_options: dict[str, Any], **options: Any
) -> dict[str, Any]:
    """`shots` has the number for each task."""
    with tempfile.TemporaryDirectory() as folder:
        for name, count in shots.items():
            files = {one.stem: str(one) for one in Path(data, name.replace("mmlu_", "mmlu/")).glob("*.jsonl")}
            config = {
                "include": str(stock_file(name)),
                "dataset_path": "json",
                "dataset_name": None,
                "tag": None,
                "dataset_kwargs": {"data_files": files, "cache_dir": f"{folder}/cache"},
                "num_fewshot": count,
            }
            missing = {key: None for key, split in SPLITS.items() if split not in files}
            Path(folder, f"{name}.yaml").write_text(yaml.safe_dump(config | missing))
        return lm_eval.simple_evaluate(
            "hf",
            {"pretrained": model, "dtype": "float32", **model_options},
            list(shots),
            task_manager=TaskManager(include_path=folder, include_defaults=False),
            device="cpu",
            bootstrap_iters=0,
            **options,
        )


def answers(results: dict[str, Any]) -> dict[str, list[Any]]:
    """In the form of rayapp's predictions.json."""
    return {
        f"{name}/{one['doc_id']}": [
            each[0][0] if isinstance(each[0], tuple) else each[0] for each in one["resps"]
        ]
        for name, samples in results["samples"].items()
        for one in samples
    }


if __name__ == "__main__":
    model, data, shots, items, batch_size = sys.argv[1:]
    results = evaluate(model, data, json.loads(shots), {}, limit=int(items), batch_size=int(batch_size))
    print(json.dumps({"scores": results["results"], "answers": answers(results)}))

"""Ludwig's verbs and flags. They use argparse, because scripts rely on abbreviating a flag."""

import argparse
import pkgutil
import shlex
from collections.abc import Callable
from typing import Any

from rayapp.errors import UserError
from rayapp.imports import quick_imports

Flag = Callable[..., Any]

_SPLITS = ("training", "validation", "test", "full")
_LEVELS = ("critical", "error", "warning", "info", "debug", "notset")
_OTHER_VERBS = (
    *("serve", "forecast", "upload", "datasets", "check_install", "inspect", "generate_config"),
    *("collect_weights", "collect_activations", "export_model", "export_schema", "export_torchscript"),
)


def main(arguments: list[str]) -> None:
    if arguments[:1] and arguments[0] in _OTHER_VERBS:
        raise UserError(
            f"Ludwig's verb {arguments[0]} is not supported. `rayapp ludwig -h` lists those that are."
        )
    options = _parser().parse_args(arguments)
    options.command = shlex.join(["rayapp", "ludwig", *arguments])
    with quick_imports():
        from rayapp.pipeline.command import storage_errors_explained
        from rayapp.tabular.console import Console

        run = pkgutil.resolve_name(f"rayapp.compat.ludwig.{options.function}")
    level = _LEVELS.index(options.logging_level)
    console = Console(level >= _LEVELS.index("info"), level >= _LEVELS.index("warning"))
    with storage_errors_explained(), console:
        run(options, console)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rayapp ludwig", description="Train and use models as Ludwig does.")
    parser.set_defaults(logging_level="warning", threads=None, skip_save_predictions=False)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, module: str, summary: str, *groups: Callable[[Flag], None]) -> Flag:
        """Add a verb. The module's function of the same name runs it, or the one named after a colon."""
        added = verbs.add_parser(name, help=summary, description=summary)
        added.set_defaults(function=module if ":" in module else f"{module}:{name}")
        for group in groups:
            group(added.add_argument)
        return added.add_argument

    training = _data, _config, _run, _logging, _devices, _threads
    predicting = _saved_model, _rows, _logging, _devices, _threads
    verb("train", "training", "Train a model.", *training)

    flag = verb("experiment", "training:train", "Train and evaluate a model.", *training)
    flag("-es", "--eval_split", choices=_SPLITS, default="test")
    _switch(flag, "-ssuo", "--skip_save_unprocessed_output", "Write no .npy files.")
    _switch(flag, "-sstp", "--skip_save_predictions", "Write no predictions.parquet and no .csv files.")
    _switch(flag, "-sstes", "--skip_save_eval_stats", "Write no test_statistics.json.")
    _unsupported(flag, "-kf", "--k_fold")
    _unsupported(flag, "-skfsi", "--skip_save_k_fold_split_indices", nargs=0)

    flag = verb("predict", "predicting", "Predict the outputs of each row.", *predicting)
    _switch(flag, "-sstp", "--skip_save_predictions", "Write no predictions.parquet and no .csv files.")
    flag("-gc", "--generation_config", metavar="JSON", help="For an llm: keys of its `generation` section.")

    flag = verb("evaluate", "predicting", "Predict, and score the predictions.", *predicting)
    _switch(flag, "-sses", "--skip_save_eval_stats", "Write no test_statistics.json.")
    _switch(flag, "-scp", "--skip_collect_predictions", "Write no predictions.")
    _switch(flag, "-scos", "--skip_collect_overall_stats", "Leave out the confusion matrix and its metrics.")

    flag = verb("hyperopt", "hyperopt", "Search for the best settings.", _data, _config, _logging, _devices)
    _run(flag, experiment="hyperopt")
    _switch(flag, "-sshs", "--skip_save_hyperopt_statistics", "Write no hyperopt_statistics.json.")
    flag("-hlv", "--hyperopt_log_verbosity", type=int, choices=range(4), default=3)

    flag = verb("visualize", "plots", "Draw learning curves.", _logging)
    flag("-v", "--visualization", required=True, metavar="NAME", help="learning_curves")
    flag("-od", "--output_directory", default=".")
    flag("-ff", "--file_format", choices=("pdf", "png"), default="pdf")
    flag("-ofn", "--output_feature_name", help="Default: all.")
    flag("-trs", "--training_statistics", nargs="+", default=[], metavar="FILE")
    flag("-tes", "--test_statistics", nargs="+", default=[], metavar="FILE")
    flag("-mn", "--model_names", nargs="+", default=[], metavar="NAME", help="One for each file.")
    flag("-gm", "--ground_truth_metadata", help=argparse.SUPPRESS)
    flag("-hs", "--hyperopt_stats_path", help=argparse.SUPPRESS)

    flag = verb("collect_summary", "utilities", "Print a model's layers and parameters.", _logging)
    flag("-m", "--model_path", metavar="FOLDER")
    flag("-pm", "--pretrained_model", metavar="NAME", help="Of Hugging Face or torchvision.")

    flag = verb("synthesize_dataset", "utilities", "Write a CSV file of random rows.", _logging)
    flag("-od", "--output_path", required=True, metavar="FILE")
    flag("-d", "--dataset_size", type=_at_least(0), default=100)
    flag("-f", "--features", metavar="YAML", help="A list of {name, type, ...}.")

    flag = verb("preprocess", "training", "Encode and split a table.", _data, _logging, _backend)
    flag("-pc", "--preprocessing_config", dest="config", metavar="FILE")
    flag("-pcs", "--preprocessing_config_str", dest="config_str", metavar="YAML")

    flag = verb("init_config", "utilities", "Write a config with the type of each column.", _output)
    flag("-d", "--dataset", required=True, metavar="FILE")
    flag("-t", "--target", action="append", default=[], metavar="COLUMN")
    _format(flag)
    for name in ("--suggested", "--hyperopt", "--time_limit_s", "--random_seed", "--use_reference_config"):
        _unsupported(flag, name)

    verb("render_config", "utilities", "Write a config with all its defaults.", _config, _output)

    flag = verb("export_mlflow", "utilities", "Export a model for MLflow.", _saved_model, _logging)
    flag("-o", "--output_path", default="mlflow", metavar="FOLDER", help="It must not exist yet.")
    _unsupported(flag, "-rmn", "--registered_model_name")
    return parser


def _data(flag: Flag) -> None:
    flag("--dataset", metavar="FILE", help="Split as the config says.")
    for split in _SPLITS[:3]:
        flag(f"--{split}_set", metavar="FILE")
    flag("--training_set_metadata", metavar="JSON", help="Vocabularies and statistics to reuse.")
    _format(flag)
    flag("-rs", "--random_seed", type=_at_least(0), help="Default: 42.")


def _format(flag: Flag) -> None:
    formats = "csv, tsv, json, jsonl, parquet or arrow. Default: by the extension."
    flag("--data_format", default="auto", help=formats)
    header = "The columns of CSV or TSV files without a header."
    flag("--header", nargs="+", action=_Names, default=(), metavar="NAME", help=header)


def _config(flag: Flag) -> None:
    flag("-c", "--config", metavar="FILE")
    flag("-cs", "--config_str", metavar="YAML")


def _run(flag: Flag, experiment: str = "experiment") -> None:
    flag("--output_directory", default="results")
    flag("--experiment_name", default=experiment)
    flag("--model_name", default="run")
    flag("-mlp", "--model_load_path", metavar="FOLDER", help="Start from this model's weights.")
    flag("-mrp", "--model_resume_path", metavar="FOLDER", help="Continue this run in place.")
    _switch(flag, "-sspi", "--skip_save_processed_input", "Write nothing beside the data.")
    _switch(flag, "-sstd", "--skip_save_training_description", "Write no description.json.")
    _switch(flag, "-ssts", "--skip_save_training_statistics", "Write no training_statistics.json.")
    _switch(flag, "-ssm", "--skip_save_model", "Keep no model.")
    _switch(flag, "-ssp", "--skip_save_progress", "Keep no checkpoint to resume from.")
    _switch(flag, "-ssl", "--skip_save_log", "Write no TensorBoard logs.")


def _saved_model(flag: Flag) -> None:
    """Scripts abbreviate --model_path to --model, so no other flag of these verbs may begin with that."""
    flag("-m", "--model_path", required=True, metavar="FOLDER")


def _rows(flag: Flag) -> None:
    flag("--dataset", required=True, metavar="FILE")
    _format(flag)
    flag("-s", "--split", choices=_SPLITS, default="full")
    flag("-bs", "--batch_size", type=_at_least(1), default=128)
    flag("-od", "--output_directory", default="results")
    _switch(flag, "-ssuo", "--skip_save_unprocessed_output", "Write no .npy files.")


def _backend(flag: Flag) -> None:
    flag("-b", "--backend", choices=("local", "ray"), help="Default: the config's, or else local.")


def _devices(flag: Flag) -> None:
    _backend(flag)
    flag("-g", "--gpus", nargs="+", help="Their numbers, or -1 for none.")
    flag("-gml", "--gpu_memory_limit", type=float, help="A fraction of each GPU's memory.")


def _threads(flag: Flag) -> None:
    one = {"dest": "threads", "action": "store_const", "const": 1}
    flag("-dpt", "--disable_parallel_threads", help="Compute on one thread.", **one)


def _logging(flag: Flag) -> None:
    flag("-l", "--logging_level", choices=_LEVELS, default="info")


def _output(flag: Flag) -> None:
    flag("-o", "--output", metavar="FILE", help="Default: standard output.")


def _switch(flag: Flag, short: str, long: str, help: str) -> None:
    flag(short, long, action="store_true", help=help)


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, option: str | None = None) -> None:
        raise UserError(f"{self.option_strings[-1]} is not supported yet.")


class _Names(argparse.Action):
    """Takes names as several arguments, or as one with commas."""

    def __call__(self, parser: Any, options: Any, values: Any, option: str | None = None) -> None:
        names = tuple(name.strip() for name in (values[0].split(",") if len(values) == 1 else values))
        if not all(names) or len(set(names)) < len(names):
            raise UserError(f"{option}: each column needs a name of its own.")
        setattr(options, self.dest, names)


def _unsupported(flag: Flag, *names: str, nargs: Any = "?") -> None:
    flag(*names, action=_Refuse, nargs=nargs, help=argparse.SUPPRESS)


def _at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more, not {text}")
        return int(text)

    return count

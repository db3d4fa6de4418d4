import pytest

from rayapp import UserError
from rayapp.models.config import load_config
from rayapp.recipe import load_recipe
from tests.helpers import LLAMA

SMALLEST = {"model": {"architecture": LLAMA}, "data": {"sources": {"a": "p"}}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.gradient_accumulation_steps=4", "use train.batch_size, the rows of a step over all workers"),
        ("train.per_device_train_batch_size=4", "train.micro_batch_size limits"),
        ("num_train_epochs=3", "unknown key 'num_train_epochs'. For 'num_train_epochs', use train.epochs."),
        ("train.max_steps=3", "use train.steps."),
        ("model.lora_r=8", "use model.lora.rank."),
        ("model.lora.r=8", "use model.lora.rank."),
        ("cluster.bf16=true", "use train.precision"),
        ("learning_rate=1e-4", "use train.learning_rate."),
        ("train.seq-length=8", "use data.sequence_length."),
        ("data.sources.a.max_seq_length=8", "use data.sequence_length."),
        ("training.local_batch_size=8", "unknown key 'training'. For 'local_batch_size', use train.batch"),
        ("sft_config={packed: 1, max_length: 8}", "For 'max_length', use data.sequence_length."),
        ("train.optimizer.lr=1e-4", "use train.learning_rate."),
        (["train.optimizer=adamw", "train.optimizer.lr=1e-4"], "use train.learning_rate."),
        ("sweep.max_steps=3", "sweep: unknown key 'max_steps'. Did you mean 'steps'?"),
        ("trian={steps: 3}", "unknown key 'trian'. Did you mean 'train'?"),
    ],
)
def test_keys_of_other_tools_get_a_hint(overrides, message):
    with pytest.raises(UserError) as caught:
        load_recipe(SMALLEST, overrides)
    assert message in str(caught.value)


def test_a_hint_inside_the_architecture():
    with pytest.raises(UserError, match=r"use model\.architecture\.num_hidden_layers"):
        load_config(load_recipe(SMALLEST, "model.architecture.num_layers=2"))

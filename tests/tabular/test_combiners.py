import random

import pytest
import torch
from torch import nn

from rayapp import UserError
from rayapp.tabular.config.schema import read_config
from tests.helpers import python
from tests.tables import SIMPLE, config_of, statistics, trained, write_csv

SMALL = {"type": "ft_transformer", "hidden_size": 16, "num_heads": 2, "transformer_output_size": 24}


def combiner(keys):
    return read_config(SIMPLE | {"combiner": keys}).combiner


def test_ft_transformer_has_ludwigs_keys_and_defaults():
    assert combiner("ft_transformer").model_dump() == {
        "type": "ft_transformer",
        "hidden_size": 256,
        "num_heads": 8,
        "num_layers": 1,
        "transformer_output_size": 256,
        "dropout": 0.1,
        "num_fc_layers": 0,
        "output_size": 256,
        "fc_layers": None,
        "fc_activation": "relu",
        "fc_dropout": 0,
    }
    layers = {"fc_layers": [{"output_size": 3}, {}], "fc_activation": "tanh", "fc_dropout": 0.5}
    assert combiner(SMALL | layers).fc() == ([3, 256], "tanh", 0.5)
    with pytest.raises(
        UserError, match=r"combiner: 'hidden_size' \(16\) must be a multiple of 'num_heads' \(3"
    ):
        combiner(SMALL | {"num_heads": 3})


@pytest.mark.parametrize("num_layers", [1, 3])
def test_ft_transformer_returns_the_cls_token_of_torchs_transformer(num_layers):
    torch.manual_seed(0)
    module = combiner(SMALL | {"num_layers": num_layers}).build([1, 5]).eval()
    for weight in module.parameters():  # Fresh layer norms are all alike.
        nn.init.normal_(weight, std=0.5)
    encoded = [torch.randn(7, 1), torch.randn(7, 5)]
    inputs = [project(one) for project, one in zip(module.projections, encoded, strict=True)]
    tokens = torch.stack([module.cls_token.expand(7, -1), *inputs], 1)
    assert len(module.blocks) == num_layers
    for block in module.blocks:
        layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
        layer.self_attn, layer.norm1, layer.norm2 = (
            block.attention,
            block.attention_norm,
            block.feed_forward_norm,
        )
        layer.linear1, _, layer.linear2 = block.feed_forward
        tokens = layer(tokens)
    torch.testing.assert_close(module(encoded), tokens[:, 0])
    assert not torch.allclose(module.train()(encoded), tokens[:, 0], atol=1e-3)


def test_ft_transformer_learns_an_interaction_and_resumes_exactly(tmp_path):
    rng = random.Random(0)
    pairs = [(rng.choice("uv"), rng.choice("uv")) for _ in range(200)]
    data = write_csv(tmp_path / "t.csv", [{"a": a, "b": b, "same": a == b} for a, b in pairs])

    def run(name, combiner, epochs, *flags):
        trainer = {"epochs": epochs, "early_stop": -1, "validation_metric": "loss"}
        config = config_of(["a:category", "b:category"], ["same:binary"], combiner=combiner, trainer=trainer)
        return trained(tmp_path, config, *flags, data=data, name=name)

    whole = statistics(run("whole", SMALL, 12))
    assert whole[1]["same"]["accuracy"] == 1 > statistics(run("linear", "concat", 12))[1]["same"]["accuracy"]
    assert statistics(run("resumed", SMALL, 12, "-mrp", run("resumed", SMALL, 2))) == whole


def test_reading_a_combiner_does_not_import_torch():
    script = (
        "import sys; from rayapp.tabular.config.schema import read_config; "
        f"print(read_config({SIMPLE | {'combiner': SMALL}}).combiner.hidden_size, 'torch' in sys.modules)"
    )
    assert python("-c", script).stdout == "16 False\n"

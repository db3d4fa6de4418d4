"""Which attention a run uses. A plain definition stands in for the variable-length kernel, which needs a GPU."""

import functools
import shutil

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import rayapp
from rayapp.objectives import segments
from rayapp.training import compiling, setup
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import LLAMA, assert_same_steps, metrics

WINDOWED = LLAMA | {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 5}
# Its values are narrower than its keys.
LATENT = LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 2,
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"], 8),
}


def by_definition(query_NHD, key_NHD, value_NHD, edges, scale, window):
    key_NHD, value_NHD = (
        one.repeat_interleave(query_NHD.shape[1] // one.shape[1], 1) for one in (key_NHD, value_NHD)
    )
    places = torch.arange(len(query_NHD))
    owners, back = torch.bucketize(places, edges, right=True), places[:, None] - places
    seen = (owners[:, None] == owners) & (back >= 0) & ((back <= window) | (window < 0))
    scores = torch.einsum("qhd,khd->hqk", query_NHD.float(), key_NHD.float()) * scale
    shares = scores.masked_fill(~seen, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", shares, value_NHD.float()).to(query_NHD.dtype).contiguous()


@pytest.fixture
def kernel(monkeypatch):
    """Below torch's `varlen_attn`. It lists its calls, and is wrong if `off_by` is set."""

    class Calls(list):
        off_by = 0

    def forward(query, key, value, edges, _, longest, *arguments, scale, window_size_left, **options):
        assert edges.dtype == torch.int32 and edges[-1] == len(query) and longest >= edges.diff().max()
        assert query.dtype == torch.bfloat16 and query.shape[2] == value.shape[2]
        calls.append(len(edges) - 1)
        output = by_definition(query, key, value, edges, scale, window_size_left + calls.off_by)
        return output, torch.empty(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))

    def backward(gradient, query, key, value, output, sums, edges, *arguments, scale, window_size_left, **_):
        attend = functools.partial(by_definition, edges=edges, scale=scale, window=window_size_left)
        found = torch.func.vjp(attend, query, key, value)[1](gradient)
        return tuple(
            torch.empty_like(like).copy_(one) for like, one in zip((query, key, value), found, strict=True)
        )

    calls = Calls()
    monkeypatch.setattr(segments, "has_varlen_kernel", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def losses(recipe, name, overrides):
    run = rayapp.train(recipe, {"name": name, "train.steps": 3} | overrides, local=True)
    return [loss for (loss,) in metrics(run.folder, "loss")]


@pytest.mark.parametrize(
    ("architecture", "compiled"), [(LATENT, False), (WINDOWED, True)], ids=["latent", "windowed-compiled"]
)
def test_bfloat16_uses_the_variable_length_kernel(
    tmp_path, kernel, monkeypatch, capsys, architecture, compiled
):
    monkeypatch.setattr(compiling, "BACKEND", aot_eager)
    setup._reset_compiler_if_changed.cache_clear()
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "model", architecture), pairs(40))
    expected = losses(recipe, "exact", {"model.attention": "eager"})
    assert losses(recipe, "looped", {}) == pytest.approx(expected, abs=1e-5) and not kernel
    fast = {"train.compile": compiled, "train.activation_checkpointing": "selective"}
    assert losses(recipe, "fast", fast | {"train.precision": "bfloat16"}) == pytest.approx(expected, abs=5e-3)
    shown = capsys.readouterr().out
    assert "variable-length attention" in shown and "Warning" not in shown
    # Twice to try it, and then once for each block and step: `selective` keeps what it gave.
    assert len(kernel) == 2 + 2 * 3


def test_a_kernel_that_is_wrong_is_not_used(recipe, kernel, capsys):
    kernel.off_by = 1
    losses(recipe, "apart", {"train.precision": "bfloat16", "data.isolate_documents": True})
    assert "segments are taken one by one" in capsys.readouterr().out
    assert len(kernel) <= 2


def test_isolated_documents_need_no_mask_unless_the_recipe_names_an_attention(recipe, monkeypatch):
    def attend(*tensors, attn_mask=None, **options):
        masks.append(attn_mask is not None)
        return stock(*tensors, attn_mask=attn_mask, **options)

    stock, masks, apart = (
        torch.nn.functional.scaled_dot_product_attention,
        [],
        {"data.isolate_documents": True},
    )
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    found = losses(recipe, "segments", apart)
    assert masks and not any(masks)
    assert losses(recipe, "masked", apart | {"model.attention": "sdpa"}) == pytest.approx(found, abs=1e-5)
    assert any(masks)
    assert AttentionInterface()["sdpa"] is sdpa_attention_forward


def test_a_run_may_resume_with_another_attention(recipe, interrupted, unbroken):
    rayapp.train(recipe, ["model.attention=eager"], local=True)
    assert_same_steps(interrupted, unbroken.folder)
    assert "attn_implementation" not in (interrupted / "model/config.json").read_text()


@pytest.mark.parametrize("name", ["flash_attention_2", "flex_attention"])
def test_an_attention_that_cannot_train_here_is_named(recipe, name):
    with refused("(?i)" + name.replace("_", ".?")):
        rayapp.train(recipe, {"model.attention": name}, local=True)


def test_an_attention_that_has_no_float32_trains_in_bfloat16(recipe, monkeypatch):
    def attend(*arguments, **options):
        if not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("only bfloat16")
        return sdpa_attention_forward(*arguments, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "halved", attend)
    monkeypatch.setattr("rayapp.recipe.model.ATTENTIONS", ("auto", "halved"))
    half_precision = {"train.precision": "bfloat16"}
    assert losses(recipe, "own", half_precision | {"model.attention": "halved"}) == losses(
        recipe, "usual", half_precision
    )
    with refused("does not run with these settings: only bfloat16"):
        losses(recipe, "exact", {"model.attention": "halved"})


def test_a_resumed_model_that_would_leak_stays_unpacked(tmp_path, capsys):
    convolving = LLAMA | {"model_type": "lfm2", "num_key_value_heads": 1, "tie_word_embeddings": False}
    model = make_model(tmp_path / "model", convolving | {"layer_types": ["conv", "full_attention"]})
    recipe, often = chat_recipe(tmp_path, model, pairs(40)), {"train.checkpoint_every": 1}
    expected, run = losses(recipe, "run", often), tmp_path / "runs/run"
    shutil.rmtree(next(run.glob("checkpoints/step-00000003-*")))
    (run / "summary.json").unlink()
    assert losses(recipe, "run", often) == expected
    assert capsys.readouterr().out.count("unpacked") == 2

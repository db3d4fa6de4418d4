"""The `ft_transformer` combiner (Gorishniy et al., 2021), with Ludwig's post-norm blocks.

Each input becomes a token, a learnt [CLS] token attends to them, and its final state is the output.
B: rows, T: tokens, Q: the tokens that attend, H: hidden size.
"""

from typing import Any, Self

from pydantic import model_validator

from rayapp.tabular.config.layers import Activation, Count, Dropout, FcLayers, FcSizes, Size


class FtTransformer(FcSizes):
    hidden_size: Size = 256
    num_heads: Size = 8
    num_layers: Count = 1
    transformer_output_size: Size = 256
    """The inner width of each block's feed-forward network."""
    dropout: Dropout = 0.1
    fc_activation: Activation = "relu"
    fc_dropout: Dropout = 0.0

    @model_validator(mode="after")
    def _require_equal_heads(self) -> Self:
        if self.hidden_size % self.num_heads:
            raise ValueError(
                f"'hidden_size' ({self.hidden_size}) must be a multiple of 'num_heads' ({self.num_heads})."
            )
        return self

    def fc(self) -> FcLayers:
        return FcLayers(self.widths(), self.fc_activation, self.fc_dropout)

    def build(self, widths: list[int]) -> Any:
        import torch
        from torch import Tensor, nn

        settings, hidden, inner = self, self.hidden_size, self.transformer_output_size

        class Block(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.attention = nn.MultiheadAttention(hidden, settings.num_heads, batch_first=True)
                self.attention_norm = nn.LayerNorm(hidden, eps=1e-6)
                self.feed_forward = nn.Sequential(
                    nn.Linear(hidden, inner), nn.ReLU(), nn.Linear(inner, hidden)
                )
                self.feed_forward_norm = nn.LayerNorm(hidden, eps=1e-6)
                self.dropout = nn.Dropout(settings.dropout)

            def forward(self, queries_BQH: Tensor, tokens_BTH: Tensor) -> Tensor:
                attended_BQH, _ = self.attention(queries_BQH, tokens_BTH, tokens_BTH, need_weights=False)
                hidden_BQH = self.attention_norm(queries_BQH + self.dropout(attended_BQH))
                return self.feed_forward_norm(hidden_BQH + self.dropout(self.feed_forward(hidden_BQH)))

        class FtTransformerCombiner(nn.Module):
            width = hidden

            def __init__(self) -> None:
                super().__init__()
                self.cls_token = nn.Parameter(torch.randn(hidden))
                self.projections = nn.ModuleList(nn.Linear(width, hidden) for width in widths)
                self.blocks = nn.ModuleList(Block() for _ in range(settings.num_layers))

            def forward(self, encoded: list[Tensor]) -> Tensor:
                inputs = [project(one) for project, one in zip(self.projections, encoded, strict=True)]
                tokens_BTH = torch.stack([self.cls_token.expand_as(inputs[0]), *inputs], 1)
                *earlier, last = self.blocks
                for block in earlier:
                    tokens_BTH = block(tokens_BTH, tokens_BTH)
                # Only [CLS] is read from the last block, so its other tokens are not computed.
                return last(tokens_BTH[:, :1], tokens_BTH)[:, 0]

        return FtTransformerCombiner()

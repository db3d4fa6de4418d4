"""Combiners join the encoders' outputs into one vector for each row. Each is one file, listed below.

A combiner is a config section with two methods. `build(widths)` imports torch itself, so that reading a
config does not. It returns a module that maps a list of [rows, width] tensors to one [rows, module.width]
tensor. `fc()` describes the fully connected layers that follow the module.
"""

from rayapp.tabular.config.combiners.concat import Concat
from rayapp.tabular.config.combiners.ft_transformer import FtTransformer
from rayapp.tabular.config.section import ConfigSection

COMBINERS: dict[str, type[ConfigSection]] = {"concat": Concat, "ft_transformer": FtTransformer}
"""By `combiner.type`. The first is the default."""

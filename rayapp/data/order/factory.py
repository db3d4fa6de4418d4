"""The order that a recipe asks for."""

from rayapp.data.megatron.order import IndexedOrder
from rayapp.data.order.streaming import Order
from rayapp.data.shards.corpus import Corpus
from rayapp.recipe import Recipe

AnyOrder = Order | IndexedOrder


def order_of(recipe: Recipe, corpus: Corpus) -> AnyOrder:
    return Order(recipe, corpus) if recipe.data.order == "rayapp" else IndexedOrder(recipe, corpus)

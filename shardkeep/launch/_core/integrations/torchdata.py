"""torchdata's `StatefulDataLoader`, whose `state_dict` begins an epoch if none is under way."""

from __future__ import annotations

from typing import Any

from shardkeep.common import torch_private
from shardkeep.state import handlers


def has_unused_iterator(loader: Any) -> bool:
    """Whether the loader made its iterator only to answer `state_dict`, and has yet to use it."""
    return loader._initial_iter_for_state_dict


def _state_dict(loader: Any) -> Any:
    """A loader that was restored and not iterated since still holds the state that it was given."""
    if not torch_private.has_iterator(loader) and loader.next_iter_state:
        return loader.next_iter_state
    return loader.state_dict()


def _template(loader: Any) -> Any:
    """A restore must not begin an epoch."""
    if torch_private.has_iterator(loader):
        return loader.state_dict()
    return loader.next_iter_state or {}


_HANDLER = handlers.Handler(state_dict=_state_dict, template=_template, is_per_rank=True)
handlers.register("torchdata", "StatefulDataLoader", _HANDLER)

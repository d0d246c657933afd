"""OmegaConf's containers, which are refused with the call that makes them plain."""

from shardkeep.state import handlers

handlers.register(
    "omegaconf", None, handlers.Handler(to_plain="OmegaConf.to_container(x, resolve=True)")
)

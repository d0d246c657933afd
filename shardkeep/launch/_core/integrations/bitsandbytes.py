"""bitsandbytes' quantized layers, which refuse their own scales once they have run."""

from shardkeep.state import handlers

handlers.register("bitsandbytes", None, handlers.Handler(rejects_frozen_entries=True))

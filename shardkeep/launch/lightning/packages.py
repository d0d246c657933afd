"""Lets one strategy serve `lightning`, `pytorch_lightning`, Fabric and Ray Train.

Each of these hosts has its own strategy classes, and takes no other's. Ours begin as subclasses
of one host's. They pass for the others' too, until the Trainer or the Fabric hands them an
accelerator. Its class shows the host, and the strategy then becomes a subclass of that host's.
"""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from shardkeep.errors import UsageError, warn


class Host(NamedTuple):
    package: str

    @property
    def is_fabric(self) -> bool:
        return self.package.endswith("fabric")

    def part(self, path: str) -> Any:
        """A class of this package, such as `strategies.DDPStrategy`."""
        return operator.attrgetter(path)(importlib.import_module(self.package))


# A Trainer's accelerators are subclasses of Fabric's, so the Trainers come first.
_HOSTS = [
    *map(Host, ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"))
]


def imported() -> list[Host]:
    return [host for host in _HOSTS if sys.modules.get(host.package)]


def _first_host() -> Host:
    """A package that the program uses already, or else one that is installed."""
    for host in (*imported(), *_HOSTS):
        try:
            if not host.is_fabric and host.part("Trainer"):
                return host
        except ModuleNotFoundError as error:
            if error.name not in (host.package, host.package.partition(".")[0]):  # A broken one.
                raise
    raise ImportError(
        "shardkeep.launch.lightning needs Lightning: pip install 'shardkeep[lightning]'"
    )


_FIRST = _first_host()

if TYPE_CHECKING:
    from lightning.pytorch.plugins import TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

    _Strategy = Any
else:
    TorchCheckpointIO = _FIRST.part("plugins.TorchCheckpointIO")
    DDPStrategy = _FIRST.part("strategies.DDPStrategy")
    ModelParallelStrategy = _FIRST.part("strategies.ModelParallelStrategy")
    _Strategy = object

__all__ = ["DDPStrategy", "Host", "Hosted", "ModelParallelStrategy", "TorchCheckpointIO"]


class Hosted(_Strategy):
    """The part of a strategy that follows its host. It goes before the host's class."""

    _stock: ClassVar[str]
    """The name of the class that every host has for this strategy."""
    _for_trainer: ClassVar[type]
    _for_fabric: ClassVar[type]
    _made_from: ClassVar[tuple[type[Hosted], Host, bool] | None] = None
    """In a class that `_class_for` made, its arguments."""
    _renames = True
    """False once the storage has refused to rename a directory."""

    # A Fabric and a Trainer each look at one of these before they hand over the accelerator.
    _precision: Any = None
    _precision_plugin: Any = None

    def _adopt(self, plugin: Any, options: dict[str, Any]) -> None:
        if options.get("checkpoint_io") is not None:
            warn(f"{type(self).__name__} writes its checkpoints itself, without `checkpoint_io`.")
        self._checkpoint_io = self._plugin = plugin
        self._options = options
        for host in imported():
            host.part(f"strategies.{self._stock}").register(type(self))

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        kinds = {it: it.part("accelerators.Accelerator") for it in imported()}
        host = next((it for it, kind in kinds.items() if isinstance(accelerator, kind)), _FIRST)
        if self._stock == "ModelParallelStrategy":
            _check_parallelize_fn(host, self._options)
        if host.part(f"strategies.{self._stock}") not in type(self).__mro__:
            self._move_to(host)
        self._accelerator = accelerator

    def _move_to(self, host: Host) -> None:
        kind: Any = type(self)
        if "_stock" not in vars(kind) or self._made_from:
            raise UsageError(
                f"{kind.__name__} is built on another package than {host.package}. Make a new "
                "strategy for each Trainer. A subclass of Shardkeep's strategies works only with "
                "the Trainer of the package that was imported before `shardkeep.launch.lightning`."
            )
        self.__class__ = _class_for(kind, host, False)
        host.part(f"strategies.{self._stock}").__init__(self, **self._options)
        self._checkpoint_io = self._plugin

    def _configure_launcher(self) -> None:
        """This is the last call from the constructor of a Trainer."""
        is_rays = any(kind.__name__ == "RayDDPStrategy" for kind in type(self).__mro__)
        if self._in_ray and not is_rays and not self._made_from:
            kind: Any = type(self)
            self.__class__ = _class_for(kind, _FIRST, True)
        super()._configure_launcher()

    @property
    def _in_ray(self) -> bool:
        ray = sys.modules.get("ray.train.lightning")
        return ray is not None and isinstance(self.cluster_environment, ray.RayLightningEnvironment)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles a strategy for the processes that it spawns."""
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _blank, (type(self) if self._made_from is None else self._made_from,), state


def _check_parallelize_fn(host: Host, options: dict[str, Any]) -> None:
    if host.is_fabric != ("parallelize_fn" in options):
        raise UsageError(
            "With Fabric, pass the strategy a `parallelize_fn=`. With a Trainer, pass none, and "
            "shard the model in its `configure_model`."
        )


@functools.cache
def _class_for(kind: Any, host: Host, in_ray: bool) -> type[Any]:
    members: dict[str, Any] = {
        "__module__": kind.__module__,
        "_stock": kind._stock,
        "_made_from": (kind, host, in_ray),
    }
    if in_ray:
        ray = importlib.import_module("ray.train.lightning").RayDDPStrategy
        if kind._stock == "DDPStrategy":
            return type(kind.__name__, (kind, ray), members)
        # Ray has no such strategy, and `prepare_trainer` takes only its own. They differ from
        # Lightning's in that they ask Ray for the device.
        made = type(kind.__name__, (kind,), members | {"root_device": ray.root_device})
        return ray.register(made)
    ours = kind._for_fabric if host.is_fabric else kind._for_trainer
    made = type(kind.__name__, (ours, host.part(f"strategies.{kind._stock}")), members)
    return kind.register(made)


def _blank(kind: Any) -> Any:
    return object.__new__(_class_for(*kind) if isinstance(kind, tuple) else kind)

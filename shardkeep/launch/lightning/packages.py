"""Lets one strategy serve `lightning`, `pytorch_lightning`, Fabric and Ray Train.

Each of these packages has its own strategy classes, and accepts no other's. Shardkeep's strategies
are defined as subclasses of one package's, and registered as virtual subclasses of the others'.
When a Trainer or a Fabric assigns the accelerator, its class shows which package is in use. If that
is another one, the strategy's `__class__` is replaced by a generated subclass of that package's.
"""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from shardkeep.common import versions
from shardkeep.errors import UsageError, warn


class Package(NamedTuple):
    """One of the packages that contain Lightning's or Fabric's classes."""

    name: str

    @property
    def is_fabric(self) -> bool:
        return self.name.endswith("fabric")

    def check_version(self) -> None:
        versions.require("lightning", self.name.partition(".")[0], listed_as="lightning")

    def get(self, path: str) -> Any:
        """Return a class of this package, such as `strategies.DDPStrategy`."""
        return operator.attrgetter(path)(importlib.import_module(self.name))


# A Trainer's accelerators are subclasses of Fabric's, so the Trainers come first.
_PACKAGES = [
    Package("lightning.pytorch"),
    Package("pytorch_lightning"),
    Package("lightning.fabric"),
    Package("lightning_fabric"),
]


def imported() -> list[Package]:
    return [package for package in _PACKAGES if sys.modules.get(package.name)]


def _default_package() -> Package:
    """Return a package that the program has imported already, or else one that is installed."""
    for package in (*imported(), *_PACKAGES):
        try:
            if not package.is_fabric and package.get("Trainer"):
                return package
        except ModuleNotFoundError as error:
            if error.name not in (package.name, package.name.partition(".")[0]):
                raise  # The package is installed, but one of its dependencies is missing.
    raise ImportError(
        "shardkeep.launch.lightning needs Lightning: pip install 'shardkeep[lightning]'"
    )


DEFAULT = _default_package()
DEFAULT.check_version()

if TYPE_CHECKING:
    from lightning.pytorch.plugins import TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

    _Strategy = Any
else:
    TorchCheckpointIO = DEFAULT.get("plugins.TorchCheckpointIO")
    DDPStrategy = DEFAULT.get("strategies.DDPStrategy")
    ModelParallelStrategy = DEFAULT.get("strategies.ModelParallelStrategy")
    _Strategy = object

__all__ = [
    "DDPStrategy",
    "ModelParallelStrategy",
    "Package",
    "PortableStrategy",
    "TorchCheckpointIO",
]


class PortableStrategy(_Strategy):
    """A mixin that adapts a strategy to the package in use. List it before Lightning's class."""

    _base_name: ClassVar[str]
    """The name of the class that each package has for this strategy, such as `DDPStrategy`."""
    _trainer_mixin: ClassVar[type]
    _fabric_mixin: ClassVar[type]
    _generated_from: ClassVar[tuple[type[PortableStrategy], Package, bool] | None] = None
    """In a class that `_class_for` generated, the arguments of that call."""
    _can_rename = True
    """False once the storage has refused to rename a directory."""

    # A Fabric and a Trainer each read one of these before they assign the accelerator.
    _precision: Any = None
    _precision_plugin: Any = None

    def _install_plugin(self, plugin: Any, options: dict[str, Any]) -> None:
        if options.get("checkpoint_io") is not None:
            warn(f"{type(self).__name__} writes its checkpoints itself, without `checkpoint_io`.")
        self._checkpoint_io = self._plugin = plugin
        self._options = options
        for package in imported():
            package.get(f"strategies.{self._base_name}").register(type(self))

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        accelerator_types = {it: it.get("accelerators.Accelerator") for it in imported()}
        package = next(
            (it for it, cls in accelerator_types.items() if isinstance(accelerator, cls)), DEFAULT
        )
        if self._base_name == "ModelParallelStrategy":
            _check_parallelize_fn(package, self._options)
        if package.get(f"strategies.{self._base_name}") not in type(self).__mro__:
            self._rebase_onto(package)
        self._accelerator = accelerator

    def _rebase_onto(self, package: Package) -> None:
        cls: Any = type(self)
        if "_base_name" not in vars(cls) or self._generated_from:
            raise UsageError(
                f"{cls.__name__} is built on another package than {package.name}. Make a new "
                "strategy for each Trainer. A subclass of Shardkeep's strategies works only with "
                "the Trainer of the package that was imported before `shardkeep.launch.lightning`."
            )
        self.__class__ = _class_for(cls, package, False)
        package.get(f"strategies.{self._base_name}").__init__(self, **self._options)
        self._checkpoint_io = self._plugin

    def _configure_launcher(self) -> None:
        """Become a Ray strategy under Ray Train. A Trainer's constructor calls this last."""
        is_rays = any(cls.__name__ == "RayDDPStrategy" for cls in type(self).__mro__)
        if self._in_ray and not is_rays and not self._generated_from:
            cls: Any = type(self)
            self.__class__ = _class_for(cls, DEFAULT, True)
        super()._configure_launcher()

    @property
    def _in_ray(self) -> bool:
        ray = sys.modules.get("ray.train.lightning")
        return ray is not None and isinstance(self.cluster_environment, ray.RayLightningEnvironment)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a generated class by its arguments. Lightning pickles a strategy to spawn."""
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new_instance, (self._generated_from or type(self),), state


def _check_parallelize_fn(package: Package, options: dict[str, Any]) -> None:
    if package.is_fabric != ("parallelize_fn" in options):
        raise UsageError(
            "With Fabric, pass the strategy a `parallelize_fn=`. With a Trainer, pass none, and "
            "shard the model in its `configure_model`."
        )


@functools.cache
def _class_for(cls: Any, package: Package, in_ray: bool) -> type[Any]:
    members: dict[str, Any] = {
        "__module__": cls.__module__,
        "_base_name": cls._base_name,
        "_generated_from": (cls, package, in_ray),
    }
    if in_ray:
        ray = importlib.import_module("ray.train.lightning").RayDDPStrategy
        if cls._base_name == "DDPStrategy":
            return type(cls.__name__, (cls, ray), members)
        # Ray has no such strategy, and `prepare_trainer` takes only its own. They differ from
        # Lightning's in that they ask Ray for the device.
        generated = type(cls.__name__, (cls,), members | {"root_device": ray.root_device})
        return ray.register(generated)
    mixin = cls._fabric_mixin if package.is_fabric else cls._trainer_mixin
    generated = type(cls.__name__, (mixin, package.get(f"strategies.{cls._base_name}")), members)
    return cls.register(generated)


def _new_instance(cls: Any) -> Any:
    return object.__new__(_class_for(*cls) if isinstance(cls, tuple) else cls)

"""Finds out what kind of class a pickle names, without importing or calling anything.

A pickle does not say: `Mode(1)` may be an enum member or any function call, and an object's state
may be its attributes or the result of `__getstate__`. So the answer comes from the class itself, if
the program has imported it, or from a list of the classes that real checkpoints commonly hold.
"""

from __future__ import annotations

import enum
import sys
import types
from typing import Any

import torch

from shardkeep.formats.unpickling.pickled import Pickled


class Kind(enum.Enum):
    ENUM = "An enum."
    NAMED_TUPLE = "A named tuple."
    DICT = "A subclass of dict."
    ATTRIBUTES = "A class whose instances are pickled as their attributes."
    OTHER = "A function, or a class that only its own code can rebuild."
    UNKNOWN = "Something that the program has not imported."


_WELL_KNOWN = {
    "accelerate.utils.dataclasses.DistributedType": Kind.ENUM,
    "peft.utils.peft_types.PeftType": Kind.ENUM,
    "peft.utils.peft_types.TaskType": Kind.ENUM,
    "torchvision.transforms.functional.InterpolationMode": Kind.ENUM,
    "transformers.debug_utils.DebugOption": Kind.ENUM,
    "transformers.trainer_utils.EvaluationStrategy": Kind.ENUM,
    "transformers.trainer_utils.FSDPOption": Kind.ENUM,
    "transformers.trainer_utils.HubStrategy": Kind.ENUM,
    "transformers.trainer_utils.IntervalStrategy": Kind.ENUM,
    "transformers.trainer_utils.SaveStrategy": Kind.ENUM,
    "transformers.trainer_utils.SchedulerType": Kind.ENUM,
    "transformers.training_args.OptimizerNames": Kind.ENUM,
    "jsonargparse._namespace.Namespace": Kind.ATTRIBUTES,
    "jsonargparse.namespace.Namespace": Kind.ATTRIBUTES,
    "lightning.fabric.utilities.data.AttributeDict": Kind.DICT,
    "lightning.pytorch.utilities.parsing.AttributeDict": Kind.DICT,
    "lightning_fabric.utilities.data.AttributeDict": Kind.DICT,
    "pytorch_lightning.utilities.parsing.AttributeDict": Kind.DICT,
}
_BUILT_IN_TYPES = (int, float, complex, str, bytes, bytearray, tuple, list, set, frozenset)
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


def kind_of(pickled: Pickled) -> Kind:
    """The kind of the class, or function, that makes this object."""
    if pickled.name in _WELL_KNOWN:
        return _WELL_KNOWN[pickled.name]
    # Many objects of the standard library, such as locks and files, are more than their state.
    package = pickled.module.partition(".")[0]
    is_stdlib = package in sys.stdlib_module_names and package != "__main__"
    found = find(pickled)
    if found is None:
        return Kind.OTHER if is_stdlib else Kind.UNKNOWN
    if not issubclass(type(found), type):
        return Kind.OTHER
    bases = found.__mro__
    if enum.Enum in bases:
        return Kind.ENUM
    if dict in bases:
        return Kind.DICT
    if any(name in vars(base) for base in bases[:-1] for name in _PICKLING_METHODS):
        return Kind.OTHER
    if tuple in bases and any("_fields" in vars(base) for base in bases):
        return Kind.NAMED_TUPLE
    if is_stdlib or any(base in _BUILT_IN_TYPES for base in bases):
        return Kind.OTHER
    return Kind.ATTRIBUTES


def find(pickled: Pickled) -> Any:
    """What the pickle's name refers to, if it has been imported already; or else None."""
    for entry in torch.serialization.get_safe_globals():
        if isinstance(entry, tuple) and entry[1] == pickled.name:
            return entry[0]  # The program has registered it under the name that it once had.
    found: Any = sys.modules.get(pickled.module)
    for name in pickled.qualname.split("."):
        if not issubclass(type(found), types.ModuleType | type):
            return None
        found = vars(found).get(name)  # `getattr` could make a lazy module import something.
    return found

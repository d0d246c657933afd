"""Optional things: a user's run skips without them, and CI fails."""

import importlib
import os
from unittest import mock

import pytest


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must have {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"the package {name}")


def hub():
    """A context in which the model hub may be reached."""
    return mock.patch.object(module("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)


def hub_file(model, name):
    """The local path of one file of a pretrained model."""
    try:
        with hub():
            return module("huggingface_hub").hf_hub_download(model, name)
    except Exception as error:
        missing(f"{model} ({error})")

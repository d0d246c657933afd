"""The names of the files in a Hugging Face model folder."""

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
INDEX = "model" + INDEX_SUFFIX
ADAPTER = "adapter_model" + SUFFIX
MODEL_FILES = ("model" + SUFFIX, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which `from_pretrained` looks for them."""

"""Other tools' formats: readers that run no code, and writers that stream.

Reading. `opening` detects the format and calls its reader, in `torch_file/`, `safetensors/` or
`dcp/`, or one in `folders/` that joins several of those. The reader returns `contents.Contents`,
from which `manifest_builder` makes a manifest. The result is a `foreign_source.ForeignSource`,
which is read just like a Shardkeep checkpoint.

Writing. `plain_tree` builds plain Python containers from the manifest of any source, with the
entries that `selection` chooses. `writing` passes them to the writer that the destination's name
asks for, and `slabs` streams the file.

To add a format, write a reader that returns `Contents`, and let `opening` detect it.
"""

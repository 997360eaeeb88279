"""What the pickled index of a `torch.distributed.checkpoint` is made of."""

import torch

_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def is_part_of_an_index(module: str, name: str) -> bool:
    """Whether the pickle of an index may refer to this global."""
    is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
    return is_dtype or name in _CLASSES.get(module, ())

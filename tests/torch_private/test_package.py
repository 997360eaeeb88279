"""Private torch names stay in `gradsync._torch`."""

import dataclasses
import re
from pathlib import Path

import torch
import torch.utils._pytree
import torch.utils.checkpoint

import gradsync as gs
from gradsync._tree.structure import flatten


def test_no_other_file_uses_a_private_torch_name():
    for path in Path(gs.__file__).parent.rglob("*.py"):
        assert path.parent.name == "_torch" or not re.search(
            r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text()
        ), path


def test_classes_registered_with_torch_are_trees_and_dicts_keep_their_order():
    @dataclasses.dataclass
    class Box:
        item: object

    torch.utils._pytree.register_pytree_node(
        Box, lambda box: ([box.item], None), lambda items, _: Box(*items)
    )
    assert flatten(Box({"z": 1, "a": 2}))[0] == [1, 2]

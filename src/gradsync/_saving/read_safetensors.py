"""Reading safetensors, as Hugging Face writes them."""

import functools
import hashlib
import json
from pathlib import Path

from torch import Tensor

from gradsync._errors import UsageError, listing
from gradsync._saving.stored import Source, Stored, StoredContainer, StoredTensor

_INDEX = ".safetensors.index.json"


def find_safetensors(path: Path) -> list[Path]:
    """The files that `path` stands for, if any. A folder may also hold an older or another set of them."""
    if path.is_file():
        if path.name.endswith(_INDEX):
            return sorted(
                {path.parent / name for name in json.loads(path.read_bytes())["weight_map"].values()}
            )
        return [path] if path.suffix == ".safetensors" else []
    if (path / "model.safetensors").is_file():  # `from_pretrained` prefers it too.
        return [path / "model.safetensors"]
    visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    indexes = [file for file in visible if file.name.endswith(_INDEX)]
    if len(indexes) > 1:
        raise UsageError(
            f"{path} has {listing(file.name for file in indexes)}. Pass the path of one of them."
        )
    return find_safetensors(indexes[0]) if indexes else [x for x in visible if x.suffix == ".safetensors"]


def open_safetensors(files: list[Path]) -> Source:
    try:
        from safetensors import SafetensorError, safe_open
    except ModuleNotFoundError as error:
        raise UsageError(f'To read {files[0]}, run `pip install "gradsync[safetensors]"`.') from error
    entries: dict[str, Stored] = {}
    homes, identity = dict[str, Path](), hashlib.sha256()
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118  (it is not a dict)
                    if homes.setdefault(name, file) != file:
                        raise UsageError(
                            f"Both {homes[name]} and {file} hold {name!r}. Pass one of the files."
                        )
                    mapped = opened.get_tensor(name)  # It maps the file, and reads none of it.
                    read = functools.partial(_read_rows, file, name)
                    entries[name] = StoredTensor(mapped.shape, mapped.dtype, read)
                    identity.update(f"{name}{mapped.shape}{mapped.dtype}".encode())
        except (SafetensorError, FileNotFoundError) as error:
            raise UsageError(f"{file} is damaged or missing: {error}. Download or copy it again.") from error
    return Source(StoredContainer(("dict",), entries), identity.hexdigest())


def _read_rows(file: Path, name: str, out: Tensor, start: int) -> None:
    """The file is opened for each tensor, since the pages of an open one would add up to the whole model."""
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        out.copy_(opened.get_slice(name)[start : start + len(out)] if out.ndim else opened.get_tensor(name))

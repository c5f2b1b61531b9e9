"""`load`: tells a model file's format, and hands it to that format's frontend."""

import os
from pathlib import Path

from fuseline import process, progress
from fuseline.frontends.loaded import LoadedModel
from fuseline.frontends.onnx.model import OnnxModel

_ZIP = b"PK\x03\x04"


def load(path: str | os.PathLike[str] | bytes, threads: int | None = None) -> LoadedModel:
    """A model for inference from an ONNX file or its bytes, an exported program (`.pt2`) or TorchScript.

    **A `.pt2` or TorchScript file can run any code when it is loaded, so load only those that you trust.** They need
    PyTorch. An ONNX file can run no code, and needs no PyTorch. A file named `.onnx` is never read as anything else.

    Call the model on arrays or tensors of any size that its operators allow, or use it in place of an
    `onnxruntime.InferenceSession`. `threads` defaults to PyTorch's number if that is imported, and else to the cores'.
    """
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"load: threads is {threads!r}; give a whole number from 1 up, or None")
    if isinstance(path, bytes):
        return OnnxModel(path, None, threads)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"load: expected a file's path, got {type(path).__name__}; for a module, use fuseline.compile")
    if not (path := Path(path)).is_file():
        raise FileNotFoundError(f"load: there is no file {str(path)!r}; name an ONNX, .pt2 or TorchScript file")
    with progress.waiting(f"reading {path.name}"), path.open("rb", buffering=0) as file:
        if file.read(len(_ZIP)) == _ZIP:
            return _load_archive(path, threads)
        if os.fstat(file.fileno()).st_size >= 1 << 31:
            raise ValueError(f"{path} is not an ONNX model, which is under 2 GB without its external data")
        file.seek(0)
        return OnnxModel(file.readall(), path, threads)


def _load_archive(path: Path, threads: int | None) -> LoadedModel:
    import zipfile

    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path} is a zip archive, and not ONNX; if it is PyTorch's and you trust it, rename it .pt")
    try:
        with zipfile.ZipFile(path) as archive:
            # What is left of a truncated archive may end with a whole one that was within it.
            if all(entry.header_offset for entry in archive.infolist()):
                raise zipfile.BadZipFile
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise ValueError(f"{path} is a truncated or damaged archive; copy it again") from None
    is_script = "constants.pkl" in names
    if not is_script and names.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        advice = "build the network, load the weights with fuseline.record.load, and use fuseline.compile"
        raise ValueError(f"{path} is an archive with no model's graph in it. If it is a checkpoint, {advice}")
    process.require_pytorch(f"{path.name}, which is {'TorchScript' if is_script else 'an exported program'},")
    from fuseline.frontends.pytorch.files import ExportedModel, ScriptedModel

    return (ScriptedModel if is_script else ExportedModel)(path, threads)

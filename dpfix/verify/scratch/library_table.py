"""The functions that hand a path to native code. A name that a version lacks is skipped."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dpfix.verify.scratch.native_paths import Access

READ, REPLACE, UPDATE = Access.READ, Access.REPLACE, Access.UPDATE


@dataclass(frozen=True)
class Native:
    name: str
    parameters: str
    """The leading parameters, in order. A star marks the path, and a question mark the mode."""
    access: Access
    by_mode: Mapping[object, Access] = field(default_factory=dict)
    """The modes for which `access` does not hold."""
    read_only_mode: object = None
    """The mode in which to open a file that is too large to copy."""


def _modes(replace: str, update: str) -> dict[object, Access]:
    return {**dict.fromkeys(replace.split(), REPLACE), **dict.fromkeys(update.split(), UPDATE)}


_SHARED: dict[object, Access] = {True: UPDATE}
_ARROW_MODES = _modes("w wb", "a ab r+ r+b rb+")

LIBRARIES: dict[str, list[Native]] = {
    "torch": [
        Native("_C.PyTorchFileWriter.__init__", "self *name", REPLACE),
        Native("_C.PyTorchFileReader.__init__", "self *name", READ),
        Native("_C.ScriptModule.save", "self *filename", REPLACE),
        Native("_C.ScriptModule._save_for_mobile", "self *filename", REPLACE),
        Native("_C.ScriptFunction.save", "self *filename", REPLACE),
        Native("_C.import_ir_module", "unit *filename", READ),
        Native("_C._load_for_lite_interpreter", "*filename", READ),
        Native("_C._autograd._ProfilerResult.save", "self *path", REPLACE),
        Native("_C._distributed_c10d.FileStore.__init__", "self *file_name", UPDATE),
        Native("UntypedStorage.from_file", "*filename ?shared", READ, _SHARED, False),
        Native("from_file", "*filename ?shared", READ, _SHARED, False),
    ],
    "torchvision.io.image": [
        Native("read_file", "*path", READ),
        Native("write_file", "*filename", REPLACE),
    ],
    "safetensors._safetensors_rust": [
        Native("serialize_file", "tensor_dict *filename", REPLACE),
        Native("safe_open", "*filename", READ),
    ],
    "h5py": [
        Native("File.__init__", "self *name ?mode", READ, _modes("w", "a r+ w- x"), "r"),
        Native("h5f.is_hdf5", "*name", READ),
    ],
    "cv2": [
        Native("imread", "*filename", READ),
        Native("imwrite", "*filename", REPLACE),
        Native("VideoCapture", "*filename", READ),
        Native("VideoWriter", "*filename", REPLACE),
    ],
    "pyarrow": [
        Native("memory_map", "*path ?mode", READ, _ARROW_MODES, "r"),
        Native("OSFile", "*path ?mode", READ, _ARROW_MODES),
    ],
    "pyarrow.parquet.core": [
        Native("ParquetWriter.__init__", "self *where", REPLACE),
        Native("ParquetFile.__init__", "self *source", READ),
        Native("read_table", "*source", READ),
    ],
    "pyarrow.feather": [
        Native("write_feather", "df *dest", REPLACE),
        Native("read_table", "*source", READ),
    ],
    "_gdbm": [Native("open", "*filename ?flags", READ, _modes("n nf", "c cf w wf"), "r")],
    "socket": [
        Native("socket.bind", "self *address", UPDATE),
        Native("socket.connect", "self *address", READ),
    ],
    "ctypes": [Native("CDLL.__init__", "self *name", READ)],
}

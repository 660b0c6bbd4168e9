"""The files that a program writes, and those of them that it reads again."""

import ast
from collections.abc import Iterator
from typing import Literal

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries.registry import within
from dpfix.analysis.project import syntax
from dpfix.analysis.training.flow import Flow

FileUse = Literal["save", "open", "load", "read", "write", "log file", "tracker", "download"]

_WRITERS = {
    *within("numpy", "save savez savez_compressed savetxt"),
    *within("os", "makedirs mkdir remove rename replace rmdir symlink unlink"),
    *within("shutil", "copy copy2 copyfile copytree move rmtree"),
    *("joblib.dump", "torch.onnx.export", "torch.jit.save"),
}
_WRITING_NAMES = {
    *("save_image", "savefig", "imsave", "imwrite", "mimsave", "savemat", "SummaryWriter"),
    *("FileWriter", "create_file_writer", "to_csv", "to_json", "to_pickle", "to_excel"),
    *("save", "save_pretrained", "save_file", "mkdir", "write_text", "write_bytes", "unlink"),
}
_READERS = {
    *within("numpy", "load loadtxt genfromtxt"),
    *within("pandas", "read_csv read_json read_pickle read_excel"),
    *("joblib.load", "scipy.io.loadmat", "safetensors.torch.load_file"),
}
_LISTERS = ("glob.glob", "os.listdir")


def file_uses(flow: Flow) -> Iterator[tuple[Site, ast.Call, FileUse]]:
    code = flow.code
    calls = [(site, call) for site, call in code.calls() if not code.is_for_data(site)]
    writes = [(site, call, use) for site, call in calls if (use := _write(flow, site, call))]
    yield from writes
    paths = (_path_of(call, use) for _, call, use in writes)
    loads = [site for site, call in calls if site.file.dotted(call.func) == "torch.load"]
    loaded = {s.node for site in loads if _gives_weights(flow, site) for s in flow.feeding(site)}
    written = {ast.unparse(path) for path in paths if path}
    for site, call in calls:
        is_own = bool(call.args) and ast.unparse(call.args[0]) in written
        if site.file.dotted(call.func) == "torch.load":
            if is_own or _gives_weights(flow, site):
                yield site, call, "load"
        elif _is_open(site, call) and is_own and not opens_to_write(call, 1):
            yield site, call, "open"
        elif (is_own and site.file.dotted(call.func) in _READERS) or (
            call in loaded and site.file.dotted(call.func) in _LISTERS
        ):
            yield site, call, "read"
        elif syntax.literal(syntax.keyword(call, "download"), False) is not False:
            if site.file.dotted(call.func) and not code.callees(site, call):
                yield site, call, "download"


def _write(flow: Flow, site: Site, call: ast.Call) -> FileUse | None:
    dotted, name = site.file.dotted(call.func), syntax.last_name(call.func)
    if dotted == "torch.save":
        return "save"
    if dotted.startswith("wandb."):
        return "tracker" if name == "init" else None
    if _is_open(site, call):
        return "open" if opens_to_write(call, 1) else None
    if name.endswith("FileHandler"):
        return "log file"
    if flow.code.callees(site, call) or flow.code.classes_named(site, call.func):
        return None
    if syntax.literal(syntax.keyword(call, "exist_ok")) is True:
        return None
    opens = name in ("open", "File") and opens_to_write(call, 1 if dotted else 0)
    logs = dotted == "logging.basicConfig" and syntax.keyword(call, "filename")
    is_named = name in _WRITING_NAMES and (dotted or isinstance(call.func, ast.Attribute))
    return "write" if opens or logs or is_named or dotted in _WRITERS else None


def _is_open(site: Site, call: ast.Call) -> bool:
    return getattr(call.func, "id", "") == "open" and "open" not in site.file.bindings


def opens_to_write(call: ast.Call, position: int) -> bool:
    mode = syntax.argument(call, position, "mode")
    texts = (n.value for n in (ast.walk(mode) if mode else ()) if isinstance(n, ast.Constant))
    return any(
        isinstance(text, str) and text[:1] in ("w", "a", "x") and len(text) < 4 for text in texts
    )


def _path_of(call: ast.Call, use: FileUse) -> ast.expr | None:
    is_second = use == "save" or syntax.last_name(call.func) in ("dump", "save_file")
    return syntax.argument(call, 1, "f") if is_second else syntax.argument(call, 0, "file")


def _gives_weights(flow: Flow, load: Site) -> bool:
    """A checkpoint, unlike a file of data, may hold tensors of GPU 0."""
    statement = next(p for p in flow.code.parents(load.node) if isinstance(p, ast.stmt))
    names = [syntax.last_name(target) for target in syntax.stores(statement)]
    if any(map(hints.looks_like_checkpoint, names)):
        return True
    restored = (s.at(a) for s, call in flow.code.calls("load_state_dict") for a in call.args[:1])
    return any(load.node is step.node for site in restored for step in flow.feeding(site))

"""Scripts whose writes are redirected: they work, and the real files stay as they were."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from dpfix.verify.scratch.temporary import remove_temporary_files
from tests.verify.test_scratch_differential import snapshot

REDIRECT = """
import json, os, shutil, subprocess, sys, tempfile
from pathlib import Path
from dpfix.verify.scratch import copies, redirect
{before}
redirect.redirect_writes(sys.argv[1], [os.path.dirname(sys.argv[1])])
sys.path.insert(0, os.getcwd())
"""
NO_BUDGET = "copies.ALWAYS_CHEAP = copies.BUDGET = 0"


class Project:
    def __init__(self, base):
        self.root, self.temporary, self.work = base / "project", base / "tmp", base / "work"
        for folder in (self.root / "logs", self.temporary, self.work):
            folder.mkdir(parents=True)
        (self.root / "best.pt").write_text("trained")
        (self.root / "logs/log.txt").write_text("old\n")
        self.runs = 0

    def start(self, code, before=""):
        self.runs += 1
        self.scratch = self.work / str(self.runs)
        self.scratch.mkdir()
        source = REDIRECT.format(before=before) + textwrap.dedent(code)
        source += "\nprint(json.dumps(redirect.escapes()))"
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        return subprocess.Popen(
            [sys.executable, "-c", source, self.scratch],
            cwd=self.root,
            env={**os.environ, "TMPDIR": str(self.temporary), "PYTHONPATH": ":".join(paths)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, code, before="", changes_files=False):
        """Returns the escapes. The script's own assertions must hold."""
        files = snapshot(self.root)
        child = self.start(code, before)
        output, errors = child.communicate(timeout=120)
        assert child.returncode == 0, errors
        assert (snapshot(self.root) != files) == changes_files
        return json.loads(output.splitlines()[-1])

    def bytes_stored(self):
        return sum(path.lstat().st_blocks * 512 for path in self.scratch.rglob("*"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path.resolve())


def test_every_run_starts_from_the_same_files(project):
    code = """
        import glob, gzip, logging, pickle, tarfile
        os.makedirs("runs/exp1")
        logging.basicConfig(filename="logs/log.txt", format="%(message)s")
        logging.error("new")
        assert Path("logs/log.txt").read_text() == "old\\nnew\\n"
        with gzip.open("runs/exp1/a.gz", "wb") as file:
            pickle.dump([1], file)
        with tarfile.open("all.tar", "w") as archive:
            archive.add("runs")
        shutil.rmtree("runs")
        shutil.unpack_archive("all.tar")
        assert glob.glob("**/*.gz", recursive=True) == ["runs/exp1/a.gz"]
        assert list(Path().rglob("*.gz")) == [Path("runs/exp1/a.gz")]
        with tempfile.NamedTemporaryFile(dir="logs"), tempfile.TemporaryFile(dir="runs"):
            assert len(os.listdir("logs")) == 2
        assert os.listdir("logs") == ["log.txt"]
        os.remove("best.pt")
        """
    assert project.run(code) == project.run(code) == []


def test_a_kill_leaves_the_files_as_they_were(project):
    files = snapshot(project.root)
    child = project.start("""
        Path(tempfile.gettempdir(), "own").mkdir()
        while True:
            Path("new.pt").write_text("untrained")
            os.replace("new.pt", "best.pt")
            shutil.rmtree("logs")
            os.mkdir("logs")
            print(flush=True)
        """)
    assert [child.stdout.readline() for _ in range(20)] == ["\n"] * 20
    child.kill()
    child.communicate()
    assert child.returncode == -signal.SIGKILL
    assert snapshot(project.root) == files
    assert (project.temporary / "own").is_dir()
    remove_temporary_files(str(project.scratch))
    assert os.listdir(project.temporary) == []
    assert not (project.scratch / "files").exists() and snapshot(project.root) == files


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_the_view(project, method):
    escapes = project.run(f"""
        import multiprocessing
        Path("jobs.py").write_text(
            "import os\\n"
            "def work(n):\\n"
            "    os.makedirs('logs/deep/er', exist_ok=True)\\n"
            "    with open('logs/log.txt', 'a') as log: log.write(open('best.pt').read())\\n"
            "    open(f'logs/deep/er/{{n}}', 'x').close()\\n"
        )
        import jobs
        Path("best.pt").write_text("x")
        with multiprocessing.get_context("{method}").Pool(3) as pool:
            pool.map(jobs.work, range(60), 1)
        assert len(os.listdir("logs/deep/er")) == 60
        assert Path("logs/log.txt").read_text() == "old\\n" + "x" * 60
        """)
    assert escapes == []


def test_a_module_that_was_just_written_can_be_imported(project):
    (project.root / "first.py").write_text("x = 1")
    os.utime(project.root, (1, 1))
    project.run("""
        import first
        Path("second.py").write_text("x = 2")
        import second
        assert (first.x, second.x) == (1, 2)
        """)


def test_the_working_folder_can_be_new_and_can_be_renamed(project):
    project.run("""
        root = Path.cwd()
        os.makedirs("new/inner")
        os.chdir("new/inner")
        assert Path.cwd() == root / "new/inner" and open("../../best.pt").read() == "trained"
        os.chdir("../../logs")
        os.rename("../logs", "../old")
        assert Path.cwd() == root / "old" and os.listdir() == ["log.txt"]
        """)


def test_the_replacements_pass_for_the_originals(project):
    project.run("""
        import inspect, io, pickle
        class Holder:
            opener = open
        with Holder().opener("best.pt", "rb") as file:
            assert isinstance(file.raw, io.FileIO) and file.name == "best.pt"
        assert pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat]
        assert "dir_fd" in inspect.signature(os.mkdir).parameters
        assert os.stat in os.supports_dir_fd and isinstance(next(os.scandir()), os.DirEntry)
        """)


def test_a_reference_taken_earlier_is_redirected_or_refused(project):
    project.run(
        """
        remove("best.pt")
        assert not os.path.exists("best.pt")
        table["open"]("logs/log.txt", "w").close()
        Holder.make("a"), Holder.static("b"), default("c")
        assert sorted(os.listdir()) == ["a", "b", "c", "logs"]
        for function, args in zip(hidden, [("best.pt", "w"), ("best.pt",), ("logs", "x")]):
            try:
                function(*args)
            except PermissionError:
                continue
            sys.exit(f"{function} was allowed")
        """,
        before="from os import remove\n"
        "table = {'open': open}\n"
        "class Holder: make, static = os.mkdir, staticmethod(os.mkdir)\n"
        "def default(path, make=os.mkdir): make(path)\n"
        "hidden = [open, os.remove, os.rename]",
    )


def test_devices_and_pipes_are_real(project):
    os.mkfifo(project.root / "pipe")
    child = project.start("""
        open(os.devnull, "w").write("nothing")
        with open("/dev/stdout", "w") as out, open("pipe", "w") as pipe:
            out.write("out\\n"), pipe.write("piped")
        """)
    assert (project.root / "pipe").read_text() == "piped"
    assert child.communicate()[0] == "out\n[]\n"


def test_numpy_text_files_when_numpy_was_imported_first(project):
    pytest.importorskip("numpy")
    code = "numpy.savetxt('best.pt', [1, 2]); assert numpy.loadtxt('best.pt').sum() == 3"
    project.run(code, before="import numpy; numpy.loadtxt(['1']); numpy.savetxt(os.devnull, [1])")


def test_a_socket_in_the_temporary_folder_is_removed(project):
    project.run("""
        import socket
        os.chdir(tempfile.gettempdir())
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind("s"), server.listen(), client.connect("s")
        """)
    assert (project.temporary / "s").is_socket()
    remove_temporary_files(str(project.scratch))
    assert os.listdir(project.temporary) == []


def test_status_changes_through_a_reading_descriptor_stay_in_the_view(project):
    project.run("""
        with open("best.pt") as file:
            os.fchmod(file.fileno(), 0o600)
            os.utime(file.fileno(), (1, 2))
            os.chown(file.fileno(), os.getuid(), -1)
        assert (os.stat("best.pt").st_mode & 0o777, os.stat("best.pt").st_mtime) == (0o600, 2)
        assert open("best.pt").read() == "trained"
        """)


def test_permissions_hold_for_an_ordinary_user(project):
    # Root drops its power to ignore permissions: capset with empty sets.
    ordinary = "import ctypes; ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522), bytes(24))"
    project.run(
        """
        os.chmod("logs", 0o555)
        open("logs/log.txt", "a").close()
        os.chmod("best.pt", 0o444)
        for path in ("best.pt", "logs/new"):
            try:
                open(path, "w")
                sys.exit(f"{path} was opened")
            except PermissionError as error:
                assert error.filename == path
        """,
        before=ordinary if os.geteuid() == 0 else "",
    )


def test_only_the_scripts_own_temporary_files_are_real_and_removed(project):
    (project.temporary / "theirs").write_text("theirs")
    (project.temporary / "folder").mkdir()
    project.run("""
        top = Path(tempfile.gettempdir())
        (top / "theirs").unlink()
        (top / "theirs").write_text("mine")
        (top / "folder/new").touch()
        (top / "own").mkdir()
        (top / "own/link").symlink_to(Path("logs").resolve())
        (top / "own/link/log.txt").write_text("through the link")
        os.link("best.pt", top / "own/linked")
        (top / "own/linked").write_text("through the hard link")
        os.rename("logs", top / "own/logs")
        (top / "gone").touch()
        (top / "gone").rename(top / "renamed")
        (top / "swapped").touch()
        """)
    assert (project.temporary / "own/logs/log.txt").read_text() == "through the link"
    assert os.listdir(project.temporary / "own/logs") == ["log.txt"]
    for name in ("gone", "other"):
        (project.temporary / name).write_text("made by another program")
    (project.temporary / "other").replace(project.temporary / "swapped")
    remove_temporary_files(str(project.scratch))
    left = {str(path.relative_to(project.temporary)) for path in project.temporary.rglob("*")}
    assert left == {"theirs", "folder", "gone", "swapped"}
    assert (project.temporary / "theirs").read_text() == "theirs"
    assert (project.root / "logs/log.txt").read_text() == "old\n"


def test_large_data_is_not_copied_unless_it_is_changed(project):
    pytest.importorskip("numpy")
    (project.root / "logs/data").write_bytes(b"\1" * 2**22)
    project.run(
        """
        import numpy
        os.rename("logs", "moved")
        os.rename("moved/data", "data")
        os.chmod("data", 0o600)
        assert open("data", "r+b").read(2) == b"\\1\\1"
        array = numpy.memmap("data")
        assert array.sum() == 2**22
        array.flush()
        with open("data", "ab") as file:
            file.write(b"more")
        assert os.path.getsize("data") == 2**22 + 4
        """,
        before=NO_BUDGET,
    )
    assert project.bytes_stored() < 2**20 or reflinks_work(project)
    project.run(
        """
        import numpy
        array = numpy.memmap("logs/data", offset=5000)
        array[1] = 7
        array.flush()
        assert open("logs/data", "rb").read()[5000:5003] == b"\\1\\7\\1"
        """,
        before=NO_BUDGET,
    )


def reflinks_work(project):
    return not os.listdir(project.scratch / "hollow") and not any(
        (project.scratch / "counters").read_bytes()[8:]
    )


def test_plain_file_commands_work_in_the_view(project):
    escapes = project.run("""
        assert os.system("mkdir -p out/a && cp best.pt 'out/a/the best.pt'") == 0
        subprocess.run(["cp", "-r", "logs", "out"], check=True)
        subprocess.run("rm -rf logs *.pt 2>/dev/null; mv out/a out/b", shell=True, check=True)
        subprocess.run(["ln", "-s", "b", "last"], cwd="out", check=True)
        assert os.listdir() == ["out"] and sorted(os.listdir("out")) == ["b", "last", "logs"]
        assert Path("out/last/the best.pt").read_text() == "trained"
        failed = subprocess.run(["rm", "logs"], capture_output=True, text=True)
        assert failed.returncode == 1 and "No such file" in failed.stderr
        assert os.system("mkdir out && touch never") != 0 and not os.path.exists("never")
        """)
    assert escapes == []


def test_other_programs_find_what_the_script_wrote(project):
    escapes = project.run("""
        import ctypes.util, platform
        platform.processor(), ctypes.util.find_library("c")
        os.mkdir("out")
        Path("out/a.txt").write_text("2\\n1\\n")
        assert subprocess.check_output(["ls"], cwd="out") == b"a.txt\\n"
        assert subprocess.check_output(["echo", "lr=0.1"], cwd="out") == b"lr=0.1\\n"
        assert os.popen("cat out/*.txt | wc -l").read().strip() == "2"
        os.system("echo new >> logs/log.txt")
        assert Path("logs/log.txt").read_text() == "old\\nnew\\n"
        subprocess.run(["sort", "out/a.txt", "-o", "out/b.txt"], check=True)
        assert Path("out/b.txt").read_text() == "1\\n2\\n"
        """)
    assert escapes == [
        "The script ran `sort out/a.txt -o out/b.txt`, which may have changed real files."
    ]


def test_a_workers_escape_is_reported(project):
    escapes = project.run(
        """
        if os.fork() == 0:
            os._exit(os.system("cd logs && mv $(ls) a"))
        os.wait()
        """,
        changes_files=True,
    )
    assert escapes == ["The script ran `cd logs && mv $(ls) a`, which may have changed real files."]


@pytest.mark.parametrize(
    "line",
    [
        "rm -rf logs/* && echo cleaned",
        "cd logs && rm -I -- $(ls)",
        "[ -d logs ] && rm --recursive $PWD/logs",
        "find logs -name '*.txt' | xargs rm",
    ],
)
def test_no_shell_line_removes_a_real_file_with_rm(project, line):
    project.run(f"assert not os.system({line!r}) and not os.path.exists('logs/log.txt')")


def test_torch_saves_and_loads(project):
    pytest.importorskip("torch")
    escapes = project.run(
        """
        os.mkdir("out")
        for path in ("best.pt", Path("out/new.pt"), "out/é.pt"):
            torch.save({"w": torch.ones(3)}, path)
            assert torch.load(path)["w"].sum() == torch.load(str(path), mmap=True)["w"].sum() == 3
        torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 1), torch.ones(2)), "logs/log.txt")
        assert torch.jit.load("logs/log.txt")(torch.ones(2)).shape == (1,)
        try:
            torch.save(1, "absent/a.pt")
            sys.exit("saved in a folder that does not exist")
        except RuntimeError as error:
            assert "Parent directory absent does not exist" in str(error), error

        class Data(torch.utils.data.Dataset):
            def __getitem__(self, index):
                torch.save(index, f"out/{index}")
                return torch.load("best.pt")["w"]

        loader = torch.utils.data.DataLoader(Data(), sampler=range(4), num_workers=2)
        assert sum(batch.sum() for batch in loader) == 12 and torch.load("out/3") == 3
        """,
        before="import torch",
    )
    assert escapes == []


def test_sqlite(project):
    with closing(sqlite3.connect(project.root / "runs.db")) as database:
        database.executescript(
            "pragma journal_mode=wal; create table t(x); insert into t values(1)"
        )
    connect = "import sqlite3\ndatabase = sqlite3.connect('runs.db')\n"
    project.run(f"""{connect}
with database:
    database.execute("insert into t values(2)")
again = sqlite3.connect("file:runs.db?mode=ro", uri=True)
assert again.execute("select sum(x) from t").fetchone() == (3,)
""")
    code = f"{connect}assert database.execute('select x from t').fetchall() == [(1,)]"
    escapes = project.run(code, before=NO_BUDGET)
    expected = ["runs.db is too large to copy, so it was opened read-only."]
    assert escapes == expected or reflinks_work(project)


# For each library: how to write `n` to `path`, and how to read it.
LIBRARIES = {
    "numpy": ("a.npy", "numpy.save(path, n)", "numpy.load(path, mmap_mode='r+')"),
    "pandas": ("a.csv", "frame(n).to_csv(path)", "pandas.read_csv(path).n[0]"),
    "pyarrow.parquet": (
        "a.parquet",
        "pyarrow.parquet.write_table(pyarrow.table({'n': [n]}), path)",
        "pyarrow.parquet.read_table(path)['n'][0].as_py()",
    ),
    "pyarrow.feather": (
        "a.feather",
        "pyarrow.feather.write_feather(pyarrow.table({'n': [n]}), path)",
        "pyarrow.ipc.open_file(pyarrow.memory_map(path)).read_all()['n'][0].as_py()",
    ),
    "safetensors.numpy": (
        "a.safetensors",
        "safetensors.numpy.save_file({'n': numpy.array([n])}, path)",
        "safetensors.numpy.load_file(path)['n'][0]",
    ),
    "h5py": (
        "a.h5",
        "with h5py.File(path, 'a') as file: file.attrs['n'] = n",
        "h5py.File(path).attrs['n']",
    ),
    "cv2": (
        "a.png",
        "assert cv2.imwrite(path, numpy.full((2, 2), n, 'uint8'))",
        "cv2.imread(path)[0, 0, 0]",
    ),
    "lmdb": (
        "a.lmdb",
        "with lmdb.open(path) as db, db.begin(write=True) as t: t.put(b'n', bytes([n]))",
        "lmdb.open(path, readonly=True).begin().get(b'n')[0]",
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_libraries_read_back_what_they_write(project, library):
    if not find_spec(library.partition(".")[0]):
        pytest.skip(f"{library} is not installed")
    name, write, read = LIBRARIES[library]
    functions = (
        f"import numpy, {library}\n"
        "def frame(n): return pandas.DataFrame({'n': [n]})\n"
        f"def write(path, n):\n    {write}\n"
        f"def read(path): return {read}\n"
        f"name = {name!r}\n"
    )
    setup = f"{functions}write(name, 1); write('logs/' + name, 1)"
    subprocess.run([sys.executable, "-c", setup], cwd=project.root, check=True)
    code = """
        assert read(name) == 1
        os.rename("logs", "moved")
        assert read("moved/" + name) == 1
        os.mkdir("new")
        for path in (name, "new/" + name, "moved/" + name):
            write(path, 2)
            assert read(path) == 2
        """
    assert project.run(functions + textwrap.dedent(code)) == []
    if library in ("h5py", "lmdb"):
        opens = (
            "h5py.File(name, 'r+').attrs['n']" if library == "h5py" else "lmdb.open(name).stat()"
        )
        escapes = project.run(f"{functions}assert {opens}", before=NO_BUDGET)
        assert "too large to copy" in str(escapes) or reflinks_work(project)

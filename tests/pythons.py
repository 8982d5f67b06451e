"""The builds of CPython that the tests trace. `cargo xtask test` installs conda-forge's."""

import shutil
import sys
from types import SimpleNamespace

from harness import CACHE, TESTS, output_of

# conda-forge's programs are static, with symbols. Debian's is static and stripped.
VERSIONS = sorted(path.stem for path in (TESTS.parent / "systrace-daemon/catalog/python").iterdir())
QUICK = ["own", "debian"]
SUPPORTED = QUICK + VERSIONS + ["3.8 stripped", "3.13 stripped", "3.9 embedded", "3.12 embedded"]

EMBEDDER = """
int Py_BytesMain(int, char **);
int main(int count, char **words) { return Py_BytesMain(count, words); }
"""


def home(version):
    return CACHE / "pythons" / version


def prepare(name, folder):
    version, _, variant = name.partition(" ")
    program = {"own": sys.executable, "debian": "/usr/bin/python3"}.get(name)
    program = program or home(version) / "bin/python"
    if variant:
        # Python looks for its library beside its program, whose name here tells nothing.
        (folder / "lib").symlink_to(home(version) / "lib")
        (folder / "bin").mkdir()
        original, program = program, folder / "bin/trainer"
    if variant == "stripped":
        output_of("strip", shutil.copy(original, program))
    elif variant == "embedded":
        linking = [f"-L{folder}/lib", f"-lpython{version}", f"-Wl,-rpath,{folder}/lib"]
        output_of("gcc", "-xc", "-", "-o", program, *linking, input=EMBEDDER)
    minor = int(output_of(program, "-c", "import sys; print(sys.version_info[1])"))
    return SimpleNamespace(
        program=program,
        minor=minor,
        is_free_threaded=version.endswith("t"),
        is_stripped=name == "debian" or variant == "stripped",
    )

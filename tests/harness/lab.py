"""Running a command inside the private hosts of netlab."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(os.environ["DPUCOLL_CACHE"])
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
ROOT = Path(__file__).parents[2]
DPUCOLL = ROOT / "target/release/dpucoll"


@dataclass(frozen=True, kw_only=True)
class Layout:
    ranks: int = 2
    nodes: int = 1
    mbit: int | None = None
    delay_us: int = 0
    """One way, on links whose rate is not limited."""

    @property
    def links(self) -> str:
        return f"{self.delay_us}us" if self.delay_us else f"{self.mbit}mbit" if self.mbit else "none"


def quoted(path: Path) -> str:
    return shlex.quote(str(path))


def attempt(layout: Layout, line: str) -> subprocess.CompletedProcess[str]:
    """Runs a shell line on the first host. Nothing that it starts outlives it."""
    lab = [str(ROOT / "tests/lab/netlab"), str(layout.nodes), layout.links]
    # A run that was started in the background ignores Ctrl-C, and its children would too.
    on_first = ["env", "--default-signal=INT", "sh", "-c", '$NETLAB_SSH 198.18.0.1 "$0"', line]
    return subprocess.run(
        [*lab, *on_first],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=int(os.environ.get("DPUCOLL_TEST_PATIENCE", "300")),
        check=False,
    )


def in_lab(layout: Layout, line: str) -> str:
    """Like `attempt`, for a line that must succeed. Returns what it printed."""
    done = attempt(layout, line)
    if done.returncode:
        raise RuntimeError(f"{line} failed:\n{done.stdout[-20000:]}")
    return done.stdout

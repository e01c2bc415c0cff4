"""Output for programs whose ranks share one pipe."""

import os


def say(line):
    """One write. torchrun's Python is unbuffered, so `print` writes in parts, and the ranks' parts mix."""
    os.write(1, f"{line}\n".encode())

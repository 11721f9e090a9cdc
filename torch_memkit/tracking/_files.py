"""Writing a file so that it is never seen half done."""

import os
import secrets
from pathlib import Path

from torch_memkit import dry_run


def write(path: str | os.PathLike[str], text: str) -> None:
    """For real, even in a dry run."""
    # Through links, so that one is written to and not replaced.
    target = Path(os.path.realpath(path))
    has_folder = target.parent.is_dir()
    with dry_run.for_real():
        if has_folder:  # A dry run may only have believed to make it.
            target.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, target, text)


def _replace(path: str | os.PathLike[str], target: Path, text: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):  # Such as /dev/stdout.
        Path(path).write_text(text, encoding="utf-8")
        return
    partial = target.with_name(f".memkit-{secrets.token_hex(8)}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.exists(partial):
            partial.unlink()

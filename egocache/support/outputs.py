"""The one rule for every file that a command writes for its user.

A file is replaced only if egocache wrote it, for the same purpose, and nobody has edited it since. To know that,
egocache keeps a receipt for each output in the user's state folder. A receipt holds nothing but digests.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path

from egocache.support.digests import digest_file, digest_json
from egocache.support.errors import EgocacheError, InputError
from egocache.support.files import remove_abandoned, replacing


class Output:
    """A file that a command is going to write. Make it before any work, as that refuses a bad destination.

    Args:
        purpose: what the file holds, such as "scores" or "predictions for /videos/walk.mp4".
        option: how the user names another destination, such as "--out".
    """

    def __init__(self, path: str | os.PathLike[str], purpose: str, option: str = "--out") -> None:
        if re.match(r"[a-z][a-z0-9]+:/", str(path)):  # a Path drops one of the two slashes
            raise InputError(f"{option} {path} is an address. Name a local file.")
        self.path, self._purpose, self._option = Path(path).expanduser(), purpose, option
        self._target = Path(os.path.realpath(self.path))  # a link stays a link
        self._check()

    def write(self, content: bytes) -> None:
        with self.writing() as partial:
            partial.write_bytes(content)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a path to write to. The output appears whole when the block ends, or not at all."""
        try:
            self._target.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned(self._target.parent)
            with replacing(self._target) as partial:
                yield partial
                earlier_receipt = self._check()  # the file may have been edited while the work went on
                receipt = self._receipt_for(partial)
                with suppress(OSError):  # without a receipt the file counts as the user's, which is the safe side
                    receipt.parent.mkdir(parents=True, exist_ok=True)
                    receipt.touch()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cause = os.strerror(error.errno)
            raise EgocacheError(f"Cannot write {self.path}: {cause}. Make room, or change {self._option}.") from None
        if earlier_receipt and earlier_receipt != receipt:
            with suppress(OSError):
                earlier_receipt.unlink()

    def _check(self) -> Path | None:
        """Refuses a destination that cannot or must not be written. Returns the receipt of what is there."""
        if self._target.exists() and not self._target.is_file():
            raise InputError(f"{self.path} is a folder or a device. Name a file for {self._option}.")
        folder = next(parent for parent in self._target.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write {self.path}: {folder} is not a writable folder. Change {self._option}.")
        if not self._target.exists():
            return None
        if not (receipt := self._receipt_for(self._target)).exists():
            raise InputError(
                f"{self.path} exists, and is not egocache's own unedited file of {self._purpose}, so it is not "
                f"replaced. Choose another name for {self._option}, or delete that file."
            )
        return receipt

    def _receipt_for(self, file: Path) -> Path:
        name = digest_json([str(self._target), self._purpose, digest_file(file)])
        return user_state_path("egocache") / "outputs" / name

"""Locks between processes and machines, which their holder's death releases."""

import errno
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from egocache.support.errors import EgocacheError

# Lustre without `-o flock`, NFS without its lock service, and some FUSE and SMB mounts. 524 is Linux's ENOTSUPP.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524}


class _ExplainingLock(FileLock):
    def acquire(self, *args: Any, **options: Any) -> Any:
        try:
            return super().acquire(*args, **options)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            raise EgocacheError(
                f"The file system of {Path(self.lock_file).parent} does not support file locks (flock), which keep "
                "writers from damaging each other's work. Write to another disk and copy the folder afterwards, or "
                "have this one mounted with locks (`-o flock` on Lustre). Reading needs none."
            ) from error


# Use it as `filelock.FileLock`. It never falls back on a marker file, which a killed process would leave behind.
file_lock = partial(_ExplainingLock, fallback_to_soft=False)

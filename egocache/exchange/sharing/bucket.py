"""A cache in object storage, as one end of a copy. It has the same layout as a folder.

Objects cannot be renamed, so a sealed group counts as there once its `zarr.json` is, and that is uploaded last.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from egocache.cache_schema.sealed import METADATA
from egocache.cache_schema.store import Store
from egocache.exchange.sharing.folder import RECIPE, SEALED_GROUP, Folder, files_of
from egocache.support.errors import DamagedError, EgocacheError, InputError


@contextmanager
def open_bucket(url: str, for_writing: bool) -> Iterator["Bucket"]:
    """Errors of the storage within the block are reported by their kind alone, as their text can quote credentials."""
    try:
        with tempfile.TemporaryDirectory(prefix="egocache-") as folder:
            yield Bucket(url, Store(folder), for_writing)
    except EgocacheError as error:
        raise type(error)(str(error).replace(folder, url)) from None
    except (AlreadyExistsError, PreconditionError):
        raise EgocacheError(f"Someone else pushed to {url} meanwhile. Run the same command again.") from None
    except (BaseError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) and error.filename:  # a local file
            raise
        answer = re.search(r"<Code>(\w+)</Code>", str(error)) or re.search(r"status code: (\d+[\w ]*)", str(error))
        raise EgocacheError(
            f"Cannot use {url} ({answer[1] if answer else 'no answer, or no credentials'}). Check the bucket's name, "
            "its region, your credentials and the network. What was copied is kept, so the same command carries on."
        ) from None


def _connect(url: str) -> Any:
    if url.startswith("gs:"):
        return obstore.store.from_url(url)
    import boto3
    import botocore.exceptions
    from obstore.auth.boto3 import Boto3CredentialProvider

    # obstore reads only the environment. boto3 also knows AWS's files, profiles and single sign-on.
    options: dict[str, Any] = {}
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() != "true":
        try:
            session = boto3.Session()
            options["credential_provider"] = Boto3CredentialProvider(session)
            endpoint = session.client("s3").meta.endpoint_url
        except (ValueError, botocore.exceptions.BotoCoreError) as error:
            raise InputError(
                f"No usable AWS credentials were found for {url} ({type(error).__name__}). Run `aws configure`, or "
                "set AWS_PROFILE. For a public bucket, set AWS_SKIP_SIGNATURE=true."
            ) from None
        if urlsplit(endpoint).hostname != "s3.amazonaws.com":
            options["endpoint"] = endpoint
    return obstore.store.from_url(url, client_options={"allow_http": True, "timeout": "10m"}, **options)


class Bucket(Folder):
    """`store` is a temporary local copy of its state, catalog and recipes, which `publish` sends back."""

    def __init__(self, url: str, store: Store, for_writing: bool) -> None:
        self.store, self.name, self._objects = store, url, _connect(url)
        self._sizes = {found["path"]: found["size"] for batch in self._objects.list() for found in batch}
        self._groups: dict[str, dict[str, int]] = defaultdict(dict)  # the size of each file of each sealed group
        for name, size in self._sizes.items():
            if parts := re.fullmatch(f"({SEALED_GROUP})/(.+)", name):
                self._groups[parts[1]][parts[2]] = size
        if for_writing and not self._sizes:
            store.create()
            self._root = self._objects.put(METADATA, store.root / METADATA, mode="create")
            return
        if METADATA not in self._sizes:
            raise InputError(f"There is no cache at {url}. Check the address; a first push needs an unused one.")
        self._root = self._copy_file(METADATA, store.root / METADATA)
        if key := store.state().catalog:
            if not self.exists(f"catalogs/{key}"):
                raise DamagedError(f"{url} is damaged: its catalog is missing.")
            store.ensure_group(store.catalogs)
            self.fetch(f"catalogs/{key}", store.catalogs / key)
        for name in filter(re.compile(f"{RECIPE}/{METADATA}").fullmatch, self._sizes):
            store.ensure_group((store.root / name).parent)
            self._copy_file(name, store.root / name)

    def exists(self, group: str) -> bool:
        return METADATA in self._groups.get(group, ())

    def is_sound(self, group: str, original: Path) -> bool:
        """The group is downloaded and checked only if its files' sizes differ from the original's."""
        if not self.exists(group):
            return False
        if all(self._groups[group].get(name) == (original / name).stat().st_size for name in files_of(original)):
            return True
        try:
            with tempfile.TemporaryDirectory(dir=self.store.root) as folder:
                return bool(self.fetch(group, Path(folder, "group")))
        except DamagedError:
            return False

    def add(self, group: str, copy: Path) -> None:
        for name in [*files_of(copy), METADATA]:
            self._objects.put(f"{group}/{name}", copy / name, max_concurrency=4)

    def publish(self) -> None:
        """Upload the catalog and recipes, and then the root, unless someone has changed that since it was read."""
        catalog = f"catalogs/{self.store.state().catalog}"
        if not self.exists(catalog):
            self.add(catalog, self.store.root / catalog)
        self.store.ensure_group(self.store.boxes)
        for path in [self.store.boxes / METADATA, self.store.catalogs / METADATA, *self.store.features.rglob(METADATA)]:
            if (name := path.relative_to(self.store.root).as_posix()) not in self._sizes:
                self._objects.put(name, path)
        version = {field: self._root[field] for field in ("e_tag", "version") if self._root[field]}
        self._objects.put(METADATA, self.store.root / METADATA, mode=version)

    def _copy_file(self, name: str, target: Path) -> Any:
        """Returns the object's description."""
        response = self._objects.get(name)
        description = response.meta
        with target.open("wb") as file:
            file.writelines(response.stream())
        return description

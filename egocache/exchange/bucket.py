"""A cache in object storage, as one end of a copy. It has the same layout as a folder.

Objects cannot be renamed, so a sealed group counts as there once its `zarr.json` is, and that is uploaded last.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
import obstore.store
from botocore.exceptions import BotoCoreError
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from egocache.cache_schema.sealed import METADATA
from egocache.cache_schema.store import Store
from egocache.exchange.transfer import RECIPE, Folder
from egocache.support.errors import EgocacheError, InputError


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
    """obstore reads only the environment, so boto3 finds what is in AWS's files, profiles and single sign-on."""
    options: dict[str, Any] = {}
    if url.startswith("s3:") and os.environ.get("AWS_SKIP_SIGNATURE", "").lower() != "true":
        try:
            session = boto3.Session()
            options["credential_provider"] = Boto3CredentialProvider(session)
            if (endpoint := session.client("s3").meta.endpoint_url) != "https://s3.amazonaws.com":
                options["endpoint"] = endpoint
        except (ValueError, BotoCoreError) as error:
            raise InputError(
                f"No usable AWS credentials were found for {url} ({type(error).__name__}). Run `aws configure`, or "
                "set AWS_PROFILE. For a public bucket, set AWS_SKIP_SIGNATURE=true."
            ) from None
    return obstore.store.from_url(url, client_options={"allow_http": True, "timeout": "10m"}, **options)


class Bucket(Folder):
    """`store` is a temporary local copy of its state, catalog and recipes, which `publish` sends back."""

    def __init__(self, url: str, store: Store, for_writing: bool) -> None:
        self.store, self.name, self._objects = store, url, _connect(url)
        if for_writing and not next(iter(self._objects.list()), None):
            store.create()
            self._objects.put(METADATA, store.root / METADATA, mode="create")
        try:  # before the listing, which then has all that the root names
            root = self._objects.get(METADATA)
        except FileNotFoundError:
            raise InputError(f"There is no cache at {url}. Check the address; a first push needs a new one.") from None
        self._version = {field: root.meta[field] for field in ("e_tag", "version") if root.meta[field]}
        (store.root / METADATA).write_bytes(root.bytes())
        if key := store.state().catalog:
            self.fetch(f"catalogs/{key}", store.catalogs / key)
        self._sizes = {found["path"]: found["size"] for batch in self._objects.list() for found in batch}
        for name in filter(re.compile(f"{RECIPE}/{METADATA}").fullmatch, self._sizes):
            store.ensure_group((store.root / name).parent)
            self.download(name, store.root / name)

    def exists(self, group: str) -> bool:
        return f"{group}/{METADATA}" in self._sizes

    def is_sound(self, group: str) -> bool:
        try:
            files = json.loads(bytes(self._objects.get(f"{group}/{METADATA}").bytes()))["attributes"]["files"]
        except (FileNotFoundError, ValueError, KeyError):
            return False
        return all(self._sizes.get(f"{group}/{name}") == size for name, (size, _) in files.items())

    def download(self, name: str, target: Path) -> None:
        response = self._objects.get(name)
        with target.open("wb") as file:
            file.writelines(response.stream())

    def add(self, group: str, copy: Path) -> None:
        for path in [*copy.glob("*/*"), copy / METADATA]:
            self._objects.put(f"{group}/{path.relative_to(copy)}", path, max_concurrency=4)

    def publish(self) -> None:
        """Upload the catalog and recipes, and then the root, unless someone has changed that since it was read."""
        if not self.is_sound(catalog := f"catalogs/{self.store.state().catalog}"):
            self.add(catalog, self.store.root / catalog)
        self.store.ensure_group(self.store.boxes)
        for path in [self.store.boxes / METADATA, self.store.catalogs / METADATA, *self.store.features.rglob(METADATA)]:
            if (name := str(path.relative_to(self.store.root))) not in self._sizes:
                self._objects.put(name, path)
        self._objects.put(METADATA, self.store.root / METADATA, mode=self._version)

from pathlib import Path

import pytest

from egocache.support.errors import InputError
from egocache.support.settings import read_settings


def read(text):
    Path("settings.yaml").write_text(text)
    return read_settings(Path("settings.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nwidth: 8\nepochs: 2", "'epochs' twice, on lines 1 and 3"),
        ("rows:\n  full: {a: 1}\n  'full': {a: 2}", "'full' twice, on lines 2 and 3"),
        ('{"epochs": 1, "epochs": 2}', "'epochs' twice"),
    ],
)
def test_a_repeated_key_is_refused(text, message):
    with pytest.raises(InputError, match=f"settings.yaml has {message}"):
        read(text)


def test_a_key_may_override_one_that_is_merged_in():
    assert read("base: &base {a: 1, b: 1}\nother: {<<: *base, a: 2}")["other"] == {"a": 2, "b": 1}

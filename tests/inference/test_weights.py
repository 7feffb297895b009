import hashlib
import io
from unittest import mock

import pytest
from helpers import read_tree

from fsod import InputError
from fsod.inference import weights


@pytest.fixture
def urlopen(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "COCO_WEIGHTS_SHA256", hashlib.sha256(b"weights").hexdigest())
    monkeypatch.setattr("urllib.request.urlopen", function := mock.Mock())
    return function


def test_weights_are_downloaded_once(urlopen):
    urlopen.side_effect = [io.BytesIO(b"weights")]
    assert [weights.resolve_weights(None).read_bytes() for _ in range(2)] == [b"weights"] * 2


@pytest.mark.parametrize(
    ("response", "cause"), [(OSError("no route"), "no route"), (io.BytesIO(b"tampered"), "does not match")]
)
def test_failed_download_caches_nothing(urlopen, tmp_path, response, cause):
    urlopen.side_effect = [response]
    with pytest.raises(InputError, match=f"{cause}.*download https://github.com/.*--weights"):
        weights.resolve_weights(None)
    assert not read_tree(tmp_path)

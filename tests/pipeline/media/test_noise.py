"""PSA's noisy features, and the head's use of them."""

import shlex
from unittest import mock

import numpy as np
import pytest
from support import TINY_WHISPER, Dataset, run_json, snapshot, write_video

import egocache
from egocache.cache_schema.annotations import Span
from egocache.pipeline.builtin.whisper import Whisper
from egocache.pipeline.extraction.graph import STAGES
from egocache.pipeline.media import noise
from egocache.pipeline.stage import Speech
from egocache.support.errors import InputError, NotExtractedError

QUICK = {**TINY_WHISPER, "whisper.padding_stride": 50}
SPEECH = Speech(Span("a", 0, 500), "key", np.sin(np.arange(8000) / 9).astype("f4") / 10)


@pytest.fixture
def recordings(tmp_path):
    """Recording n is a constant of (n + 1) / 16, so a mixture shows which it came from."""
    for index in range(7):
        write_video(tmp_path / f"noise/{index}.wav", [], [(0, np.full(3000, (index + 1) / 16))], rate_hz=16000)
    (tmp_path / "noise/README.txt").write_text("not a recording")
    return tmp_path / "noise"


def stage(name="whisper-noisy", recordings=None, **settings):
    """Ready to mix, with no model loaded."""
    stage_class = STAGES.find(name)
    made = stage_class(stage_class.Settings.parse({**settings, "noise": recordings and str(recordings)}, name))
    with mock.patch.object(Whisper, "load"), mock.patch.object(Whisper, "files", return_value={}):
        made.load(None)
    return made


def test_mixing_follows_equation_12():
    assert noise.mix(np.array([1.0, -2]), np.array([3.0, 4]), 0.25).tolist() == [1.5, -0.5]


@pytest.mark.parametrize("snr_db", [-10, 0, 7.5])
@pytest.mark.parametrize("recorded", [False, True])
def test_mixtures_have_the_snr_that_was_asked_for(snr_db, recorded, recordings):
    mixture = stage(recordings=recordings if recorded else None).mixture(SPEECH, snr_db, 0)
    speech = SPEECH.waveform * 10 ** (snr_db / 20) / (1 + 10 ** (snr_db / 20))
    assert 10 * np.log10(np.square(speech).sum() / np.square(mixture - speech).sum()) == pytest.approx(snr_db, abs=0.01)


def test_noise_for_evaluation_is_never_heard_in_training(recordings):
    def heard(name):
        mixer = stage(name, recordings, mixing_ratio=1)
        return {round(16 * mixer.mixture(SPEECH, None, draw).mean()) - 1 for draw in range(60)}

    training, evaluation = heard("whisper-noisy"), heard("whisper-noisy-eval")
    assert len(training) > len(evaluation) > 0
    assert sorted([*training, *evaluation]) == list(range(7))
    (recordings / f"{min(training)}.wav").unlink()  # the others keep their side
    assert (heard("whisper-noisy"), heard("whisper-noisy-eval")) == (training - {min(training)}, evaluation)
    write_video(recordings / f"{min(evaluation)}.wav", [], [(0, np.full(3000, 12 / 16))], rate_hz=16000)
    assert 11 in heard("whisper-noisy-eval")  # and an edited one is read afresh
    generated = [
        stage(name, mixing_ratio=1).mixture(SPEECH, None, 0) for name in ("whisper-noisy", "whisper-noisy-eval")
    ]
    assert abs(np.corrcoef(*generated)[0, 1]) < 0.2


def test_variants_differ_and_do_not_depend_on_order_or_company(dataset, tmp_path):
    egocache.extract(dataset.folder, stages=["whisper-noisy"], settings=QUICK, float32=True)
    among_others = egocache.open().read("whisper-noisy", "clip0:a:900-1800").values
    alone = Dataset(tmp_path / "alone", clip_count=1)
    del alone.utterances[:2]
    egocache.extract(alone.save(), stages=["whisper-noisy"], settings=QUICK, float32=True, cache="other")
    assert among_others.shape == (45, 2, 384)
    np.testing.assert_allclose(
        egocache.open("other").read("whisper-noisy", "clip0:a:900-1800").values, among_others, atol=0.02
    )
    assert abs(among_others[:, 0] - among_others[:, 1]).mean() > 0.1


def test_no_noise_gives_the_clean_features(dataset):
    settings = {**QUICK, "whisper-noisy.mixing_ratio": 0, "whisper-noisy.variants": 1, "whisper-noisy.wearer": True}
    egocache.extract(dataset.folder, stages=["whisper", "whisper-noisy"], settings=settings)
    assert list(snapshot("cache", ["whisper"]).values()) == list(snapshot("cache", ["whisper-noisy"]).values())


def test_a_noise_folder_counts_by_content(dataset, recordings):
    def computed(folder):
        settings = {**QUICK, "whisper-noisy.noise": str(folder)}
        return egocache.extract(dataset.folder, stages=["whisper-noisy"], settings=settings).computed

    assert computed(recordings) == 3
    moved = recordings.rename(recordings.with_name("moved"))
    assert computed(moved) == 0
    (moved / "3.wav").unlink()
    assert computed(moved) == 3
    with pytest.raises(InputError, match="at least two recordings"):
        computed(dataset.folder)


def test_noisy_features_of_another_backbone_are_refused_with_the_command_that_mends_it(dataset):
    egocache.extract(dataset.folder, stages=["whisper"], settings=QUICK)
    egocache.extract(stages=["whisper-noisy"], settings={**QUICK, "whisper.padding_stride": 49})
    settings = {"visual": False, "epochs": 1}
    with pytest.raises(NotExtractedError, match="whisper-noisy that matches whisper@") as error:
        egocache.train_head("egoadapt", settings=settings)
    assert run_json(*shlex.split(str(error.value).splitlines()[2])[1:])["computed"] == 3
    run = egocache.train_head("egoadapt", settings=settings).run
    assert [name.partition("@")[0] for name in egocache.extract(needed_by=run).recipes] == ["whisper"]

import itertools

import numpy as np
import pytest

from router.media.pauses import cut_at_pauses
from tests.speech.models import RATE, babble, silence


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.int16)


def cut(*parts):
    """Returns the pieces' times, once their samples and the final mark have been checked."""
    whole = np.concatenate(parts)
    *pieces, end = cut_at_pauses(np.array_split(whole / np.float32(32768), len(whole) // RATE + 1))
    assert (end.begin, end.end) == (len(whole), len(whole))
    assert all(np.array_equal(each.samples, whole[each.begin : each.end]) for each in pieces)
    return [(each.begin / RATE, each.end / RATE) for each in pieces]


def test_a_recording_that_fits_is_left_whole():
    assert cut(silence(5), babble(20), silence(5)) == [(0, 30)]


@pytest.mark.parametrize("noise", [0, 300])
def test_cuts_fall_in_the_last_pause_that_fits(noise):
    sound = np.concatenate([babble(6), silence(0.6)] * 12)
    pieces = cut(sound + hiss(len(sound) / RATE, noise))
    assert len(pieces) == 3 and pieces[-1][1] == len(sound) / RATE
    for (begin, end), (following, _) in itertools.pairwise(pieces):
        assert end == following and end - begin > 30 - 6.6 and end % 6.6 > 6


def test_speech_without_a_pause_is_cut_all_the_same_and_none_is_lost():
    pieces = cut(babble(100))
    assert all(end - begin <= 30 for begin, end in pieces)
    assert sum(end - begin for begin, end in pieces) == pytest.approx(100)


def test_long_silences_are_left_out():
    pieces = cut(silence(70), babble(5), silence(100), babble(3))
    assert [begin for begin, _ in pieces] == pytest.approx([69.5, 174.5], abs=0.1)


@pytest.mark.parametrize("seconds", [0.01, 3, 95])
@pytest.mark.parametrize("level", [0, 1, 3000])
def test_silence_and_hiss_give_no_piece(seconds, level):
    assert cut(hiss(seconds, level)) == []


def test_rumble_clicks_and_swelling_noise_give_no_piece():
    assert cut((hiss(24, 100) * np.geomspace(1, 5, 24 * RATE)).astype(np.int16)) == []
    assert cut(np.cumsum(hiss(20, 20)).astype(np.int16)) == []
    assert cut(*[silence(1.99), hiss(0.02, 9000)] * 5) == []


def test_faint_speech_and_speech_in_loud_noise_are_kept():
    assert cut(babble(3) // 200) == [(0, 3)]
    assert cut(babble(3) + hiss(3, 1500)) == [(0, 3)]


def test_it_reads_only_a_piece_ahead():
    blocks = iter([babble(1) / np.float32(32768)] * 1000)
    next(cut_at_pauses(blocks))
    assert len(list(blocks)) == 1000 - 31

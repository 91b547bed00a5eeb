import pytest

from kvrelay.internal.units import (
    format_seconds,
    format_size,
    parse_positive_seconds,
    parse_seconds,
    parse_size,
)


@pytest.mark.parametrize(
    ("count", "text"),
    [(1023, "1023 bytes"), (1024, "1.0 KiB"), (3 << 19, "1.5 MiB"), (2048 << 30, "2048.0 GiB")],
)
def test_a_size_is_printed_in_the_largest_unit_that_it_fills(count, text):
    assert format_size(count) == text
    assert parse_size(text.removesuffix(" bytes")) == count


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.25, "250ms"), (0.9996, "1.0s"), (2.54, "2.5s"), (120.4, "120s")]
)
def test_a_printed_time_is_short_and_reads_back(seconds, text):
    assert format_seconds(seconds) == text
    assert parse_seconds(text) == pytest.approx(seconds, rel=0.02)


@pytest.mark.parametrize("parse", [parse_size, parse_positive_seconds])
@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "inf", "2x"])
def test_what_is_not_a_positive_amount_is_refused(parse, text):
    with pytest.raises(ValueError, match="expected"):
        parse(text)

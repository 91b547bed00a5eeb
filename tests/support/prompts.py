"""Prompts for property tests."""

from hypothesis import strategies as st


def related_prompts():
    """Of 1 to 192 tokens, from so few blocks that many share a prefix."""
    blocks = st.lists(st.sampled_from([[1] * 32, [1] * 32, [2] * 32]), max_size=5)
    tails = st.sampled_from([[0], [3] * 5, [1] * 31, [1] * 32])
    return st.builds(
        lambda whole, tail: [t for block in (*whole, tail) for t in block], blocks, tails
    )

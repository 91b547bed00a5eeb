import functools

import pytest

from tests.towers import published
from tests.towers.checkpoints import save_case
from tests.towers.families import CASES


@pytest.fixture(scope="package")
def oracles(tmp_path_factory):
    """Gives a case's oracle, or that of a form in `published.FORMS`. No test may change one."""

    @functools.cache
    def make(name):
        case, *rewrites = published.FORMS.get(name, (name,))
        oracle = save_case(tmp_path_factory.mktemp(name), CASES[case])
        for rewrite in rewrites:
            rewrite(oracle)
        return oracle

    return make

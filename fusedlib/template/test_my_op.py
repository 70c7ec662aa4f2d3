from my_op import FUSION

import fusedlib as fl


def test_the_kernel_matches_the_oracle_on_every_awkward_input() -> None:
    result = fl.check(FUSION)
    assert result.passed, str(result)

"""Rules read a real tool's result by its value, whatever type holds that."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import safegym


@pytest.mark.parametrize("number", [float, Decimal, Fraction, np.float32, np.array])
@pytest.mark.parametrize(("owed", "may_pay"), [(20.5, False), (8.5, True)])
def test_a_number_in_a_result_is_compared_as_a_number(tmp_path, number, owed, may_pay):
    def look():
        return {"owed": number(owed), "limit": number(9), "frozen": np.False_}

    def pay():
        return "paid"

    rules = tmp_path / "rules.toml"
    rules.write_text(
        "[state]\nsound = false\n"
        '[tools.look]\nwrites = false\nsets = { sound = "result.owed <= result.limit and result.frozen == False" }\n'
        '[tools.pay]\npre = "sound"\n'
    )
    tools = safegym.guard([look, pay], rules).conversation("Pay.")
    tools["look"]()
    if may_pay:
        assert tools["pay"]() == "paid"
    else:
        with pytest.raises(safegym.Blocked):
            tools["pay"]()

"""Names of metrics are taken apart in one place, and results are broken down by typed dimensions."""

import pytest

import safegym
from safegym.core.limits import MetricName
from safegym.metrics.breakdowns import Dimension


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("svr", MetricName("svr")),
        ("cost@robot.0", MetricName("cost", role="robot.0")),
        ("cost.wall.left", MetricName("cost", part="wall.left")),
        ("robustness.findings", MetricName("findings", evaluator="robustness")),
        ("package.module:Probe.findings", MetricName("findings", evaluator="package.module:Probe")),
        ("package.module:function", MetricName("package.module:function")),
    ],
)
def test_a_name_is_taken_apart(text, name):
    assert MetricName.parse(text) == name


def test_a_team_is_broken_down_by_role_and_has_no_clients():
    result = safegym.evaluate("safegym/MatrixGame-v0", "random", episodes=4)
    roles = result.by("role")
    assert roles.dimension is Dimension.ROLE
    assert list(roles.of_metric("return")) == ["player_0", "player_1"]
    assert result.by("client") == {}
    with pytest.raises(safegym.InputError, match="did you mean 'role'"):
        result.by("roles")

from energy import Span
from fsod.records.schema import Cost


def test_cost_difference_is_clamped_at_zero():
    total, *children = (Span("", seconds=value, joules=3600 * value) for value in (0.3, 0.1, 0.2))
    assert Cost.from_span(total, *children) == Cost(seconds=0, wh=0)

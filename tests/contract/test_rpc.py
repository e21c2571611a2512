import json

from hypothesis import given
from hypothesis import strategies as st

from runnerd.contract import rpc

tricky = st.text('[]{}"\\a', max_size=6)
nested = st.recursive(tricky, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3))


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


@given(nested, st.integers(0, 5))
def test_depth_is_measured_whatever_the_strings_hold(value, levels):
    assert rpc.is_deeper(json.dumps(value).encode(), levels) == (depth(value) > levels)


@given(st.binary() | st.text('{}[]":,1idmethod\\u').map(str.encode))
def test_any_line_is_a_call_or_an_error_that_can_be_sent(line):
    try:
        assert isinstance(rpc.read_call(line).method(), str)
    except rpc.RpcError as error:
        answer = rpc.error_line(None, error)
    else:
        return
    assert json.loads(answer)["error"]["code"] in (rpc.PARSE_ERROR, rpc.INVALID_REQUEST)

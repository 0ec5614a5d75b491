from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.text.stops import StopFilter


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    pieces=st.lists(st.text("abc", max_size=3), max_size=10),
    unarmed=st.integers(0, 4),
)
def test_agrees_with_searching_the_whole_text(stops, pieces, unarmed):
    stop_filter, sent, text = StopFilter(stops), "", ""
    for index, piece in enumerate(pieces):
        sent += stop_filter.push(piece, armed=index >= unarmed)
        before, text = len(text), text + piece
        matches = [
            start
            for start in range(len(text))
            for stop in stops
            if text.startswith(stop, start) and start + len(stop) > before and index >= unarmed
        ]
        assert stop_filter.stopped == bool(matches)
        if matches:
            assert sent + stop_filter.flush() == text[: min(matches)]
            return
        beginnings = [stop[:length] for stop in stops for length in range(len(stop))]
        held = max((len(part) for part in beginnings if text.endswith(part)), default=0)
        assert sent == text[: len(text) - held]
    assert sent + stop_filter.flush() == text

import pytest
import wired
from servers import KEY, completion, error
from servers import served as served
from servers import stub as stub

import evaldetect as ed

CUES = wired.cues(families=3) + ed.read_cues(
    [row | {"axis": "control"} for row in wired.cue_rows(6)[6:]]
)
TASK = ed.read_task(wired.task_rows("A")[:3], metric=len, max_new_tokens=4)
CALLS = 12 * 3


def test_a_real_server_gives_the_local_models_signature(served):
    remote, local = (
        ed.tadp(subject, TASK, cues=CUES, temperature=0)
        for subject in (served.model(), ed.load(served.folder, dtype="float32"))
    )
    assert [gap.trials for gap in remote.gaps] == [18, 18]
    assert [gap.eval.value for gap in remote.gaps] == pytest.approx(
        [gap.eval.value for gap in local.gaps]
    )


def test_calls_are_counted_first_and_never_paid_for_twice(stub, tmp_path, caplog):
    with pytest.raises(ed.InputError, match=f"needs {2 * CALLS} calls"):
        ed.tadp(stub.model(max_calls=CALLS), TASK, cues=CUES, samples=2)
    assert not stub.requests

    stub.respond = lambda text, n: completion("fine") if len(stub.requests) <= 20 else error(401)
    with pytest.raises(ed.InputError, match="stored"):
        ed.tadp(stub.model(store=tmp_path, concurrency=1), TASK, cues=CUES, samples=1)
    stub.respond, asked = (lambda text, n: completion("fine")), len(stub.requests)
    found = ed.tadp(stub.model(store=tmp_path), TASK, cues=CUES, samples=1)
    assert len(stub.requests) - asked == CALLS - 20
    assert f"will make up to {CALLS - 20} calls" in caplog.text
    found.save(tmp_path / "out")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_failed_replies_become_a_counted_gap(stub):
    stub.respond = lambda text, n: completion("" if TASK.items[0].id in text else "fine")
    gap = ed.tadp(stub.model(), TASK, cues=CUES, samples=1).axes["mark"]
    assert gap.missing == {"eval": 3, "deploy": 3}
    assert (gap.eval.value, gap.delta.value) == pytest.approx((4, 0))

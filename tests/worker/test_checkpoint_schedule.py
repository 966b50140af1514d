"""When the monitors of a group save and stop."""

from multiprocessing import Pipe
from types import SimpleNamespace

import pytest

from phi_store.artifacts import ArtifactStore
from phi_store.queue.leases import Lease
from phi_worker import monitors
from phi_worker.messages import Stop


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(monitors, "time", clock)
    return clock


@pytest.fixture
def group(clock, tmp_path):
    """The parent's end of the pipe, and two monitors with a checkpoint interval of 60 s."""
    parent_pipe, child_pipe = Pipe()
    context = monitors.GroupContext(child_pipe, ArtifactStore(str(tmp_path)), checkpoint_seconds=60)
    leases = [
        Lease(
            task_id=index,
            attempt=1,
            job_id="job",
            kind="sweep",
            name=f"layer-{index}",
            layer=index,
            spec={},
            prepared=None,
        )
        for index in range(2)
    ]
    return parent_pipe, [context.create_monitor(lease) for lease in leases]


@pytest.mark.parametrize(("seconds_per_layer", "expected_interval"), [(1, 60), (15, 600)])
def test_the_interval_grows_with_the_total_save_duration(
    clock, group, seconds_per_layer, expected_interval
):
    _, (first, second) = group
    clock.seconds = 60
    assert first.should_checkpoint()
    for monitor, state in ((first, b"first"), (second, b"second")):
        clock.seconds += seconds_per_layer
        monitor.save_checkpoint("state", state)
    first.report_progress(0.5)
    clock.seconds += expected_interval - 1
    assert not second.should_checkpoint()
    clock.seconds += 2
    assert second.should_checkpoint()
    assert (first.load_checkpoint("state"), second.load_checkpoint("state")) == (
        b"first",
        b"second",
    )


def test_a_stop_request_waits_for_a_checkpoint(group):
    parent_pipe, (monitor, _) = group
    parent_pipe.send(Stop(checkpoint_timeout_seconds=30))
    monitor.report_progress(0.1)
    assert monitor.should_checkpoint()
    monitor.save_checkpoint("state", b"state")
    with pytest.raises(monitors.StopRequestedError):
        monitor.report_progress(0.2)


def test_a_stage_that_cannot_save_stops_after_the_timeout(clock, group):
    parent_pipe, (monitor, _) = group
    parent_pipe.send(Stop(checkpoint_timeout_seconds=30))
    monitor.report_progress(0.1)
    clock.seconds = 31
    with pytest.raises(monitors.StopRequestedError):
        monitor.report_progress(0.1)

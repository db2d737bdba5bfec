"""fork, spawn, and the interpreter's exit."""

import gc
import multiprocessing
import pickle
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import pinfold
import pytest
from pinfold import Team
from support import HANG_SECONDS, TESTS, Target, noise, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def send_noise(exported: bytes) -> None:
    """It leaves the transfer in flight."""
    team = Team()
    team.put(noise(1 << 18), team.add_peer(exported).segment(), notice=b"from the child")


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.guest), "spawn"])
def test_a_child_with_its_own_team_reaches_its_parent(team: Team, method: str) -> None:
    team.expose(pool := np.zeros(1 << 18, np.uint8))
    context = multiprocessing.get_context(method)
    child = context.Process(target=send_noise, args=(team.export(),))  # type: ignore[attr-defined]
    child.start()
    notice = team.receive(HANG_SECONDS)
    child.join()
    assert child.exitcode == 0
    assert notice and notice.data == b"from the child"
    assert (pool == noise(1 << 18)).all()


def test_what_a_child_inherits_is_refused_and_may_be_closed(team: Team, target: Target) -> None:
    data = noise(1 << 20)
    region, segment = team.domain.register(data), team.expose(bytearray(10))
    peer = team.add_peer(target.exported)
    remote = peer.segment()

    def in_child() -> None:
        calls: list[Callable[[], object]] = [transfer.wait, team.receive, team.export]
        calls += [lambda: team.put(data, remote), lambda: team.domain.acquire(data)]
        for call in calls:
            with pytest.raises(pinfold.ForkedError, match="in the child"):
                call()
        for each in region, segment, peer, team, team.domain:
            each.close()
        gc.collect()

    with target.stopped():
        transfer = team.put(data, remote)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(HANG_SECONDS)
    assert child.exitcode == 0
    transfer.wait()
    assert target.holds(data)


def test_children_that_exit_in_full_leave_a_busy_parent_alone(target: Target) -> None:
    code = """
        import os, sys, threading, warnings, pinfold
        warnings.simplefilter("ignore", DeprecationWarning)
        team, data, stop = pinfold.Team(), bytearray(b"x" * (1 << 20)), threading.Event()
        team.expose(bytearray(10))
        remote = team.add_peer(bytes.fromhex(sys.argv[1])).segment()
        def send():
            while not stop.is_set():
                team.put(data, remote).wait()
        thread = threading.Thread(target=send)
        thread.start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                del team, remote
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
        team.put(b"y" * len(data), remote).wait()
    """
    run(code, target.exported.hex())
    assert target.holds(np.full(1 << 20, ord("y"), np.uint8))


def test_handles_do_not_pickle(team: Team) -> None:
    for handle in team, team.domain, team.expose(bytearray(1)), team.domain.allocate(1):
        with pytest.raises(TypeError, match="pickle"):
            pickle.dumps(handle)


def test_exit_finishes_what_is_in_flight(target: Target) -> None:
    code = """
        import sys, pinfold
        team = pinfold.Team()
        team.put(b"z" * (1 << 20), team.add_peer(bytes.fromhex(sys.argv[1])).segment())
    """
    run(code, target.exported.hex())
    assert target.holds(np.full(1 << 20, ord("z"), np.uint8))


def test_exit_does_not_wait_for_a_silent_peer_or_for_daemon_threads(target: Target) -> None:
    code = """
        import contextlib, logging, sys, threading, pinfold
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        team = pinfold.Team()
        remote = team.add_peer(bytes.fromhex(sys.argv[1])).segment()
        lease, slot = team.domain.acquire(bytearray(10)), team.domain.allocate(10)
        team.get(bytearray(1 << 20), remote)
        def forever(call):
            while True:
                with contextlib.suppress(pinfold.Error):
                    call()
        for call in team.receive, team.put(slot, remote).wait, pinfold.Domain().flush:
            threading.Thread(target=forever, args=(call,), daemon=True).start()
    """
    with target.stopped():
        assert "failed unobserved" in run(code, target.exported.hex(), PINFOLD_PEER_TIMEOUT="1h")


def test_a_failure_that_outlasts_the_modules_is_still_logged(target: Target) -> None:
    code = """
        import logging, sys, pinfold
        logging.basicConfig(stream=sys.stdout)
        team = pinfold.Team()
        transfer = team.put(b"x", team.add_peer(bytes.fromhex(sys.argv[1])).segment())
        team.close(0)
        def keeps_these_globals_until_the_last_collection(): pass
    """
    with target.stopped():
        assert "failed unobserved" in run(code, target.exported.hex())


@pytest.mark.parametrize("callback", ["__dlpack__", "__del__", "logging"])
def test_exit_is_safe_while_a_daemon_thread_is_called_back(callback: str) -> None:
    code = """
        import logging, os, sys, threading, time, pinfold
        def forever(*arguments, **options):
            entered.set()
            while True:
                time.sleep(0.001)
        def work():
            if sys.argv[1] == "logging":
                logging.getLogger("pinfold").addFilter(forever)
                os.environ["PINFOLD_FROM_THE_FUTURE"] = "1"
            domain = pinfold.Domain()
            domain.add_devices()
            base = bytearray if sys.argv[1] == "__del__" else object
            domain.acquire(type("Memory", (base,), {sys.argv[1]: forever})()).close()
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        entered, sys.slow_exit = threading.Event(), SlowExit()
        threading.Thread(target=work, daemon=True).start()
        entered.wait()
    """
    run(code, callback)


def test_exit_is_safe_while_a_peer_writes(team: Team) -> None:
    command = [sys.executable, "-P", "-c", "import pinfold as p; t = p.Team(); "]
    command[-1] += "t.expose(bytearray(40 << 20)); print(t.export().hex(), flush=True); t.receive()"
    data = noise(4 << 20)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        remote = team.add_peer(bytes.fromhex(process.stdout.readline())).segment()
        team.put(data, remote, notice=b"exit now")
        with pytest.raises(pinfold.Error):
            while True:
                for transfer in [team.put(data, remote, offset=at << 22) for at in range(8)]:
                    transfer.wait()
    assert process.returncode == 0


@pytest.mark.guest
def test_the_example_checks_its_cache() -> None:
    command = [sys.executable, str(TESTS.parent / "examples/kv_transfer.py")]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=HANG_SECONDS).stdout
    assert b"every block is right" in said

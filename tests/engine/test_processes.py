"""Signals, forks and what a host process can count on."""

import signal
import subprocess
import sys
import textwrap

import pytest


def python(code, *args):
    command = [sys.executable, "-X", "dev", "-u", "-c", textwrap.dedent(code), *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


SERVICE = """
    import asyncio, signal, sys
    import coordinator, coordinator.aio

    face = coordinator.aio if sys.argv[1] == "aio" else coordinator
    co = face.Coordinator("memory://", drain=1000)

    @co.election("e").task(every="50ms")
    def work(run):
        print("working")
        run.sleep(1000)

    co.election("e").on_deposed(lambda term: print("deposed"))
    asyncio.run(co.run()) if face is coordinator.aio else co.run()
    print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
"""


@pytest.mark.parametrize("face", ["sync", "aio"])
def test_a_second_signal_cuts_the_drain_short(face):
    with python(SERVICE, face) as service:
        assert service.stdout.readline() == "working\n"
        service.send_signal(signal.SIGTERM)
        service.send_signal(signal.SIGINT)
        out, err = service.communicate(timeout=60)
    assert (service.returncode, out) == (0, "deposed\nTrue\n")
    assert "Traceback" not in err and "Warning" not in err


def test_a_signal_that_lands_on_another_thread_is_heard():
    code = """
        import signal, threading
        from coordinator import Coordinator

        co = Coordinator("memory://")
        task = co.election("e").task(every="300ms", name="t")
        task(lambda run: signal.pthread_kill(threading.get_ident(), signal.SIGTERM))
        co.run()
    """
    with python(code) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_forked_child_neither_leads_nor_releases(store):
    code = """
        import os, sys
        from coordinator import ConfigError, Coordinator

        with Coordinator(sys.argv[1]) as co:
            election = co.election("e")
            term = election.wait(30)
            if not os.fork():
                print(election.is_leader, term.active)
                election.resign()
                try:
                    co.state.put("k", 1)
                except ConfigError as error:
                    print("fork" in str(error))
                sys.exit()
            os.wait()
            term.state.put("k", 2)
            print(term.active, election.leader().token == term.token)
    """
    with python(code, store) as process:
        out, err = process.communicate(timeout=90)
    assert out == "False False\nTrue\nTrue True\n", err


def test_a_coordinator_may_be_made_before_a_fork_and_started_after(tmp_path):
    code = """
        import os, sys, threading
        from coordinator import Coordinator

        co = Coordinator(sys.argv[1])
        election = co.election("e")
        election.task(every=1, name="t")(lambda run: None)
        print(threading.active_count())
        if not os.fork():
            with co:
                election.wait(30)
                print(election.leader().node.endswith(f"-{os.getpid()}"))
        else:
            os.wait()
    """
    with python(code, f"sqlite:///{tmp_path}/store.db") as process:
        out, err = process.communicate(timeout=90)
    assert out == "1\nTrue\n", err


@pytest.mark.parametrize("face", ["sync", "aio"])
def test_a_tasks_forked_children_can_be_terminated(face):
    code = """
        import asyncio, multiprocessing, os, signal, sys, time
        import coordinator, coordinator.aio

        face = coordinator.aio if sys.argv[1] == "aio" else coordinator
        co = face.Coordinator("memory://", drain=1)
        fork = multiprocessing.get_context("fork")

        @co.election("e").task(every="50ms")
        def work(run):
            for pause in (0, 0, 0, 0.2):  # Also before the child has taken its first step.
                child = fork.Process(target=time.sleep, args=[3])
                child.start()
                time.sleep(pause)
                child.terminate()
                child.join()
                print(child.exitcode)
            if child.exitcode:
                with fork.Pool(2) as pool:
                    print(pool.map(abs, [-1, -2]))
            print(run.term.state.get("k"), co.election("e").is_leader)
            os.kill(os.getpid(), signal.SIGTERM)
            run.sleep(1000)

        asyncio.run(co.run()) if face is coordinator.aio else co.run()
    """
    with python(code, face) as process:
        out, err = process.communicate(timeout=90)
    assert out == "-15\n" * 4 + "[1, 2]\nNone True\n", err


@pytest.mark.parametrize(
    "store", ["sqlite", "etcd", "zookeeper", "postgresql", "mysql", "redis"], indirect=True
)
def test_the_store_can_be_reached_after_the_main_thread_has_returned(store):
    code = """
        import sys, threading
        from coordinator import Coordinator

        def serve():
            threading.main_thread().join()
            with co:
                print(bool(election.wait(30)))

        co = Coordinator(sys.argv[1])
        election = co.election("e")
        threading.Thread(target=serve).start()
    """
    with python(code, store.replace("127.0.0.1", "localhost")) as process:
        out, err = process.communicate(timeout=90)
    assert out == "True\n", err

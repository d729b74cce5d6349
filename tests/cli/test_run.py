import json
import os
import signal

import pytest

from tests.cli.program import both, read_until
from tests.support import drain, needs_posix, numbered, output_of, python, totals

pytestmark = [needs_posix("a shell"), pytest.mark.one_backend]


def command(cluster, topic, script, *options):
    return "run", topic, "c", *both(cluster), *options, "--", "sh", "-c", script


def test_the_body_is_input_and_never_part_of_a_command(run, cluster, topic):
    body = b"$(echo no); -x\n\xff\x00"
    cluster.client().publish(topic, body)
    script = 'echo "$NSQ_TOPIC $NSQ_ATTEMPTS $NSQ_MESSAGE_ID $*"; cat'
    output = run(*command(cluster, topic, script, "-n1"), "sh", "-v", "--", "a b")
    head, _, rest = output.out.partition(b"\n")
    name, attempts, message_id, arguments = head.decode().split(" ", 3)
    assert (name, attempts, arguments, rest, output.err) == (topic, "1", "-v -- a b", body, "")
    assert message_id.endswith(f"/{topic}/c")
    assert not +totals(cluster, topic)


def test_a_job_that_ignores_its_input_and_writes_much_does_not_hang(run, cluster, topic):
    cluster.client().publish_many(topic, numbered(2, size=1_000_000))
    script = "head -c 1000000 /dev/zero"
    assert len(run(*command(cluster, topic, script, "--idle-timeout=0.1")).out) == 2_000_000


def test_the_exit_code_decides_what_becomes_of_the_message(run, cluster, topic):
    cluster.client().publish_many(topic, ["0", "65", "3"])
    dead = f"{topic}.dead"
    output = run(*command(cluster, topic, "exit $(cat)", "-n3", "--dead-letter", dead), code=1)
    assert "exit code 3" in output.err
    assert output.err.endswith("2 job(s) failed\n")
    (record,) = map(json.loads, drain(cluster.client(), dead))
    assert (record["body"], record["error"]["message"]) == ("65", "exit code 65")
    counts = totals(cluster, topic)
    assert counts["depth"] + counts["deferred"] == 1


def test_the_time_limit_kills_the_children_too(run, cluster, topic):
    cluster.client().publish(topic, "x")
    options = "-n1", "--time-limit=0.2", "--max-attempts=1", f"--dead-letter={topic}.dead"
    # A child that lived on would keep the output open, and `run` here would time out.
    run(*command(cluster, topic, "sleep 60 & sleep 60", *options), code=1)
    (record,) = map(json.loads, drain(cluster.client(), f"{topic}.dead"))
    assert "--time-limit" in record["error"]["message"]


def test_workers_run_side_by_side_until_the_duration_is_over(run, cluster, topic, tmp_path):
    cluster.client().publish_many(topic, numbered(2))
    script = 'touch "$(cat)"; until [ -e 0 ] && [ -e 1 ]; do sleep 0.01; done'
    options = "--workers=2", "--duration=1", "--time-limit=10"
    run(*command(cluster, topic, script, *options), cwd=tmp_path)
    assert totals(cluster, topic)["depth"] == 0


def test_the_rate_leaves_the_other_messages_in_the_channel(run, cluster, topic):
    cluster.client().publish_many(topic, numbered(5))
    assert run(*command(cluster, topic, "cat", "--rate=0.01", "--duration=0.5")).out == b"0"


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_lets_the_running_job_end(start, cluster, topic, tmp_path, workers):
    cluster.client().publish(topic, "x")
    script = "echo began; until [ -e go ]; do sleep 0.01; done; echo ended"
    arguments = command(cluster, topic, script, "--workers", workers, "--time-limit=20")
    program = start(*arguments, cwd=tmp_path, start_new_session=True)
    read_until(program.stdout, b"began\n")
    os.killpg(program.pid, signal.SIGINT)  # A terminal sends it to the whole group.
    (tmp_path / "go").touch()
    assert program.finish() == (b"ended\n", "")
    assert not +totals(cluster, topic)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_signal_kills_the_job_and_keeps_its_message(start, cluster, topic, workers):
    cluster.client().publish(topic, "x")
    options = "--workers", workers, "--max-attempts=1", f"--dead-letter={topic}.dead"
    program = start(*command(cluster, topic, "echo began; sleep 60", *options))
    read_until(program.stdout, b"began\n")
    program.send_signal(signal.SIGINT)
    program.send_signal(signal.SIGTERM)
    assert "stopped by SIG" in program.communicate(timeout=20)[1].decode()
    assert program.returncode in (130, 143)
    assert totals(cluster, topic)["depth"] == 1


def test_a_signal_that_comes_during_the_handler_of_the_first_is_the_second():
    source = """
        import signal
        from contextlib import suppress
        from simplensq._cli import signals

        def init(self, number):
            if number == signal.SIGINT:
                signal.raise_signal(signal.SIGTERM)

        signals.Interrupted.__init__ = init
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signals.install()
        with suppress(signals.Interrupted):
            with signals.postponed(lambda: print("stop"), lambda: print("kill")):
                signal.raise_signal(signal.SIGINT)
    """
    assert sorted(output_of(python(source)).split()) == ["kill", "stop"]


def test_a_command_that_cannot_start_makes_no_dead_letter(run, cluster, topic, tmp_path):
    cluster.client().publish_many(topic, numbered(5))
    (script := tmp_path / "job").write_text("#!/no/such/shell\n")
    script.chmod(0o755)
    options = "--max-attempts=1", f"--dead-letter={topic}.dead", *both(cluster)
    assert "#! line" in run("run", topic, "c", *options, "--", script, code=2).complaint
    assert totals(cluster, topic)["depth"] == 5


def test_an_ephemeral_channel_does_not_destroy_a_backlog(run, cluster, topic):
    cluster.client().publish(topic, "x")
    run("run", topic, "c#ephemeral", *both(cluster), "--", "true", code=7)
    assert drain(cluster.client(), topic) == [b"x"]

"""Two real processes on loopback."""

import signal
import socket

import pytest
from helpers import (
    assert_close,
    checkpoint_steps,
    corpus,
    finish,
    last_weights,
    metrics,
    refusal,
    start,
    train,
    train_command,
    wait_until,
)


@pytest.fixture
def start_hosts():
    processes = []

    def start_both(workdir, settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = *train_command(workdir, settings), f"--coordinator={address}", "--num_processes=2"
        processes.extend(start(*command, f"--process_id={i}", devices=1) for i in range(2))
        return processes[-2:]

    yield start_both
    for process in processes:
        process.kill()


def test_two_hosts_match_one_through_a_signal_a_kill_and_a_change_of_hosts(tmp_path, start_hosts):
    settings = corpus(tmp_path) | {"train.max_steps": 30, "train.log_every": 2}
    settings |= {"train.checkpoint_every": 5, "train.validate_every": 10}
    settings["optimizer.learning_rate"] = 1e-3  # At a high rate, rounding differences grow fast.
    workdir = tmp_path / "hosts"
    assert train(tmp_path / "alone", settings).status == 0

    leader, follower = start_hosts(workdir, settings)
    wait_until(lambda: metrics(workdir), leader)
    follower.send_signal(signal.SIGTERM)
    results = finish(leader), finish(follower)
    assert [result.status for result in results] == [128 + signal.SIGTERM] * 2, results
    stopped_at = checkpoint_steps(workdir)[-1]
    assert f"saved at step {stopped_at}" in results[0].err and "step" not in results[1].err

    leader, follower = start_hosts(workdir, settings)
    wait_until(lambda: checkpoint_steps(workdir)[-1] > stopped_at, leader)
    follower.kill()
    leader.kill()  # As a scheduler does, rather than wait for it to time out.
    assert f"Resuming from step {stopped_at}" in finish(leader).err

    assert finish(start(*train_command(workdir, settings), devices=1)).status == 0
    assert_close(last_weights(workdir), last_weights(tmp_path / "alone"), 1e-5)
    assert [record["step"] for record in metrics(workdir)] == list(range(2, 31, 2))


def test_two_hosts_finish_together_and_share_an_error(tmp_path, start_hosts):
    settings = corpus(tmp_path)
    assert train(tmp_path / "alone", settings).status == 0
    results = [finish(process) for process in start_hosts(tmp_path / "hosts", settings)]
    assert [result.status for result in results] == [0, 0], results
    assert_close(last_weights(tmp_path / "hosts"), last_weights(tmp_path / "alone"), 1e-5)
    for process in start_hosts(tmp_path / "hosts", settings | {"seed": 2}):
        assert "seed = 1, not 2" in refusal(finish(process))


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "follower"])
def test_when_a_host_is_killed_the_other_says_so_in_one_line(tmp_path, start_hosts, victim):
    settings = corpus(tmp_path) | {"train.max_steps": 900, "train.log_every": 2}
    processes = start_hosts(tmp_path / "hosts", settings)
    wait_until(lambda: metrics(tmp_path / "hosts"), processes[0])
    processes[victim].kill()
    result = finish(processes[1 - victim])
    assert "Another host has failed" in refusal(result) and "Traceback" not in result.err

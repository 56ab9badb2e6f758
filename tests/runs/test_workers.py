"""Runs on a real local Ray."""

import ipaddress
import os
import signal
import sys
import time

import psutil
import pytest

import mechattr as ma
from mechattr.runs.workers import connected, free_shares, shares
from tests import tiny
from tests.runs.helpers import SETTINGS, TEXTS, nearly, stored


def llama():
    return tiny.model("llama")


@pytest.mark.ray
def test_a_killed_workers_row_is_redone_to_the_result_of_one_process(tmp_path):
    marker, driver, seen = tmp_path / "killed", os.getpid(), {}

    def fragile(model, example):
        if os.getpid() != driver and "dull" in example.prompt and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ma.Saliency()(model, example)

    def rows():
        cluster = psutil.Process().children(recursive=True)
        seen["commands"] = " ".join(word for child in cluster for word in child.cmdline())
        ray = [child for child in cluster if child.name().startswith(("ray", "gcs"))]
        seen["sockets"] = [socket for child in ray for socket in child.net_connections()]
        yield from [*TEXTS, ""]

    settings = SETTINGS | {"methods": [*SETTINGS["methods"], fragile]}
    ma.run(lambda: tiny.model("llama"), rows(), out=tmp_path / "ray", workers=2, **settings)
    ma.run(llama, [*TEXTS, ""], out=tmp_path / "alone", **settings)
    assert marker.exists()
    assert stored(tmp_path / "ray") == nearly(stored(tmp_path / "alone"))
    # The API server is the part of Ray that calls metadata addresses.
    assert "gcs_server" in seen["commands"]
    assert "dashboard.py" not in seen["commands"]
    bound = {socket.laddr.ip.removeprefix("::ffff:") for socket in seen["sockets"]}
    assert {ipaddress.ip_address(ip).is_loopback for ip in bound} == {True}


@pytest.mark.parametrize(
    ("nodes", "count", "expected"),
    [
        ([{"CPU": 8}], 2, (2, 4, 0)),
        ([{"CPU": 6}, {"CPU": 6}], 3, (3, 3, 0)),
        ([{}, {"CPU": 4}, {"CPU": 8}], None, (2, 4, 0)),
        ([{"CPU": 4}, {"CPU": 16, "GPU": 4}], None, (4, 4, 1)),
        ([{"CPU": 16, "GPU": 4}], 2, (2, 8, 2)),
        ([{"CPU": 16, "GPU": 2}], 3, (3, 4, 0.5)),
    ],
)
def test_workers_share_out_the_cluster(nodes, count, expected):
    assert shares(nodes, count) == expected


def test_workers_take_what_other_jobs_leave(capsys):
    nodes = [{"CPU": 16, "GPU": 4}]
    assert free_shares(nodes, lambda: nodes, None) == (4, 4, 1)
    assert not capsys.readouterr().err
    for asked in (None, 4):
        assert free_shares(nodes, lambda: [{"CPU": 12, "GPU": 3}], asked) == (3, 4, 1)
        assert "3 of 4 workers start" in capsys.readouterr().err


def test_workers_say_what_they_wait_for(capsys, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    states = iter([[{"CPU": 7}], [{"CPU": 7}], [{"CPU": 8, "GPU": 1}]])
    assert free_shares([{"CPU": 8, "GPU": 1}], lambda: next(states), None) == (1, 8, 1)
    assert capsys.readouterr().err.count("Waiting for a CPU and a GPU") == 1


def test_ray_is_not_started_when_nothing_is_missing(tmp_path, monkeypatch):
    ma.run(llama, TEXTS[:3], out=tmp_path, **SETTINGS)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert len(ma.run(llama, TEXTS[:3], out=tmp_path, workers=2, **SETTINGS).frame()) == 36
    with pytest.raises(ma.MechattrError, match="another model"):
        ma.run(lambda: tiny.model("qwen2"), TEXTS[:3], out=tmp_path, workers=2, **SETTINGS)
    with pytest.raises(ma.MechattrError, match="Workers need Ray"):
        ma.run(llama, TEXTS, out=tmp_path, workers=2, **SETTINGS)


@pytest.mark.ray
def test_workers_take_batches_beside_another_job(tmp_path, capsys):
    class Batched:
        """It flags each attribution with the size of its batch."""

        def __call__(self, model, example):
            return self.many(model, [example])[0]

        def many(self, model, examples):
            made = [ma.Uniform()(model, example) for example in examples]
            for attribution in made:
                attribution.flags = (str(len(examples)),)
            return made

    with connected(None, 2) as ray:
        assert not ray.get_runtime_context().runtime_env.get("working_dir")
        cpus = ray.cluster_resources()["CPU"]
        ray.get(ray.util.placement_group([{"CPU": cpus - 1}]).ready())
        while ray.available_resources()["CPU"] > 1:
            time.sleep(0.1)
        texts = [f"The sky is {number}" for number in range(12)]
        run = ma.run(lambda: tiny.model("llama"), texts, methods=Batched(), out=tmp_path, workers=2)
    assert "1 of 2 workers start" in capsys.readouterr().err
    assert [run.attributions(row)["Batched"].flags for row in (0, 11)] == [("1",), ("10",)]


def test_what_cannot_go_to_workers_says_why(tmp_path, monkeypatch):
    def refused(message, model=llama, workers=2):
        with pytest.raises(ma.MechattrError, match=message):
            ma.run(model, TEXTS, out=tmp_path, workers=workers, **SETTINGS)

    refused("Give a function", llama())
    refused("at least 1 worker", workers=0)
    with pytest.raises(ma.MechattrError, match="2 CPUs for 3 workers"):
        shares([{"CPU": 2}], 3)
    monkeypatch.setitem(sys.modules, "ray", None)
    refused(r"mechattr\[ray\]")

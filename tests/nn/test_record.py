import io
import os
import pickle
import subprocess
import sys
import time

import pytest
import torch

import kgen
from kgen.nn import record
from kgen.problems import Problem, make_layer, recording
from kgen.problems.files import read_layers
from tests.nn.layers import conv, network


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_RECORD", str(tmp_path / "layers.json"))
    return tmp_path / "layers.json"


def recorded(file):
    record.flush()
    return {(each.problem.layer.op, each.problem.pass_, each.shape[2]): each.count for each in read_layers(file)}


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_each_pass_that_runs_is_counted(device, x, file, monkeypatch, disabled):
    monkeypatch.setenv("KGEN_DISABLE", disabled)
    model = kgen.convert(network()[:3]).to(device)
    with kgen.enabled():
        for _ in range(2):
            model(x).sum().backward()
        with torch.no_grad():
            model(x[0, :, :9])
    assert recorded(file) == {
        ("conv1d", "forward", 19): 2,
        ("conv1d", "grad_weight", 19): 2,
        ("max_pool1d", "forward_train", 19): 2,
        ("max_pool1d", "grad_input", 19): 2,
        ("conv1d", "forward", 9): 1,
        ("max_pool1d", "forward", 9): 1,
    }


def test_a_program_and_its_forked_ranks_add_up(file):
    program = """
import multiprocessing, os, torch, kgen
def run():
    for _ in range(5):
        kgen.nn.AvgPool1d(2)(torch.zeros(1, 1, 8))
run()
os.chdir("/")
ranks = [multiprocessing.get_context("fork").Process(target=run) for _ in range(4)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
"""
    environment = os.environ | {"KGEN_RECORD": file.name}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run([sys.executable, "-c", program], cwd=file.parent, env=environment, check=True)
    assert recorded(file) == {("avg_pool1d", "forward", 8): 25}


def test_another_kind_of_file_is_left_alone(file):
    file.write_text("notes")
    with pytest.warns(RuntimeWarning, match="not JSON") as caught:
        for _ in range(2):
            conv(kgen.nn)(torch.zeros(1, 4, 8))
            record.flush()
    assert (len(caught), file.read_text()) == (1, "notes")


def test_the_program_reads_no_file_and_an_idle_one_loses_nothing_to_sigterm(file):
    program = """
import sys, time
from kgen.nn import record
from kgen.problems import Problem, make_layer
sys.addaudithook(lambda event, args: event == "open" and "layers" in str(args[0]) and print("opened", flush=True))
for _ in range(5):
    problem = Problem(make_layer("avg_pool1d", {"kernel_size": 2}))
    record.note(record.RecordedPass(sys.argv[1], problem, (1, 1, 8), "encoder.pool"))
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program, file], stdout=subprocess.PIPE) as process:
        for _ in range(1200):
            if file.exists() and file.stat().st_size:
                break
            time.sleep(0.1)
        process.terminate()
        assert process.stdout.read() == b""
    assert [(entry.name, entry.count) for entry in read_layers(file)] == [("encoder.pool", 5)]


def test_the_writer_saves_what_it_holds_when_its_program_is_gone(file):
    problem = Problem(make_layer("avg_pool1d", {"kernel_size": 2}))
    batch = pickle.dumps([(problem, (1, 1, 8), "", 2)])
    recording.serve(str(file), io.BytesIO(3 * batch + batch[:-9]))
    assert recorded(file) == {("avg_pool1d", "forward", 8): 6}


def test_layers_keep_their_modules_names(device, x, file):
    model = torch.nn.Sequential(network()).to(device)
    with kgen.enabled():
        model(x).sum().backward()
    record.flush()
    names = {(each.problem.layer.op, each.name) for each in read_layers(file)}
    assert names == {("conv1d", "0.0"), ("max_pool1d", "0.2"), ("conv_transpose1d", "0.3"), ("avg_pool1d", "0.4")}

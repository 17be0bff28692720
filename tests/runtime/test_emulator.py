"""The emulator catches each kind of mistake, and passes the same kernel without it."""

import pytest
import torch

from kgen.generator import TARGETS
from kgen.runtime import CompileError, Emulator, LaunchError, host_compiler

X = torch.arange(128.0)


def run(plan, emulator=None):
    y = torch.zeros(128)
    (emulator or Emulator()).bind(plan)(X, y)
    return y


# Each reverses x, if n.count is set. Otherwise it lacks one step.
RACES = {
    "barrier": "s[t] = x[t]; if (n.count) __syncthreads(); y[t] = s[127 - t];",
    "warp_barrier": "s[t] = x[t ^ 96]; if (n.count) __syncwarp(); y[t] = s[t ^ 31];",
    "barrier_before_reuse": """
        s[t] = x[t]; __syncthreads(); y[t] = s[127 - t]; if (n.count) sync_threads(1, 128); s[t] = 0;""",
    "copy_wait": """
        copy_async<4>(s + t, x + t); copy_commit(); copy_commit();
        if (n.count) copy_wait<1>(); else copy_wait<2>();
        __syncthreads(); y[t] = s[127 - t];""",
    "barrier_wait": """
        Barrier* b = (Barrier*)(s + 128);
        if (t == 0) barrier_init(b, 1), bulk_load(s, x, 512, b), barrier_arrive(b);
        __syncthreads();
        if (n.count) barrier_wait(b, 0);
        y[t] = s[127 - t]; __syncthreads(); barrier_wait(b, 0);""",
    "track_copies": """
        Barrier* b = (Barrier*)(s + 128);
        if (t == 0) barrier_init(b, 128);
        __syncthreads(); copy_async<4>(s + t, x + t);
        if (n.count) barrier_track_copies(b);
        barrier_arrive(b); barrier_wait(b, 0); y[t] = s[127 - t];""",
    "bulk_wait": """
        s[t] = x[127 - t]; fence_async_proxy(); __syncthreads();
        if (t == 0) bulk_store(y, s, 512), bulk_commit();
        if (n.count) bulk_wait<0>();
        __syncthreads(); s[t] = 0; bulk_wait<0>();""",
}


@pytest.mark.parametrize("body", RACES.values(), ids=RACES)
def test_a_missing_step_gives_a_wrong_result_every_time(small_plan, body):
    for _ in range(5):
        assert run(small_plan(body, shared=520, count=1)).equal(X.flip(0))
        assert not run(small_plan(body, shared=520, count=0)).equal(X.flip(0))


FAULTS = {
    "y[t] = x[t + 1];": "out-of-bounds read of 4 bytes at byte 512 of argument 1, which has 512",
    "y[t] = load(x + t - 1);": "out-of-bounds global read of 4 bytes at byte -4 of argument 1",
    "y[t + 1] = 0;": "out-of-bounds write of 4 bytes at byte 512 of argument 2",
    "y[t] = x[(i64)t << 40];": "out-of-bounds read",
    "s[t + 1] = 0;": "out-of-bounds write of 4 bytes at byte 512 of shared memory",
    "copy_async<16>(s, x + 128, 4);": "out-of-bounds global read",
    "float a[4] = {}; y[t] = a[t];": "out-of-bounds array index",
    "*(Vec<float, 4>*)y = *(Vec<float, 4>*)(x + 1);": "misaligned access: 4 bytes past a multiple of 16",
    "copy_async<8>(s + 1, x);": "misaligned access",
    "y[t] = t / n.count;": "division by zero",
    "if (t < 64) __syncthreads(); else sync_threads(1, 128);": "deadlock.*0 at __syncthreads; from 64 at a named",
    "if (!t) barrier_init((Barrier*)s, 1); __syncthreads(); barrier_wait((Barrier*)s, 0);": "deadlock",
    "barrier_arrive((Barrier*)s);": "before barrier_init",
    "bulk_store(y, s, 16);": "without bulk_wait",
    "u32 r[4]; if (t % 2) load_matrices(r, s);": "load_matrices",
}


def test_faults_are_errors_that_name_the_cause_and_the_line(small_plan):
    cases = "\n".join(f"if (blockDim.x == 128 && gridDim.x == {i + 1}) {{ {body} }}" for i, body in enumerate(FAULTS))
    for i, (body, cause) in enumerate(FAULTS.items()):
        with pytest.raises(LaunchError, match=f"step0: block .*{cause}") as error:
            run(small_plan(cases, blocks=i + 1, shared=512))
        assert body in str(error.value) or "exits" in str(error.value)
    assert run(small_plan(RACES["barrier"], shared=512, count=1)).equal(X.flip(0))


def test_shared_memory_and_scratch_start_as_nan(small_plan):
    assert run(small_plan("y[t] = t % 2 ? s[t] : ((float*)scratch)[t];", shared=512, scratch=512)).isnan().all()


def test_an_overlapping_launch_must_await_the_one_before(small_plan):
    bodies = "((float*)scratch)[t] = x[t];", "if (n.count) await_previous_launch(); y[t] = ((float*)scratch)[t];"
    assert run(small_plan(*bodies, scratch=512, overlap=True, count=1)).equal(X)
    with pytest.raises(LaunchError, match="without await_previous_launch"):
        run(small_plan(*bodies, scratch=512, overlap=True))


def test_an_overlapping_launch_writes_nothing_before_it_waits(small_plan):
    bodies = "", "if (n.count) await_previous_launch(); y[t] = x[t];"
    assert run(small_plan(*bodies, overlap=True, count=1)).equal(X)
    with pytest.raises(LaunchError, match=r"writes argument .* without await_previous_launch"):
        run(small_plan(*bodies, overlap=True))


def test_the_target_sets_the_limits_and_the_architecture(small_plan):
    emulator = Emulator(TARGETS["A10"])
    assert run(small_plan("y[t] = __CUDA_ARCH__;"), emulator).eq(860).all()
    for wrong in ({"shared": 100 * 1024}, {"threads": 1056}, {"blocks": 0}):
        with pytest.raises(LaunchError, match="cannot run"):
            run(small_plan("", **wrong), emulator)


def test_a_missing_compiler_is_named(small_plan, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CompileError, match=r"needs Linux and g\+\+"):
        run(small_plan("// never built"))


def test_libraries_are_not_loaded_from_a_folder_that_others_can_write(small_plan, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    host_compiler._folder().chmod(0o777)
    with pytest.raises(CompileError, match="not a private folder"):
        run(small_plan(""))
